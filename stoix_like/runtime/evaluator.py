"""The interface that plays a policy's episodes, in order to score, film or record them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jax.stages import Compiled, Lowered

from stoix_like.core.environment import Camera
from stoix_like.core.system import Mode, Player
from stoix_like.core.types import Observation, Tree

STREAM = 0xE7A1  # Sets evaluation's keys apart from those that training draws from the same seed.


class EpisodeScores(NamedTuple):
    """The results of an evaluation. In a population each field starts with an axis of members."""

    returns: Tree  # [episodes]
    lengths: Tree  # [episodes]
    unfinished: Tree  # [episodes] bool: stopped by the cap on steps, not by the task
    successes: Tree = -1  # [episodes] 1 or 0, or -1 where the task did not say
    metrics: Tree = None  # The task's own by name, [episodes] each, with NaN where it did not say

    @property
    def mean_metrics(self) -> dict[str, float | None]:
        """Each of the task's own metrics over the episodes that reported it, or else None."""
        told = {name: x[np.isfinite(x)] for name, x in (self.metrics or {}).items()}
        return {name: float(x.mean(dtype=float)) if x.size else None for name, x in told.items()}

    def of_member(self, index: int, members: int) -> "EpisodeScores":
        """The scores of one among this many members."""
        return jax.tree.map(lambda x: x.reshape(members, -1)[index], self)

    @property
    def success_rate(self) -> float | None:
        """The fraction of episodes reported as successes, or None if the task never reports."""
        said = np.asarray(self.successes)
        return float((said > 0).mean()) if (said >= 0).any() else None


class Frame(NamedTuple):
    """One step of an episode that is being filmed."""

    state: Tree  # The task's own state, which its camera draws.
    obs: Observation
    score: float  # The return so far.


Video = tuple[Camera | None, Iterator[Frame]]  # An episode's frames, and how to draw them.


class Transitions(NamedTuple):
    """One step of N episodes, with fields of [N, ...]. At their reset, `step` is empty."""

    numbers: np.ndarray  # Which episodes these are.
    obs: Observation  # After the step.
    step: tuple[np.ndarray, ...] = ()  # The task's action, reward, terminated, truncated.


@dataclass
class Evaluator(ABC):
    """Plays a fixed number of episodes, each decided by the seed and its own number alone.

    Every episode that starts is played to its end, so short episodes are not favoured.
    """

    player: Player
    mesh: Mesh
    episodes: int
    mode: Mode
    cap: int  # The most steps that an episode may take.

    @abstractmethod
    def lower(self, abstract_params: Tree) -> Lowered:
        """The evaluation's program for parameters of these shapes, ready to compile."""

    @abstractmethod
    def run(self, program: Compiled, params: Tree, seed: Tree) -> EpisodeScores:
        """Scores the episodes with the compiled `lower`. Collective.

        `seed` is a list for a population.
        """

    @abstractmethod
    def watch(self, program: Compiled, params: Tree, seed: int) -> Video:
        """Plays the first episode step by step, for a video."""

    @abstractmethod
    def transitions(self, params: Tree, seed: int) -> Iterator[Transitions]:
        """Yields every step of the episodes that `run` plays, a few episodes at a time."""

    def close(self) -> None:  # noqa: B027  Overriding it is optional.
        """Releases the evaluator's environments, if it holds any."""
