"""What a task must provide: its spaces, and two pure functions."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from stoix_like.core.records import Key, Tree


@dataclass(frozen=True)
class Discrete:
    """Actions 0 to `size` - 1."""

    size: int

    def __str__(self) -> str:
        return f"{self.size} discrete"


@dataclass(frozen=True, eq=False)
class Box:
    """Real actions between finite bounds, which have the shape of an action."""

    low: np.ndarray
    high: np.ndarray

    @property
    def size(self) -> int:
        return self.low.size

    def __str__(self) -> str:
        return f"{self.size} continuous"


@dataclass(frozen=True)
class EnvSpec:
    suite: str
    name: str  # The id as the suite spells it.
    observation_shape: tuple[int, ...]
    actions: Discrete | Box
    time_limit: int | None = None  # Episodes are truncated after this many steps.
    backend: str | None = None

    @property
    def id(self) -> str:
        return f"{self.suite}/{self.name}"


class Outcome(NamedTuple):
    """What the agent finds after a reset or a step."""

    observation: ArrayLike
    reward: ArrayLike = 0.0
    terminated: ArrayLike = False
    truncated: ArrayLike = False  # For cuts other than the time limit of the spec.
    action_mask: ArrayLike | None = None  # None when every action is legal.


class Environment(Protocol):
    """One instance of a task. It neither resets by itself nor keeps a key in its state."""

    spec: EnvSpec

    def reset(self, key: Key) -> tuple[Tree, Outcome]: ...

    def step(self, state: Tree, action: Array, key: Key) -> tuple[Tree, Outcome]:
        """`action` is in the task's own units."""
