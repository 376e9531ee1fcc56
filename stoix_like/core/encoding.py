"""Converts between a task's own observations and actions and those that systems work with.

Each function takes one value or a batch, and computes with `xp`, which is NumPy or `jax.numpy`.
"""

import functools
import operator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from stoix_like.core import spaces
from stoix_like.core.environment import EnvSpec
from stoix_like.core.spaces import Actions, Box, Discrete, Image, MultiDiscrete, Numbers
from stoix_like.core.types import Observation, Tree


def encode_observation(
    spec: EnvSpec, raw: Tree, mask: Any, step_count: Any, xp: Any = jnp
) -> Observation:
    """Sorts the parts of a task's observation into numbers, categories and images.

    Args:
        spec: The task's spaces.
        raw: The observation as the task gives it. Each part starts with the batch's axes.
        mask: [*batch, A] or [A], true for each legal action. None if all are legal.
        step_count: [*batch] steps since the episode began.
        xp: The array library to compute with.
    """
    batch = step_count.shape
    numbers, categories, images = [], [], []
    for path, part in spaces.parts(spec.observations):
        value = xp.asarray(pick(raw, path)).reshape((*batch, *part.shape))
        if isinstance(part, Numbers):
            numbers.append(value.astype(np.float32).reshape((*batch, part.size)))
        elif isinstance(part, Image):
            images.append(value.astype(part.dtype))
        else:
            flat = value.reshape((*batch, len(part.sizes))).astype(np.int32)
            categories.append(flat - np.array(part.starts, np.int32))
    view = xp.concatenate(numbers, -1) if numbers else xp.zeros((*batch, 0), np.float32)
    return Observation(
        agent_view=view.reshape((*batch, *view_shape(spec))),
        action_mask=_legal(spec.actions, mask, batch, xp),
        step_count=step_count,
        categories=xp.concatenate(categories, -1) if categories else None,
        images=tuple(images) or None,
    )


def decode_observation(spec: EnvSpec, obs: Observation) -> Tree:
    """Rebuilds the task's own observation in NumPy. It is the inverse of `encode_observation`."""
    batch, raw = obs.step_count.shape, {}
    view, images = np.reshape(obs.agent_view, (*batch, -1)), list(obs.images or ())
    categories = np.asarray(obs.categories)
    for path, part in spaces.parts(spec.observations):
        if isinstance(part, Numbers):
            value, view = np.split(view, [part.size], -1)
        elif isinstance(part, Image):
            value = np.asarray(images.pop(0))
        else:
            value, categories = np.split(categories, [len(part.sizes)], -1)
            value = value + np.array(part.starts, np.int64)
        raw[path] = value.reshape((*batch, *part.shape))
    return spaces.map_parts(lambda path, _: raw[path], spec.observations)


def encode_action(space: Actions, action: np.ndarray) -> np.ndarray:
    """Maps a task's actions [N, ...] to indices from 0, or to [N, D] clipped to [-1, 1]."""
    if isinstance(space, Discrete):
        return (action.reshape(-1) - space.start).astype(np.int32)
    if isinstance(space, MultiDiscrete):
        return (action.reshape(len(action), -1) - space.starts).astype(np.int32)
    middle, half = space.high / 2 + space.low / 2, space.high / 2 - space.low / 2
    half = half + 0.5 if np.issubdtype(space.low.dtype, np.integer) else np.where(half, half, 1)
    scaled = (action.reshape(-1, *space.shape) - middle) / half
    return np.clip(scaled, -1, 1).reshape(len(action), -1).astype(np.float32)


def decode_action(space: Actions, action: Any, xp: Any = jnp) -> Any:
    """Maps indices from 0, or a vector [..., D] in [-1, 1], to the task's own actions."""
    if isinstance(space, Discrete):
        return action + space.start
    shape = (*action.shape[:-1], *space.shape)
    if isinstance(space, MultiDiscrete):
        return (action + np.array(space.starts, np.int32)).reshape(shape)
    middle, half = space.high / 2 + space.low / 2, space.high / 2 - space.low / 2
    if np.issubdtype(space.low.dtype, np.integer):  # Each whole number gets an equal share.
        scaled = xp.round(middle + (half + 0.5) * action.reshape(shape))
    else:
        scaled = middle + half * action.reshape(shape)
    return xp.clip(scaled, space.low, space.high)


def action_dtype(space: Actions) -> Any:
    """The NumPy dtype in which a task is given its actions."""
    return space.low.dtype if isinstance(space, Box) else np.int64


def pick(raw: Tree, path: tuple) -> Any:
    """The part of a nested observation that the keys in `path` lead to."""
    return functools.reduce(operator.getitem, path, raw)


def view_shape(spec: EnvSpec) -> tuple[int, ...]:
    """The shape of `Observation.agent_view`: that of a lone numeric array, or else flat."""
    if isinstance(spec.observations, Numbers):
        return spec.observations.shape
    return (sum(part.size for part in parts_of(spec, Numbers)),)


def parts_of(spec: EnvSpec, kind: Any) -> list[Any]:
    """The parts of the observation space that are of this kind, such as `Image`."""
    return [part for _, part in spaces.parts(spec.observations) if isinstance(part, kind)]


def dummy_action(spec: EnvSpec) -> Array:
    """An action with the right shape and dtype."""
    actions = spec.actions
    if isinstance(actions, Box):
        return jnp.zeros(actions.size)
    return jnp.zeros(() if isinstance(actions, Discrete) else len(actions.sizes), jnp.int32)


def dummy_observation(spec: EnvSpec, memory: Tree = None) -> Observation:
    """An observation with the right shapes and dtypes, to initialise networks and buffers with."""
    raw = spaces.map_parts(lambda _, part: np.zeros(part.shape), spec.observations)
    return encode_observation(spec, raw, None, jnp.int32(0))._replace(memory=memory)


def _legal(actions: Actions, mask: Any, batch: tuple[int, ...], xp: Any) -> Any:
    if not isinstance(actions, Discrete):
        return None
    legal = xp.asarray(True if mask is None else mask).astype(bool)
    return xp.broadcast_to(legal, (*batch, actions.size))
