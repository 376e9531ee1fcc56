"""One Gymnasium environment. Worker processes import this, so it imports no JAX."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from stoix_like.core import masks
from stoix_like.core.errors import UsageError
from stoix_like.platform.patches import hush_mujoco

from ..adapting import reported_success

_RESET = "reset(self, *, seed=None, options=None) must return (observation, info)"
_STEP = "step must return (observation, reward, terminated, truncated, info)"
_SCALARS = {bool, int, float, np.bool_, np.float32, np.float64}  # Quicker to tell than a size.


class GymnasiumInstance:
    """A Gymnasium environment as a `HostEnvironment`.

    Gymnasium's vector environments are not used, as each episode needs a seed of its own.
    """

    def __init__(self, make: Callable[[], Any]) -> None:
        hush_mujoco()
        self.env, self._info = make(), dict[str, Any]()

    def reset(self, seed: int, options: dict[str, float] | None = None) -> tuple:
        """Starts the episode of this seed, and returns the fields of an `Outcome`."""
        try:
            result = self.env.reset(seed=int(seed), **({"options": options} if options else {}))
        except TypeError as error:
            if not any(f"keyword argument '{name}'" in str(error) for name in ("seed", "options")):
                raise
            raise UsageError(f"it has Gym's old interface: {_RESET}.") from error
        observation, self._info = _checked(result, 2, _RESET)
        return observation, 0.0, False, False, self._info.get("action_mask"), None

    def step(self, action: Any) -> tuple:
        """Plays an action in the task's own units, and returns the fields of an `Outcome`."""
        result = _checked(self.env.step(action), 5, _STEP)
        observation, reward, terminated, truncated, self._info = result
        numbers = reward, terminated, truncated
        if not _SCALARS.issuperset(map(type, numbers)) and any(np.size(x) != 1 for x in numbers):
            raise UsageError("step must return one reward and two flags, for a single environment.")
        reward = reward.item() if isinstance(reward, np.ndarray) else reward
        mask, success = self._info.get("action_mask"), reported_success(self._info)
        success = None if success is None else bool(success)
        return observation, reward, bool(terminated), bool(truncated), mask, success, self._info

    def other_mask(self) -> Any:
        """A mask under another name in `info`, or from a method such as `action_masks()`."""
        for name in masks.NAMES:
            if name in self._info:
                return self._info[name]
        found = self._mask_name and self.env.get_wrapper_attr(self._mask_name)
        return found() if callable(found) else found

    @functools.cached_property
    def _mask_name(self) -> str | None:
        return next(filter(self.env.has_wrapper_attr, masks.NAMES), None)

    @property
    def unwrapped(self) -> gym.Env:
        """The environment behind its wrappers."""
        return self.env.unwrapped

    @property
    def bounds(self) -> dict[tuple, tuple[np.ndarray, np.ndarray]]:
        """The low and the high of each `Box` in the observation space, by its path."""
        return dict(_bounds(self.env.observation_space))

    def close(self) -> None:
        """Closes the environment."""
        self.env.close()


def _checked(result: Any, count: int, rule: str) -> Any:
    if not (isinstance(result, (tuple, list)) and len(result) == count):
        found = f"{len(result)} values" if isinstance(result, tuple) else type(result).__name__
        raise UsageError(f"{rule}, as in Gymnasium. It returns {found}.")
    if not hasattr(result[-1], "get"):
        raise UsageError(f"{rule}, where info is a dictionary, not {type(result[-1]).__name__}.")
    return result


def _bounds(space: gym.Space, path: tuple = ()) -> Iterator[tuple[tuple, Any]]:
    if isinstance(space, gym.spaces.Box):
        yield path, (space.low, space.high)
    elif isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        for key, part in space.items() if isinstance(space, gym.spaces.Dict) else enumerate(space):
            yield from _bounds(part, (*path, key))
