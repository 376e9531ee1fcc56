"""Wraps any JAX environment in one uniform interface, so that the adapters can stay thin."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array

from stoix_like.core import curriculum, randomisation, task_metrics
from stoix_like.core.actions import decode_action
from stoix_like.core.curriculum import Schedule
from stoix_like.core.encoding import encode_observation, stabilised
from stoix_like.core.environment import Environment, EnvSpec
from stoix_like.core.errors import unknown
from stoix_like.core.randomisation import Randomiser
from stoix_like.core.types import FIRST, LAST, MID, UNSTABLE, Key, TimeStep, Tree


@dataclass(frozen=True)
class Simulator:
    """One environment with a step count, a time limit, actions in [-1, 1] and stable dtypes.

    The `extras` of its time steps are the task's success, as 1 or 0, or else None.
    """

    env: Environment
    precision: str = "highest"  # Of matrix products: anything less ruins physics on a GPU or TPU.
    reading: EnvSpec | None = None  # How a run reads the environment's spec, if that differs.
    # For `env.with_options`. Left out of the hash, so that `jax.jit` takes a simulator as static.
    schedule: Schedule = dataclasses.field(default_factory=dict, hash=False)
    randomiser: Randomiser | None = None  # For `env.model` and `env.with_model`.
    run_step: Array | float = math.inf  # The step at which a reset reads the schedule.

    @property
    def spec(self) -> EnvSpec:
        """The environment's name and spaces."""
        return self.reading or self.env.spec

    @property
    def nominal(self) -> Environment:
        """The environment with its own physics, and with the schedule's last values."""
        env: Any = self.env
        last = {name: jnp.float32(x) for name, x in curriculum.values_at(self.schedule).items()}
        return env.with_options(last) if last else env

    def at(self, run_step: Array | float) -> "Simulator":
        """The simulator whose episodes start with the schedule's values at this step of the run."""
        return dataclasses.replace(self, run_step=run_step)

    def reset(self, key: Key) -> tuple[dict[str, Tree], TimeStep]:
        """Starts an episode, and returns the state and the first time step."""
        state: dict[str, Tree] = {}
        if self.schedule:
            state["options"] = curriculum.values_at(self.schedule, self.run_step, jnp)
        if self.randomiser:
            key, model_key = jax.random.split(key)
            state["model"] = randomisation.drawn(self.randomiser, self._model, model_key)
        with jax.default_matmul_precision(self.precision):
            inner, outcome = self._env_of(state).reset(key)
        inner = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), inner)
        count = jnp.int32(0)
        obs = encode_observation(self.spec, outcome.observation, outcome.action_mask, count)
        timestep = TimeStep(jnp.int8(FIRST), jnp.float32(0), jnp.float32(1), obs)
        state |= {self.inner: inner, "step_count": count}
        if self.spec.success == "any":
            state["success"] = jnp.int8(0)
        if metrics := self.spec.metrics:
            state["metrics"] = jnp.asarray(task_metrics.blank(metrics))
        return state, timestep

    def step(
        self, state: dict[str, Tree], action: Array, key: Key
    ) -> tuple[dict[str, Tree], TimeStep]:
        """Plays an action, which is indices from 0 or a vector in [-1, 1]. It never resets."""
        before = state[self.inner]
        with jax.default_matmul_precision(self.precision):
            # Brax writes into the dictionaries of the state that it is given, so it gets a copy.
            copy, env = jax.tree.map(lambda x: x, before), self._env_of(state)
            inner, outcome = env.step(copy, decode_action(self.spec.actions, action), key)
        inner = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), inner, before)
        count = state["step_count"] + 1
        terminated = _flag(outcome.terminated)
        last = terminated | _flag(outcome.truncated)
        if self.spec.time_limit is not None:
            last |= count >= self.spec.time_limit
        obs = encode_observation(self.spec, outcome.observation, outcome.action_mask, count)
        reward = jnp.asarray(outcome.reward, jnp.float32).reshape(())
        unstable = jnp.bool(False)
        if getattr(self.env, "has_physics", True):  # In a quick game the search for NaN is a tenth.
            obs, reward, unstable = stabilised(obs, reward, last)
        after = {**state, self.inner: inner, "step_count": count}
        success = None if outcome.success is None else _flag(outcome.success).astype(jnp.int8)
        if self.spec.success == "any" and success is not None:
            after["success"] = success = success | state["success"]
        timestep = TimeStep(
            step_type=jnp.where(unstable, UNSTABLE, jnp.where(last, LAST, MID)).astype(jnp.int8),
            reward=reward,
            discount=(~(terminated | unstable)).astype(jnp.float32),
            observation=obs,
            extras=success,
        )
        if metrics := self.spec.metrics:
            for name in sorted(metrics.keys() - (known := task_metrics.entries(outcome.metrics))):
                raise unknown(f"metric of {self.spec.id}:", name, known)
            values = task_metrics.read(metrics, outcome.metrics, jnp)
            after["metrics"] = task_metrics.added(metrics, state["metrics"], values, jnp)
        return after, timestep

    @jax.debug_nans(False)  # One that was not reported is NaN.
    def metrics(self, state: dict[str, Tree]) -> Array | None:
        """The task's own metrics [..., M] over the episode so far, or None if it has none."""
        return task_metrics.totals(state["metrics"], jnp) if self.spec.metrics else None

    @property
    def inner(self) -> str:
        """The key under which a state holds the environment's own state."""
        return f"{self.spec.suite}_env_state"

    @property
    def _model(self) -> Tree:
        return cast(Any, self.env).model

    def _env_of(self, state: dict[str, Tree]) -> Environment:
        """The environment with the physics and the options that this state's episode began with."""
        env: Any = self.env
        if self.randomiser:
            env = env.with_model(randomisation.with_arrays(self._model, state["model"]))
        return env.with_options(state["options"]) if self.schedule else env


class WorldModel(NamedTuple):
    """The simulator and its present state, for a system that looks ahead before it acts.

    The state holds no random key, so looking ahead cannot reveal the real future.
    """

    simulator: Simulator
    state: dict[str, Tree]


def _flag(value: Tree) -> Array:
    return jnp.asarray(value, bool).reshape(())
