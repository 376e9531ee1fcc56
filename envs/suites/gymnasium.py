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
from stoix_like.core.settings import MAX_COUNT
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
        for missing in (x for x in ("observation_space", "action_space") if not hasattr(sample, x)):
            raise UsageError(f"{name} has no {missing}. Set it in __init__.")
        observations = observation_space(sample.observation_space)
        actions = action_space(_useful_actions(sample))
        limit = sample.spec and sample.spec.max_episode_steps
        drawable = "rgb_array" in sample.metadata.get("render_modes", ())

    def make_with_camera() -> tuple[GymnasiumInstance, Camera | None]:
        from ..rendering.cameras import gymnasium_camera

        made_by_id = getattr(factory, "func", None) is gym.make and drawable
        maker = functools.partial(factory, render_mode="rgb_array") if made_by_id else factory
        instance = GymnasiumInstance(maker)
        return instance, gymnasium_camera(instance.env)

    spec = EnvSpec(suite, name, observations, actions, limit or None)
    make_instance = functools.partial(GymnasiumInstance, factory)
    return HostTask(spec, make_instance, make_with_camera, isolate, takes_options=suite != "atari")


def observation_space(space: gym.Space, path: tuple = ()) -> Tree:
    """Converts a Gymnasium observation space to ours, or refuses one that is not supported.

    Text beside other parts is left out.
    """
    if _is_nested(space, path, "observation"):
        converted = _map_children(observation_space, space, path)
        if not path and not any(spaces.parts(converted)):
            raise UsageError("the observation has only text. Add a wrapper that encodes it.")
        return converted
    if path and space.dtype is not None and space.dtype.kind == "U":
        return ()
    if isinstance(space, gym.spaces.Box):
        return array_space(space.shape, space.dtype, space.low, space.high)
    if isinstance(space, gym.spaces.MultiBinary):
        return spaces.Numbers(space.shape)
    return _discrete_space(space, path, "observation")


def action_space(space: gym.Space, path: tuple = ()) -> spaces.Actions:
    """Converts a Gymnasium action space to ours, or refuses one that is not supported."""
    if _is_nested(space, path, "action"):
        return _map_children(action_space, space, path)
    if isinstance(space, gym.spaces.MultiBinary):
        return _choices(np.full(space.shape, 2), np.zeros(space.shape, int), "int8")
    if isinstance(space, gym.spaces.Box) and space.low.size:
        if space.dtype == bool:
            return _choices(1 + (space.high > space.low), space.low.astype(int), "bool")
        return spaces.Box(space.low, space.high)
    return _discrete_space(space, path, "action")


def _useful_actions(env: gym.Env) -> gym.Space:
    """`ClipAction` declares no bounds, but beyond those that it clips to all actions are alike."""
    space = env.action_space
    while isinstance(env, gym.Wrapper) and env.action_space is space:
        if isinstance(env, gym.wrappers.ClipAction):
            return _useful_actions(env.env)
        env = env.env
    return space


def _is_nested(space: gym.Space, path: tuple, whole: str) -> bool:
    if len(path) > MAX_NESTING:
        raise UsageError(f"the {whole} space is nested more than {MAX_NESTING} deep.")
    if not isinstance(space, gym.Space):
        raise UsageError(f"{whole}_space must be of gymnasium.spaces, and it is {space!r}.")
    if isinstance(space, gym.spaces.Dict) and not all(isinstance(key, str) for key in space):
        raise UsageError(f"the keys of a Dict {whole} must be text, not {list(space)}.")
    return isinstance(space, gym.spaces.Dict | gym.spaces.Tuple) and len(space) > 0


def _map_children(convert: Callable, space: Any, path: tuple) -> Tree:
    if isinstance(space, gym.spaces.Dict):
        return {key: convert(part, (*path, key)) for key, part in space.items()}
    return tuple(convert(part, (*path, index)) for index, part in enumerate(space))


def _discrete_space(space: Any, path: tuple, whole: str) -> spaces.Discrete | spaces.MultiDiscrete:
    if isinstance(space, gym.spaces.Discrete):
        found: Any = spaces.Discrete(int(space.n), int(space.start), dtype=str(space.dtype))
    elif isinstance(space, gym.spaces.MultiDiscrete):
        found = _choices(space.nvec, space.start, str(space.dtype))
    else:
        where = f", as in {spaces.part_name(path, whole)}," if path else ""
        raise UsageError(
            f"{whole}s of the space {_named(space)}{where} are not supported. These are: Box,"
            " Discrete, MultiDiscrete, MultiBinary, and a Dict or Tuple of them."
        )
    if min(found.starts) < -MAX_COUNT or max(found.starts) + max(found.sizes) > MAX_COUNT:
        raise UsageError(f"the numbers of {spaces.part_name(path, whole)} must fit in 32 bits.")
    return found


def _choices(sizes: np.ndarray, starts: np.ndarray, dtype: str) -> spaces.MultiDiscrete:
    flat = (tuple(np.ravel(x).tolist()) for x in (sizes, starts))
    return spaces.MultiDiscrete(np.shape(sizes), *flat, dtype=dtype)


def _named(space: Any) -> str:
    text, kind = " ".join(str(space).split())[:120], type(space).__name__
    return text if text.startswith(kind) else kind
