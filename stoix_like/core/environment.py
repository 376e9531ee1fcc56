"""What a task must provide: its spaces, and two pure functions or else a stateful object."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from stoix_like.core import spaces
from stoix_like.core.records import Key, Tree


@dataclass(frozen=True, eq=False)
class EnvSpec:
    suite: str
    name: str  # The id as the suite spells it.
    observations: Tree
    actions: spaces.Actions
    time_limit: int | None = None  # Episodes are truncated after this many steps.
    backend: str | None = None

    @property
    def id(self) -> str:
        return f"{self.suite}/{self.name}"

    @property
    def signature(self) -> str:
        """A policy fits every task that has the same."""
        return f"observations of {spaces.in_words(self.observations)} and {self.actions} actions"

    def to_json(self) -> dict[str, Any]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return fields | {key: spaces.to_json(fields[key]) for key in ("observations", "actions")}

    @classmethod
    def from_json(cls, written: dict[str, Any]) -> Self:
        read = {key: spaces.from_json(written[key]) for key in ("observations", "actions")}
        return cls(**written | read)


class Outcome(NamedTuple):
    """What the agent finds after a reset or a step."""

    observation: Tree
    reward: ArrayLike = 0.0
    terminated: ArrayLike = False
    truncated: ArrayLike = False  # For cuts other than the time limit of the spec.
    action_mask: ArrayLike | None = None  # None when every action is legal.
    success: ArrayLike | None = None  # Counts on an episode's last step. None if undefined.


class Environment(Protocol):
    """One instance of a task. It neither resets by itself nor keeps a key in its state.

    It may also have a method `camera() -> Camera | None`, for videos.
    """

    spec: EnvSpec

    def reset(self, key: Key) -> tuple[Tree, Outcome]: ...

    def step(self, state: Tree, action: Array, key: Key) -> tuple[Tree, Outcome]:
        """`action` is in the task's own units."""


class HostEnvironment(Protocol):
    """One instance of a task that is not written in JAX. It returns the fields of an `Outcome`."""

    def reset(self, seed: int) -> tuple: ...

    def step(self, action: np.ndarray) -> tuple: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class HostTask:
    spec: EnvSpec
    make: Callable[[], HostEnvironment]  # Sent to worker processes by cloudpickle.
    filmed: Callable[[], tuple[HostEnvironment, "Camera | None"]]
    isolate: bool = False  # Whether it runs in worker processes unless the user says otherwise.


@dataclass(frozen=True)
class Camera:
    """How a task is shown. Both functions take its own states, which for a host task are None."""

    steps_per_second: float
    draw: Callable[[Tree], np.ndarray]  # [height, width, 3] uint8
    page: Callable[[list[Tree]], str] | None = None  # An HTML viewer.
