"""The chain of transforms that checks a recorded episode and encodes it for a system."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from stoix_like.core import spaces
from stoix_like.core.encoding import encode_action, encode_observation, pick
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
        (spaces.part_name(path), pick(episode.observations, path), part, steps + 1)
        for path, part in spaces.parts(spec.observations)
    ]
    fields += [("actions", episode.actions, spec.actions, steps)]
    fields += [(x, getattr(episode, x), flat, steps) for x in Episode._fields[2:5]]
    if episode.action_masks is not None and isinstance(spec.actions, Discrete):
        mask = spaces.Numbers(spec.actions.sizes)
        fields += [("action_mask", episode.action_masks, mask, steps + 1)]
    for name, values, space, count in fields:
        _check_field(name, np.asarray(values), space, count)
    return episode


def with_end_flags(episode: Episode, spec: EnvSpec) -> Episode:
    """Marks the last step as truncated. A step that terminated is never truncated too."""
    terminated, truncated = (np.ravel(x).astype(bool) for x in episode[3:5])
    truncated[-1:] = True
    return episode._replace(terminations=terminated, truncations=truncated & ~terminated)


def with_encoded_actions(episode: Episode, spec: EnvSpec) -> Episode:
    """Maps the task's own actions to indices from 0, or to vectors in [-1, 1]."""
    return episode._replace(actions=encode_action(spec.actions, np.asarray(episode.actions)))


def with_encoded_observations(episode: Episode, spec: EnvSpec) -> Episode:
    """Turns the raw observations and action masks into an `Observation` of [steps + 1]."""
    counts = np.arange(len(episode.rewards) + 1, dtype=np.int32)
    obs = encode_observation(spec, episode.observations, episode.action_masks, counts, np)
    if obs.action_mask is not None:  # The action that was taken always counts as legal.
        legal: Any = np.array(obs.action_mask)
        legal[counts[:-1], episode.actions] = True
        obs = obs._replace(action_mask=legal)
    return episode._replace(observations=obs, rewards=np.ravel(episode.rewards), action_masks=None)


CHAIN = (checked, with_end_flags, with_encoded_actions, with_encoded_observations)


def prepared(dataset: Dataset, numbers: range, spec: EnvSpec) -> Iterator[Episode]:
    """Yields the episodes with these numbers after the whole chain, leaving out empty ones."""
    for number, episode in zip(numbers, dataset.read(numbers), strict=True):
        try:
            if len(episode.rewards):
                for transform in CHAIN:
                    episode = transform(episode, spec)
                yield episode
        except (ValueError, LookupError, TypeError) as error:
            raise UsageError(f"episode {number} of dataset={dataset.name}: {error}.") from error


def _check_field(name: str, values: np.ndarray, space: Any, count: int) -> None:
    if len(values) != count or values.size != count * np.prod(space.shape):
        raise ValueError(f"{name} has shape {values.shape}, not {(count, *space.shape)}")
    rows = values.reshape(count, -1)
    if isinstance(space, Discrete | MultiDiscrete):
        bad = (rows % 1 != 0) | (rows < space.starts) | (rows >= np.add(space.starts, space.sizes))
    else:
        bad = ~(np.abs(rows) <= np.finfo(np.float32).max) if rows.dtype.kind == "f" else np.False_
    if bad.any():
        step, column = np.argwhere(bad)[0]
        raise ValueError(f"{name} is {rows[step, column]} at step {step}")


def _spaces_in_words(observations: Any, actions: Any) -> Iterator[tuple[str, str]]:
    named = [(spaces.part_name(path), part) for path, part in spaces.parts(observations)]
    for name, part in [*named, ("action", actions)]:
        if isinstance(part, Box):
            low, high = (np.float32(x).round(5).ravel().tolist() for x in (part.low, part.high))
            yield name, f"from {_listed(low)} to {_listed(high)}"
        elif isinstance(part, Discrete | MultiDiscrete):
            yield name, f"{part}" + f" from {_listed(part.starts)}" * any(part.starts)
        else:
            yield name, f"of shape {part.shape}"


def _listed(numbers: Any) -> str:
    return f"[{', '.join(f'{x:g}' for x in numbers)}]"
