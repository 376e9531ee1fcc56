"""Recorded experience: the episodes of a dataset, and the sequences that a system learns from."""

import collections
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

import numpy as np
from jax import Array

from stoix_like.core.types import Observation, Tree


class Episode(NamedTuple):
    """One recorded episode, with observations and actions in the task's own units."""

    observations: Tree  # [steps + 1]: the last is the true final one
    actions: Tree  # [steps]
    rewards: np.ndarray
    terminations: np.ndarray
    truncations: np.ndarray
    action_masks: Tree = None  # [steps + 1]


class Dataset(Protocol):
    """A collection of recorded episodes, numbered from 0."""

    name: str
    episodes: int
    steps: int
    observations: Tree  # The spaces, as in an `EnvSpec`.
    actions: Tree

    def read(self, numbers: Iterable[int]) -> Iterator[Episode]:
        """Yields the episodes with these numbers, in that order."""


class SequenceSpec(NamedTuple):
    """The sequences that a system wants from a dataset for each learning phase."""

    updates: int  # Gradient steps in a learning phase.
    batch_size: int  # Sequences for each update, over all devices.
    length: int  # Steps in a sequence.
    burn_in: int = 0  # Steps at its start that only refresh the recurrent state.
    trained: int = 1  # Steps after those that are trained on. Any others lengthen the returns.


class SequenceBatch(NamedTuple):
    """A learning phase's recorded sequences. Every field starts with [updates, T, B].

    A sequence that outlasts its episode repeats the episode's last step, and a burn-in that starts
    before the episode repeats the first.
    """

    obs: Observation
    action: Array  # indices, or a vector in [-1, 1]
    reward: Array
    terminated: Array
    truncated: Array  # Also where a recording simply stops.
    next_obs: Observation


# The names that release 0.1.0 gave these records, for systems that were written against it.
Lesson = collections.namedtuple("Lesson", "updates windows length lead trained", defaults=(0, 1))
Windows = SequenceBatch
