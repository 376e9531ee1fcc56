"""Recorded experience: as episodes in a dataset, and as the windows that a system learns from."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

import numpy as np
from jax import Array

from stoix_like.core.records import Observation, Tree


class Episode(NamedTuple):
    """In the task's own units."""

    observations: Tree  # [steps + 1]: the last is the true final one
    actions: np.ndarray  # [steps]
    rewards: np.ndarray
    terminations: np.ndarray
    truncations: np.ndarray
    action_masks: np.ndarray | None = None  # [steps + 1]


class Dataset(Protocol):
    name: str
    episodes: int
    steps: int
    observations: Tree  # The spaces, as in an `EnvSpec`.
    actions: Tree

    def read(self, numbers: Iterable[int]) -> Iterator[Episode]: ...


class Lesson(NamedTuple):
    """The recorded windows that a system wants for each learning phase."""

    updates: int
    windows: int  # For each update, over all devices.
    length: int
    lead: int = 0  # Steps at a window's start that only refresh a memory.
    trained: int = 1  # Steps after those that are trained on.


class Windows(NamedTuple):
    """Every field starts with [updates, time, windows].

    Where a window is longer than what is left of its episode, it repeats the episode's last step.
    Likewise its lead repeats the first.
    """

    obs: Observation
    action: Array  # indices, or a vector in [-1, 1]
    reward: Array
    terminated: Array
    truncated: Array  # Also where a recording simply stops.
    next_obs: Observation
