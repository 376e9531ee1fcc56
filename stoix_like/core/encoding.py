"""Converts between a task's own observations and those that systems work with.

Each function takes one value or a batch, and computes with `xp`, which is NumPy or `jax.numpy`.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np

from stoix_like.core import masks, spaces
from stoix_like.core.environment import EnvSpec
from stoix_like.core.spaces import Discrete, Image, MultiDiscrete, Numbers
from stoix_like.core.types import Observation, Tree


def encode_observation(
    spec: EnvSpec, raw: Tree, mask: Tree, step_count: Any, xp: Any = jnp
) -> Observation:
    """Sorts the parts of a task's observation into numbers, categories and images.

    Args:
        spec: The task's spaces.
        raw: The observation as the task gives it. Each part starts with the batch's axes.
        mask: The action mask in a form that `masks.as_row` reads, or None. One that the observation
            holds applies as well.
        step_count: [*batch] steps since the episode began.
        xp: The array library to compute with.
    """
    batch = step_count.shape
    numbers, categories, images = [], [], []
    for path, part in spaces.parts(spec.observations):
        value = xp.asarray(spaces.pick(raw, path)).reshape((*batch, *part.shape))
        if isinstance(part, Numbers):
            numbers.append(value.astype(np.float32).reshape((*batch, part.size)))
        elif isinstance(part, Image):
            images.append(value.astype(part.dtype))
        else:
            flat = value.reshape((*batch, len(part.sizes))).astype(np.int32)
            categories.append(flat - np.array(part.starts, np.int32))
    view = xp.concatenate(numbers, -1) if numbers else xp.zeros((*batch, 0), np.float32)
    legal = masks.as_row(spec.actions, mask, batch, xp) if mask_width(spec) else None
    if legal is not None and (key := mask_key(spec)):
        legal = legal & masks.as_row(spec.actions, raw[key], batch, xp)
    return Observation(
        agent_view=view.reshape((*batch, *view_shape(spec))),
        action_mask=legal,
        step_count=step_count,
        categories=xp.concatenate(categories, -1) if categories else None,
        images=tuple(images) or None,
    )


def split_observation(spec: EnvSpec, obs: Observation) -> dict[tuple, Any]:
    """Each part of an encoded observation in its own shape, by its path. Categories start at 0."""
    batch, values = obs.step_count.shape, {}
    view = obs.agent_view.reshape((*batch, sum(x.size for x in parts_of(spec, Numbers))))
    categories: Any = obs.categories
    images = iter(obs.images or ())
    for path, part in spaces.parts(spec.observations):
        if isinstance(part, Numbers):
            value, view = view[..., : part.size], view[..., part.size :]
        elif isinstance(part, Image):
            value = next(images)
        else:
            count = len(part.sizes)
            value, categories = categories[..., :count], categories[..., count:]
        values[path] = value.reshape((*batch, *part.shape))
    return values


def decode_observation(spec: EnvSpec, obs: Observation) -> Tree:
    """Rebuilds the task's own observation. It is the inverse of `encode_observation`."""
    values = split_observation(spec, obs)

    def decoded(path: tuple, part: Any) -> Any:
        is_choice = isinstance(part, Discrete | MultiDiscrete)
        return values[path] + np.reshape(part.starts, part.shape) if is_choice else values[path]

    return spaces.map_parts(decoded, spec.observations)


def actor_observation(spec: EnvSpec, obs: Observation) -> Observation:
    """An observation as `spec.of_actor` has it, without the parts that only the critic sees."""
    if not spec.critic_only:
        return obs
    seen = encode_observation(spec.of_actor, decode_observation(spec, obs), None, obs.step_count)
    return seen._replace(action_mask=obs.action_mask, memory=obs.memory)


def actor_features(spec: EnvSpec) -> np.ndarray:
    """Which numbers of a flattened `Observation.agent_view` the policy sees, as booleans."""
    numeric = [(path, x) for path, x in spaces.parts(spec.observations) if isinstance(x, Numbers)]
    seen = np.array([not spec.is_critic_only(path) for path, _ in numeric], bool)
    return seen.repeat([part.size for _, part in numeric])


def stabilised(obs: Observation, reward: Any, ended: Any, xp: Any = jnp) -> tuple[Any, Any, Any]:
    """Puts 0 for the NaNs with which a task ends an episode when its physics blows up.

    Returns:
        The observation, the reward [...], and whether each step [...] was such an end.
    """
    holes, lost = xp.isnan(obs.agent_view), ~xp.isfinite(reward)
    features = tuple(range(xp.ndim(ended), holes.ndim))
    unstable = ended & (lost | holes.any(features))
    view = xp.where(holes & xp.expand_dims(ended, features), 0, obs.agent_view)
    return obs._replace(agent_view=view), xp.where(lost & ended, 0, reward), unstable


def mask_width(spec: EnvSpec) -> int:
    """The length of `Observation.action_mask`, or 0 if it is None."""
    has_mask = isinstance(spec.actions, Discrete) or spec.masked is not None
    return sum(spaces.choice_sizes(spec.actions)) * has_mask


def mask_key(spec: EnvSpec) -> str | None:
    """The key at which the task's observations hold an action mask that is applied."""
    return masks.key_in(spec.observations) if spec.masked else None


def view_shape(spec: EnvSpec) -> tuple[int, ...]:
    """The shape of `Observation.agent_view`: that of a lone numeric array, or else flat."""
    if isinstance(spec.observations, Numbers):
        return spec.observations.shape
    return (sum(part.size for part in parts_of(spec, Numbers)),)


def parts_of(spec: EnvSpec, kind: Any) -> list[Any]:
    """The parts of the observation space that are of this kind, such as `Image`."""
    return [part for _, part in spaces.parts(spec.observations) if isinstance(part, kind)]


def dummy_observation(spec: EnvSpec, memory: Tree = None) -> Observation:
    """An observation with the right shapes and dtypes, to initialise networks and buffers with."""
    raw = spaces.map_parts(lambda _, part: np.zeros(part.shape), spec.observations)
    return encode_observation(spec, raw, None, jnp.int32(0))._replace(memory=memory)
