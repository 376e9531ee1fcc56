"""What an evaluator does for either kind of task: it scores, shows or transcribes episodes."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jax.sharding import Mesh
from jax.stages import Compiled, Lowered

from stoix_like.core.environment import Camera
from stoix_like.core.system import Mode, Player
from stoix_like.core.types import Observation, Tree

STREAM = 0xE7A1  # Sets evaluation's keys apart from those that training draws from the same seed.


class EpisodeScores(NamedTuple):
    """A population's have an axis of members first."""

    returns: Tree  # [episodes]
    lengths: Tree  # [episodes]
    unfinished: Tree  # [episodes] bool: stopped by the cap on steps, not by the task
    successes: Tree = -1  # [episodes] 1 or 0, or -1 where the task did not say

    @property
    def success_rate(self) -> float | None:
        """None for a task that never says. If it says only sometimes, silence is failure."""
        said = np.asarray(self.successes)
        return float((said > 0).mean()) if (said >= 0).any() else None


class Frame(NamedTuple):
    """A moment of an episode that is being watched."""

    state: Tree  # The task's own, for its camera.
    obs: Observation
    score: float  # The return so far.


class Transitions(NamedTuple):
    """A step in some episodes, or else their start. Each field has a row for each of them."""

    numbers: np.ndarray
    obs: Observation  # After the step.
    step: tuple[np.ndarray, ...] = ()  # The action in its own units, the reward and the two flags.


@dataclass
class Evaluator(ABC):
    """An episode's randomness depends on the seed and its number alone.

    Every episode that starts is played to its end, so short episodes are not favoured.
    """

    player: Player
    mesh: Mesh
    episodes: int
    mode: Mode
    cap: int  # On the steps of an episode.

    @abstractmethod
    def lower(self, abstract_params: Tree) -> Lowered: ...

    @abstractmethod
    def run(self, program: Compiled, params: Tree, seed: Tree) -> EpisodeScores:
        """Collective. `seed` is a list for a population."""

    @abstractmethod
    def watch(
        self, program: Compiled, params: Tree, seed: int
    ) -> tuple[Camera | None, Iterator[Frame]]:
        """The first episode, step by step."""

    @abstractmethod
    def transitions(self, params: Tree, seed: int) -> Iterator[Transitions]:
        """The episodes of `run`, a few at a time."""

    def close(self) -> None:
        return None
