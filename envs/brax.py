"""Brax: rigid-body control. None of its wrappers is used, as they replay one cached start."""

import contextlib
import io
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from stoix_like.core.environment import Box, EnvSpec, Outcome
from stoix_like.core.errors import UsageError
from stoix_like.core.names import find_task
from stoix_like.core.records import Key, Tree

from .arguments import parameter_names, refuse_unknown

with contextlib.redirect_stdout(io.StringIO()):  # It reports optional GPU back ends as missing.
    import mujoco
    from brax import envs as brax_envs

EPISODE_LENGTH = 1000  # As in `brax.envs.create`.


class BraxEnvironment:
    def __init__(self, name: str, env: Any, time_limit: int = EPISODE_LENGTH) -> None:
        self._env = env
        self._reset = jax.jit(env.reset)  # Traced once, though three programs call it.
        self._step = jax.jit(env.step)
        obs = self._reset.eval_shape(np.zeros(2, np.uint32)).obs
        if isinstance(obs, Mapping):
            raise UsageError(f"{name}'s observation must be one array, not a dictionary.")
        high = np.ones(env.action_size, np.float32)
        backend = getattr(env, "backend", None)
        self.spec = EnvSpec("brax", name, obs.shape, Box(-high, high), time_limit, backend)

    def reset(self, key: Key) -> tuple[Tree, Outcome]:
        state = self._reset(key)
        return state, Outcome(state.obs)

    def step(self, state: Tree, action: Array, key: Key) -> tuple[Tree, Outcome]:
        state = self._step(state, action)
        return state, Outcome(state.obs, state.reward, terminated=state.done)


def make(name: str, kwargs: Mapping[str, Any]) -> BraxEnvironment:
    """`kwargs` go to the constructor, but for `episode_length`, the time limit."""
    registry = brax_envs._envs  # Brax has no public list of its tasks.
    name = find_task("brax", name, registry)
    accepted = [*parameter_names(registry[name]), "backend", "n_frames", "debug", "episode_length"]
    refuse_unknown(kwargs, accepted)
    arguments = dict(kwargs)
    time_limit = int(arguments.pop("episode_length", EPISODE_LENGTH))
    # Both libraries warn about Brax's own model files, which a user can do nothing about.
    handler = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(lambda message: None)
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            env = brax_envs.get_environment(name, **arguments)
    finally:
        mujoco.set_mju_user_warning(handler)
    return BraxEnvironment(name, env, time_limit)
