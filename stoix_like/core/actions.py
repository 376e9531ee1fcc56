"""Converts between a task's own actions and the one array that systems work with.

That array is an index from 0 for `Discrete` actions. Otherwise it is a vector, which has the index
of each discrete choice and then each continuous number in [-1, 1]. It is of int32 if it has only
choices, and else of float32. Functions take a batch or one value, and compute with `xp`, which is
NumPy or `jax.numpy`.
"""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.dtypes import canonicalize_dtype

from stoix_like.core import spaces
from stoix_like.core.spaces import Actions, Box, Discrete, Tree

NEAR_ONE = 1 - 1e-6  # Keeps an action without a bound finite: within 707, or 1,414 on one side.


def dummy_action(space: Actions) -> Array:
    """An action with the right shape and dtype."""
    choices, amounts = len(spaces.choice_sizes(space)), spaces.continuous_size(space)
    shape = () if isinstance(space, Discrete) else choices + amounts
    return jnp.zeros(shape, None if amounts else jnp.int32)


def encode_action(space: Actions, action: Tree) -> np.ndarray:
    """Maps a task's actions [N, ...] to ours. Those past a bound are clipped."""
    choices, amounts = [], []
    for path, part in spaces.parts(space):
        value = np.asarray(spaces.pick(action, path)).reshape(-1, math.prod(part.shape))
        if isinstance(part, Box):
            amounts.append(_to_unit(part, value.reshape(-1, *part.shape)).reshape(value.shape))
        else:
            choices.append(value - np.array(part.starts))
    joined = np.concatenate(choices + amounts, -1).astype(np.float32 if amounts else np.int32)
    return joined[:, 0] if isinstance(space, Discrete) else joined


def decode_action(space: Actions, action: Any, xp: Any = jnp) -> Tree:
    """Maps our actions to the task's own, in its space's dtypes or JAX's nearest to them."""
    action = action[..., None] if isinstance(space, Discrete) else action
    values, start = {}, 0
    for path, part in sorted(spaces.parts(space), key=lambda x: isinstance(x[1], Box)):
        end = start + math.prod(part.shape)
        value, start = action[..., start:end], end
        if isinstance(part, Box):
            values[path] = _from_unit(part, value.reshape((*action.shape[:-1], *part.shape)), xp)
        else:
            value = value.astype(np.int32) + np.array(part.starts, np.int32)
            values[path] = value.reshape((*action.shape[:-1], *part.shape))
    if xp is np:
        return in_own_dtype(space, spaces.map_parts(lambda path, _: values[path], space))
    return spaces.map_parts(lambda path, x: values[path].astype(canonicalize_dtype(x.dtype)), space)


def in_own_dtype(space: Actions, action: Tree) -> Tree:
    """A task's actions as NumPy arrays in the dtypes of its space, and so within its bounds."""

    def converted(path: tuple, part: Any) -> np.ndarray:
        value = np.asarray(spaces.pick(action, path))
        if isinstance(part, Box):
            return np.asarray(value.astype(part.low.dtype).clip(part.low, part.high))
        return value.astype(part.dtype)

    return spaces.map_parts(converted, space)


def _to_unit(space: Box, action: np.ndarray) -> np.ndarray:
    no_low, no_high, low, high = _bounds(space)
    middle, half = high / 2 + low / 2, high / 2 - low / 2
    half = half + 0.5 if _is_whole(space) else np.where(half * ~(no_low | no_high), half, 1)
    offset = np.float64(action) - np.where(no_low, high, low)
    up, down = (1 - 2 / (1 + np.maximum(x, 0) ** 2) for x in (offset, -offset))
    unbounded = np.select([no_low & no_high, no_high], [offset / np.hypot(1, offset), up], -down)
    return np.clip(np.where(no_low | no_high, unbounded, (action - middle) / half), -1, 1)


def _from_unit(space: Box, unit: Any, xp: Any) -> Any:
    """Scales `unit` = tanh(u) between two bounds. With one it is exp(u) from it, else sinh(u)."""
    no_low, no_high, low, high = _bounds(space)
    middle, half = high / 2 + low / 2, high / 2 - low / 2
    action = middle + (half + 0.5 if _is_whole(space) else half) * unit  # Equal shares if whole.
    if (no_low | no_high).any():
        unit = xp.clip(unit, -NEAR_ONE, NEAR_ONE)
        grown = xp.sqrt((1 + unit) / (1 - unit))
        free = xp.where(no_low, high - 1 / grown, low + grown)
        free = xp.where(no_low & no_high, (grown - 1 / grown) / 2, free)
        action = xp.where(no_low | no_high, free, action)
    if _is_whole(space):
        return xp.clip(xp.round(action), space.low.astype(float), space.high.astype(float))
    return xp.clip(action, space.low, space.high)


@functools.lru_cache  # An actor asks at every step.
def _bounds(space: Box) -> tuple[np.ndarray, ...]:
    """Where there is no low bound, where there is no high one, and the bounds with 0 there.

    Whole numbers of 32 bits or more have none at their dtype's limits, as Gymnasium writes that.
    """
    no_low, no_high = np.isinf(space.low), np.isinf(space.high)
    if _is_whole(space) and (limits := np.iinfo(space.dtype)).bits >= 32:
        no_low, no_high = (space.low == limits.min) & (space.low < 0), space.high == limits.max
    return no_low, no_high, np.where(no_low, 0, space.low), np.where(no_high, 0, space.high)


def _is_whole(space: Box) -> bool:
    return space.low.dtype.kind in "iu"
