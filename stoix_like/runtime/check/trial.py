"""Plays a few steps of a task, with actions that are legal and mild."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from stoix_like.core import masks, spaces
from stoix_like.core.actions import decode_action, dummy_action
from stoix_like.core.encoding import mask_key
from stoix_like.core.environment import EnvSpec, Outcome
from stoix_like.core.simulator import Simulator
from stoix_like.platform import compilation
from stoix_like.runtime.check import values

STEPS = 8
Call = Callable[[str, Any], tuple]  # From "reset" and a seed, or "step" and an action.


class Trial(NamedTuple):
    """What some steps returned."""

    observations: list[values.Values]  # Without those that ended an episode, which may be NaN.
    rewards: list[float]
    masked: bool  # Whether any came with an action mask.

    def is_like(self, other: "Trial") -> bool:
        """Whether both saw the same numbers."""
        own, others = jax.tree.leaves(self[:2]), jax.tree.leaves(other[:2])
        pairs = zip(own, others, strict=False)
        return len(own) == len(others) and all(np.array_equal(*x, equal_nan=True) for x in pairs)


def play(spec: EnvSpec, call: Call, seed: int, between: Callable[[], object] = tuple) -> Trial:
    """Plays `STEPS` steps from this seed, and calls `between` before each.

    Its random choices are the same for every seed. What cannot be read raises `UsageError`.
    """
    random, trial, outcome = np.random.default_rng(0), Trial([], [], False), None
    for number in range(STEPS):
        if outcome is None or outcome.terminated or outcome.truncated:
            outcome = Outcome(*call("reset", seed * STEPS + number))
        trial.observations.append(values.parts_of(spec, outcome))
        given = [outcome.action_mask, (key := mask_key(spec)) and outcome.observation[key]]
        trial = trial._replace(masked=trial.masked or any(x is not None for x in given))
        legal = np.all([masks.as_row(spec.actions, mask) for mask in given], 0)
        between()
        outcome = Outcome(*call("step", _action(spec, legal, random)))
        values.parts_of(spec, outcome)
        trial.rewards.append(np.asarray(outcome.reward).item())
    return trial


def calls_of(simulator: Simulator) -> Call:
    """A JAX task as a `Call`. It is compiled without optimisation, which takes longer."""
    options = compilation.options_for(jax.default_backend(), False, "least")
    reset, step = (jax.jit(x, compiler_options=options) for x in _stable(simulator.nominal))
    state, key = None, np.zeros(2, np.uint32)

    def call(method: str, argument: Any) -> tuple:
        nonlocal state, key
        if method == "reset":
            state, outcome = reset(key := np.array([0, argument], np.uint32))
        else:
            state, outcome = step(state, argument, key := key + np.array([1, 0], np.uint32))
        return jax.device_get(outcome)

    return call


def _stable(env: Any) -> tuple[Callable, Callable]:
    """Its reset and step, with states that keep their dtypes, so that each is compiled once."""

    def reset(key: Any) -> Any:
        state, outcome = env.reset(key)
        return jax.tree.map(
            lambda x: jax.numpy.asarray(x, jax.numpy.result_type(x)), state
        ), outcome

    def step(before: Any, action: Any, key: Any) -> Any:
        state, outcome = env.step(jax.tree.map(lambda x: x, before), action, key)
        state = jax.tree.map(lambda x, old: jax.numpy.asarray(x, old.dtype), state, before)
        return state, outcome._replace(metrics=None)  # An `info` may hold more than arrays.

    return reset, step


def _action(spec: EnvSpec, legal: np.ndarray, random: np.random.Generator) -> Any:
    sizes = spaces.choice_sizes(spec.actions)
    preference = np.split(legal + random.random(len(legal)), np.cumsum(sizes, dtype=int))[:-1]
    amounts = random.uniform(-0.5, 0.5, spaces.continuous_size(spec.actions))
    like = jax.eval_shape(lambda: dummy_action(spec.actions))
    action = np.array([*map(np.argmax, preference), *amounts], like.dtype).reshape(1, *like.shape)
    return jax.tree.map(lambda x: x[0], decode_action(spec.actions, action, np))
