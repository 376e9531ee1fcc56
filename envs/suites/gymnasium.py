"""Gymnasium: any registered id, or MODULE:ID for one that a module registers."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import load_env_creator

from stoix_like.core import spaces, user_code
from stoix_like.core.environment import Camera, EnvSpec, HostTask
from stoix_like.core.errors import UsageError, require_extra
from stoix_like.core.suite import find_task
from stoix_like.core.types import Tree
from stoix_like.platform.patches import hush_mujoco

from ..adapting import array_space
from .gymnasium_instance import GymnasiumInstance

MAX_NESTING = 8
_EXTRAS = {
    "gymnasium.envs.box2d": ("box2d", "Box2D"),
    "gymnasium.envs.mujoco": ("mujoco", "imageio"),
}

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")


def make(name: str, kwargs: Mapping[str, Any]) -> HostTask:
    """Makes a task with `gymnasium.make(name, **kwargs)`. A short name means the newest version."""
    module, colon, typed = name.rpartition(":")
    if colon:
        user_code.imported(module)
    newest_first = sorted(gym.registry, key=lambda x: -(gym.registry[x].version or 0))
    registered = gym.registry[find_task("gymnasium", typed, newest_first)]
    name, entry_point = f"{module}{colon}{registered.id}", registered.entry_point
    for prefix, needs in _EXTRAS.items():
        if str(entry_point).startswith(prefix):
            require_extra(*needs, f"env=gymnasium/{name}")
    if isinstance(entry_point, str):  # Found here, so that a worker needs no registration.
        creator: Any = load_env_creator(entry_point)
        registered = dataclasses.replace(registered, entry_point=creator)
    factory = functools.partial(gym.make, registered, **{"disable_env_checker": True, **kwargs})
    hush_mujoco()
    own = str(entry_point).startswith("gymnasium.envs.")
    return host_task("gymnasium", name, factory, factory(), isolate=not own)


def host_task(suite: str, name: str, factory: Callable, sample: gym.Env, isolate: bool) -> HostTask:
    """Describes a Gymnasium environment as a `HostTask`.

    Args:
        suite: The suite in the task's id.
        name: The name in the task's id.
        factory: Makes an instance of the environment.
        sample: An instance to read the spaces from. It is closed here.
        isolate: Whether the instances run in worker processes by default.
    """
    with contextlib.closing(sample):
        observations = observation_space(sample.observation_space)
        actions = action_space(sample.action_space)
        limit = sample.spec and sample.spec.max_episode_steps
        drawable = "rgb_array" in sample.metadata.get("render_modes", ())

    def make_with_camera() -> tuple[GymnasiumInstance, Camera | None]:
        from ..rendering.cameras import gymnasium_camera

        made_by_id = getattr(factory, "func", None) is gym.make and drawable
        maker = functools.partial(factory, render_mode="rgb_array") if made_by_id else factory
        instance = GymnasiumInstance(maker)
        return instance, gymnasium_camera(instance.env)

    spec = EnvSpec(suite, name, observations, actions, limit or None)
    return HostTask(spec, functools.partial(GymnasiumInstance, factory), make_with_camera, isolate)


def observation_space(space: gym.Space, depth: int = 0) -> Tree:
    """Converts a Gymnasium observation space to ours, or refuses one that is not supported."""
    if depth > MAX_NESTING:
        raise UsageError(f"the observation space is nested more than {MAX_NESTING} deep.")
    if isinstance(space, gym.spaces.Dict) and len(space):
        if not all(isinstance(key, str) for key in space):
            raise UsageError(f"the keys of a Dict observation must be text, not {list(space)}.")
        return {key: observation_space(part, depth + 1) for key, part in space.items()}
    if isinstance(space, gym.spaces.Tuple) and len(space):
        return tuple(observation_space(part, depth + 1) for part in space)
    if isinstance(space, gym.spaces.Box):
        return array_space(space.shape, space.dtype, space.low, space.high)
    if isinstance(space, gym.spaces.MultiBinary):
        return spaces.Numbers(space.shape)
    if discrete := _discrete_space(space):
        return discrete
    raise UsageError(
        f"observations of the space {_named(space)} are not supported. These are: Box, Discrete,"
        " MultiDiscrete, MultiBinary, and a Dict or Tuple of them."
    )


def action_space(space: gym.Space) -> spaces.Actions:
    """Converts a Gymnasium action space to ours, or refuses one that is not supported."""
    if isinstance(space, gym.spaces.Box) and space.low.size and space.dtype != bool:
        if not space.is_bounded():
            raise UsageError(f"actions need finite bounds, and {_named(space)} has none.")
        return spaces.Box(space.low, space.high)
    if discrete := _discrete_space(space):
        return discrete
    raise UsageError(
        f"actions of the space {_named(space)} are not supported. These are: Discrete,"
        " MultiDiscrete, and Box with finite bounds."
    )


def _discrete_space(space: gym.Space) -> spaces.Discrete | spaces.MultiDiscrete | None:
    if isinstance(space, gym.spaces.Discrete):
        return spaces.Discrete(int(space.n), int(space.start))
    if isinstance(space, gym.spaces.MultiDiscrete):
        sizes, starts = (tuple(np.ravel(x).tolist()) for x in (space.nvec, space.start))
        return spaces.MultiDiscrete(space.shape, sizes, starts)
    return None


def _named(space: Any) -> str:
    text, kind = " ".join(str(space).split())[:120], type(space).__name__
    return text if text.startswith(kind) else kind
