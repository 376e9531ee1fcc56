"""The chain of transforms that checks a recorded episode and encodes it for a system."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from stoix_like.core import spaces
from stoix_like.core.actions import encode_action
from stoix_like.core.encoding import encode_observation
from stoix_like.core.environment import EnvSpec
from stoix_like.core.errors import UsageError
from stoix_like.core.recordings import Dataset, Episode
from stoix_like.core.spaces import Box, Discrete, MultiDiscrete


def require_fit(dataset: Dataset, spec: EnvSpec) -> None:
    """Refuses a dataset that is empty, or whose declared spaces are not the task's."""
    if not (dataset.episodes and dataset.steps):
        raise UsageError(f"dataset={dataset.name} is empty.")
    theirs, ours = (dict(_spaces_in_words(x.observations, x.actions)) for x in (dataset, spec))
    for field in sorted({*theirs, *ours}):
        if theirs.get(field) != ours.get(field):
            raise UsageError(
                f"dataset={dataset.name} does not fit env={spec.id}: in every episode its {field}"
                f" is {theirs.get(field, 'absent')}, and the task's is {ours.get(field, 'absent')}."
            )


def checked(episode: Episode, spec: EnvSpec) -> Episode:
    """Returns the episode, or raises a `ValueError` naming a field of a wrong shape or value."""
    steps, flat = len(episode.rewards), spaces.Numbers(())
    fields: list[tuple[str, Any, Any, int]] = [
        (spaces.part_name(path), spaces.pick(episode.observations, path), part, steps + 1)
        for path, part in spaces.parts(spec.observations)
    ]
    fields += [
        (spaces.part_name(path, "actions"), spaces.pick(episode.actions, path), part, steps)
        for path, part in spaces.parts(spec.actions)
    ]
    fields += [(x, getattr(episode, x), flat, steps) for x in Episode._fields[2:5]]
    for name, values, space, count in fields:
        _check_field(name, np.asarray(values), space, count)
    return episode


def without_incomplete_steps(episode: Episode, spec: EnvSpec) -> Episode:
    """Drops the last step if its successor is missing, and the first if its mask is.

    It also drops the parts of the observation that the task's spec leaves out.
    """
    observations = spaces.map_parts(
        lambda path, _: np.asarray(spaces.pick(episode.observations, path)), spec.observations
    )
    given = episode.action_masks if spaces.choice_sizes(spec.actions) else None
    steps, seen = len(episode.rewards), {len(x) for x in jax.tree.leaves(observations)}
    masked = {len(x) for x in jax.tree.leaves(given)}
    first, last = int(masked == {steps} and seen != {steps}), steps - (seen == {steps})
    if (first, last) != (0, steps):
        observations = jax.tree.map(lambda x: x[first:], observations)
        episode = Episode(None, *jax.tree.map(lambda x: x[first:last], episode[1:5]))
        given = jax.tree.map(lambda x: x[: last + 1], given)
    return episode._replace(observations=observations, action_masks=given)


def with_end_flags(episode: Episode, spec: EnvSpec) -> Episode:
    """Marks the last step as truncated. A step that terminated is never truncated too."""
    terminated, truncated = (np.ravel(x).astype(bool) for x in episode[3:5])
    truncated[-1:] = True
    return episode._replace(terminations=terminated, truncations=truncated & ~terminated)


def with_encoded_actions(episode: Episode, spec: EnvSpec) -> Episode:
    """Maps the task's own actions to indices from 0 and numbers in [-1, 1]."""
    return episode._replace(actions=encode_action(spec.actions, episode.actions))


def with_encoded_observations(episode: Episode, spec: EnvSpec) -> Episode:
    """Turns the raw observations and action masks into an `Observation` of [steps + 1]."""
    counts = np.arange(len(episode.rewards) + 1, dtype=np.int32)
    obs = encode_observation(spec, episode.observations, episode.action_masks, counts, np)
    if obs.action_mask is not None:  # The action that was taken always counts as legal.
        legal: Any = np.array(obs.action_mask)
        sizes = spaces.choice_sizes(spec.actions)
        taken = episode.actions.reshape(len(counts) - 1, -1)[:, : len(sizes)].astype(int)
        legal[counts[:-1, None], taken + np.cumsum([0, *sizes[:-1]])] = True
        obs = obs._replace(action_mask=legal)
    return episode._replace(observations=obs, rewards=np.ravel(episode.rewards), action_masks=None)


CHAIN = (checked, with_end_flags, with_encoded_actions, with_encoded_observations)


def prepared(
    dataset: Dataset, numbers: range, spec: EnvSpec, left_out: Callable[[int], object] = int
) -> Iterator[Episode]:
    """Yields the episodes with these numbers after the whole chain, leaving out empty ones.

    `left_out` is told how many incomplete steps each has lost.
    """
    for number, recorded in zip(numbers, dataset.read(numbers), strict=True):
        try:
            episode = (
                without_incomplete_steps(recorded, spec) if len(recorded.rewards) else recorded
            )
            left_out(len(recorded.rewards) - len(episode.rewards))
            if len(episode.rewards):
                for transform in CHAIN:
                    episode = transform(episode, spec)
                yield episode
        except (ValueError, LookupError, TypeError) as error:
            cause = str(error).rstrip(".")
            raise UsageError(f"episode {number} of dataset={dataset.name}: {cause}.") from error


def _check_field(name: str, values: np.ndarray, space: Any, count: int) -> None:
    if len(values) != count or values.size != count * np.prod(space.shape):
        raise ValueError(f"{name} has shape {values.shape}, not {(count, *space.shape)}")
    rows = values.reshape(count, -1)
    if isinstance(space, Discrete | MultiDiscrete):
        bad = (rows % 1 != 0) | (rows < space.starts) | (rows >= np.add(space.starts, space.sizes))
    elif name.startswith("observation") and isinstance(space, spaces.Numbers):
        bad = np.isnan(rows) | (np.isfinite(rows) & (np.abs(rows) > np.finfo(np.float32).max))
    else:
        bad = ~(np.abs(rows) <= np.finfo(np.float32).max) if rows.dtype.kind == "f" else np.False_
    if bad.any():
        step, column = np.argwhere(bad)[0]
        raise ValueError(f"{name} is {rows[step, column]} at step {step}")


def _spaces_in_words(observations: Any, actions: Any) -> Iterator[tuple[str, str]]:
    named = [(spaces.part_name(path), part) for path, part in spaces.parts(observations)]
    named += [(spaces.part_name(path, "action"), part) for path, part in spaces.parts(actions)]
    for name, part in named:
        if isinstance(part, Box):
            low, high = (np.float32(x).round(5).ravel().tolist() for x in (part.low, part.high))
            yield name, f"from {_listed(low)} to {_listed(high)}"
        elif isinstance(part, Discrete | MultiDiscrete):
            yield name, f"{part}" + f" from {_listed(part.starts)}" * any(part.starts)
        else:
            yield name, f"of shape {part.shape}"


def _listed(numbers: Any) -> str:
    return f"[{', '.join(f'{x:g}' for x in numbers)}]"
