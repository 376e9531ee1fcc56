"""gymnax: classic control, MinAtar, bsuite and a few others."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from stoix_like.core.environment import Camera, EnvSpec, Outcome
from stoix_like.core.errors import UsageError, unknown
from stoix_like.core.spaces import Actions, Box, Discrete, Numbers
from stoix_like.core.suite import find_task
from stoix_like.core.types import Key, Tree
from stoix_like.platform.patches import deferred_imports

from ..adapting import parameter_names, refuse_unknown, reported_success, traced_space

with deferred_imports("seaborn", "matplotlib.pyplot"):  # Nine tenths of gymnax's import time.
    import gymnax
    from gymnax.environments import spaces

_BINARY = ("asterix", "breakout", "freeway", "space_invaders")  # Games whose grids are 0 or 1.


class GymnaxEnvironment:
    """A gymnax task, with its `EnvParams`, as a `stoix_like.Environment`."""

    def __init__(self, name: str, env: Any, params: Any) -> None:
        self._env, self._params = env, params
        if isinstance(declared := env.observation_space(params), spaces.Discrete):
            observations: Tree = Discrete(int(declared.n))
        else:
            key = np.zeros(2, np.uint32)
            first, _ = jax.eval_shape(lambda key: env.reset_env(key, params), key)
            observations = traced_space(first)
        if type(env).__module__.removeprefix("gymnax.environments.minatar.") in _BINARY:
            observations = Numbers(observations.shape, binary=True)
        actions = _actions(name, env.action_space(params))
        # MinAtar itself repeats an action one time in ten. gymnax's games never do.
        sticky = 0.0 if name.endswith("-MinAtar") else None
        limit = int(params.max_steps_in_episode)
        self.spec = EnvSpec("gymnax", name, observations, actions, limit, sticky_actions=sticky)

    def reset(self, key: Key) -> tuple[Tree, Outcome]:
        """Starts an episode from a random key."""
        obs, state = self._env.reset_env(key, self._params)
        return state, Outcome(obs)

    def step(self, state: Tree, action: Array, key: Key) -> tuple[Tree, Outcome]:
        """Plays an action with `step_env`, as gymnax's `step` also computes a reset each time."""
        obs, state, reward, terminated, info = self._env.step_env(key, state, action, self._params)
        truncated = self._env.is_truncated(state, self._params)
        return state, Outcome(
            obs, reward, terminated, truncated, None, reported_success(info), info
        )

    @property
    def model(self) -> Any:
        """The `EnvParams`, which `env.randomise` may change."""
        return self._params

    def with_model(self, params: Any) -> "GymnaxEnvironment":
        """The task with other `EnvParams`."""
        other = copy.copy(self)
        other._params = params  # noqa: SLF001
        return other

    def with_options(self, options: Mapping[str, Array]) -> "GymnaxEnvironment":
        """The task with these values of its `EnvParams`. Those that are whole are rounded."""
        declared = {field.name: field.type for field in dataclasses.fields(self._params)}
        del declared["max_steps_in_episode"]  # The time limit is compiled in.
        for name in sorted(options.keys() - declared):
            raise unknown("key under env.schedule:", name, declared)
        whole = {name: jnp.round(x).astype(int) for name, x in options.items()}
        changes = {x: (whole if declared[x] in (int, "int") else options)[x] for x in options}
        return self.with_model(self._params.replace(**changes))

    def camera(self) -> Camera | None:
        """A camera for the task, or None if it is best shown as it is observed."""
        from ..rendering.cameras import gymnax_camera

        return gymnax_camera(self._env, self._params)


def make(name: str, kwargs: Mapping[str, Any]) -> GymnaxEnvironment:
    """Makes a gymnax task. `kwargs` go to its constructor, or else replace its `EnvParams`."""
    name = find_task("gymnax", name, gymnax.registered_envs)
    env, params = gymnax.make(name)
    of_constructor = parameter_names(type(env))
    refuse_unknown(kwargs, of_constructor + [field.name for field in dataclasses.fields(params)])
    if arguments := {key: value for key, value in kwargs.items() if key in of_constructor}:
        env, params = gymnax.make(name, **arguments)
    changes = {key: value for key, value in kwargs.items() if key not in of_constructor}
    return GymnaxEnvironment(name, env, params.replace(**changes))


def _actions(name: str, space: Any) -> Actions:
    if isinstance(space, spaces.Discrete):
        return Discrete(int(space.n))
    if isinstance(space, spaces.Box):
        return Box(*(np.broadcast_to(np.float32(x), space.shape) for x in (space.low, space.high)))
    if isinstance(space, spaces.Dict):
        return {key: _actions(name, part) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_actions(name, part) for part in space.spaces)
    raise UsageError(f"{name} takes {space}, not Discrete, Box, or a Dict or Tuple of them.")


def wrap(name: str, env: Any, params: Any) -> GymnaxEnvironment:
    """Adapts a user's own environment, with `params` or else its default ones."""
    return GymnaxEnvironment(name, env, env.default_params if params is None else params)
