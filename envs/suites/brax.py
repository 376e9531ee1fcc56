"""Brax: rigid-body control. None of its wrappers is used, as they replay one cached start."""

import contextlib
import copy
import io
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from stoix_like.core.environment import Camera, EnvSpec, Outcome
from stoix_like.core.errors import UsageError
from stoix_like.core.spaces import Box
from stoix_like.core.suite import find_task
from stoix_like.core.types import Key, Tree
from stoix_like.platform import patches

from ..adapting import parameter_names, refuse_unknown, reported_success, traced_space

with contextlib.redirect_stdout(io.StringIO()):  # It reports optional GPU back ends as missing.
    from brax import envs as brax_envs
    from brax.envs.wrappers import training

EPISODE_LENGTH = 1000  # As in `brax.envs.create`.
_TRAINING_WRAPPERS = (training.AutoResetWrapper, training.VmapWrapper, training.EpisodeWrapper)


class BraxEnvironment:
    """A Brax task as a `stoix_like.Environment`."""

    _MODEL = "sys"  # The attribute that holds the task's physical model.

    def __init__(self, name: str, env: Any, length: int = EPISODE_LENGTH, repeat: int = 1) -> None:
        """As in Brax, an action is played `repeat` times, and `length` counts each of those."""
        self._env, self._repeat, time_limit = env, repeat, math.ceil(length / repeat)
        self._prepare(lambda function: function)
        observations = traced_space(self._reset.eval_shape(np.zeros(2, np.uint32)).obs)
        high = np.ones(env.action_size, np.float32)
        backend = getattr(env, "backend", None)
        self.spec = EnvSpec("brax", name, observations, Box(-high, high), time_limit, backend)

    def reset(self, key: Key) -> tuple[Tree, Outcome]:
        """Starts an episode from a random key."""
        state = self._reset(key)
        return state, Outcome(state.obs)

    def step(self, state: Tree, action: Array, key: Key) -> tuple[Tree, Outcome]:
        """Plays an action [D] in [-1, 1]. A task that keeps a random key is given a fresh one."""
        if "rng" in state.info:  # Left there, it would let a search foresee the real noise.
            state = state.replace(info={**state.info, "rng": key})
        state = self._step(state, action)
        success, report = reported_success(state.metrics, state.info), state.info | state.metrics
        return state, Outcome(state.obs, state.reward, state.done, success=success, metrics=report)

    @property
    def model(self) -> Any:
        """The physical model, which `env.randomise` may change."""
        return getattr(self._env.unwrapped, self._MODEL)

    def with_model(self, model: Any) -> "BraxEnvironment":
        """The task with another model. As in Brax, that is put in the task while it is traced."""
        other = copy.copy(self)
        other._prepare(patches.attribute_replaced(self._env.unwrapped, self._MODEL, model))  # noqa: SLF001
        return other

    def _prepare(self, decorate: Callable) -> None:
        """Jits the task, so that it is traced once though three programs call it."""
        functions = (self._env.reset, self._env.step if self._repeat == 1 else self._repeated)
        patched = patches.brax_fluid_clip()
        self._reset, self._step = (jax.jit(patched(decorate(x))) for x in functions)

    def _repeated(self, state: Tree, action: Array) -> Tree:
        def once(state: Tree, _: None) -> tuple[Tree, Array]:
            state = self._env.step(state, action)
            return state, state.reward

        state, rewards = jax.lax.scan(once, state, length=self._repeat)
        return state.replace(reward=rewards.sum(0))

    def camera(self) -> Camera | None:
        """A camera for the task's physical model, or None if it has none."""
        from ..rendering.cameras import brax_camera

        return brax_camera(self._env, self._repeat) if hasattr(self._env, "sys") else None


def wrap(name: str, env: Any, params: None) -> BraxEnvironment:
    """Adapts a user's own Brax environment.

    The wrappers of `brax.envs.create` are removed, but their time limit and action repeat are kept.
    """
    length, repeat = EPISODE_LENGTH, 1
    while isinstance(env, _TRAINING_WRAPPERS):
        if isinstance(env, training.EpisodeWrapper):
            length, repeat = env.episode_length, env.action_repeat
        env = env.env
    inner = env
    while isinstance(inner, brax_envs.Wrapper):
        if isinstance(inner, training.DomainRandomizationVmapWrapper):
            raise UsageError(
                f"{name} is batched by Brax's domain randomisation. Give the task without that, and"
                " the function as env.randomise."
            )
        if isinstance(inner := inner.env, _TRAINING_WRAPPERS):
            raise UsageError(
                f"{type(env).__name__} has Brax's {type(inner).__name__} inside it, which would"
                " hide how episodes end. Wrap brax.envs.get_environment(NAME) instead."
            )
    return BraxEnvironment(name, env, length, repeat)


def make(name: str, kwargs: Mapping[str, Any]) -> BraxEnvironment:
    """Makes a Brax task. `kwargs` go to its constructor, except the time limit `episode_length`."""
    registry = brax_envs._envs  # noqa: SLF001  Brax has no public list of its tasks.
    name = find_task("brax", name, registry)
    accepted = [*parameter_names(registry[name]), "backend", "n_frames", "debug", "episode_length"]
    refuse_unknown(kwargs, accepted)
    arguments = dict(kwargs)
    time_limit = int(arguments.pop("episode_length", EPISODE_LENGTH))
    with patches.silent_mujoco():
        env = brax_envs.get_environment(name, **arguments)
    return BraxEnvironment(name, env, time_limit)
