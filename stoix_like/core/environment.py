"""What a task must provide: its spaces, and either two pure functions or a stateful object."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from stoix_like.core import spaces
from stoix_like.core.curriculum import Schedule
from stoix_like.core.types import Key, Tree


@dataclass(frozen=True, eq=False)
class EnvSpec:
    """A task's name, its spaces and its time limit."""

    suite: str  # Any word for a task of your own.
    name: str  # The id as the suite spells it.
    observations: Tree  # A space, or a dictionary or tuple of spaces.
    actions: spaces.Actions  # Likewise.
    time_limit: int | None = None  # Episodes are truncated after this many steps.
    backend: str | None = None  # The physics engine, where a suite has several.
    _: KW_ONLY
    # The product fills these in, and a saved policy keeps them.
    critic_only: tuple[str, ...] = ()  # Keys of the observation that the policy does not see.
    # Whether the task was seen to give an action mask. With None, as in release 0.1.0, only the
    # mask that a reset or a step returns is applied, and only to `Discrete` actions.
    masked: bool | None = None
    sticky_actions: float | None = None  # The chance that the task repeats the previous action.
    # By name, how an entry of `Outcome.metrics` is reduced over an episode, as in `env.metrics`.
    metrics: Mapping[str, str] = dataclasses.field(default_factory=dict)
    success: str = "last"  # Or "any", if a success on any step of an episode counts.

    @property
    def id(self) -> str:
        """The task's name as it is typed: SUITE/NAME."""
        return f"{self.suite}/{self.name}"

    @property
    def signature(self) -> str:
        """The spaces in words. A policy fits every task that has the same signature."""
        observations, actions = map(spaces.in_words, (self.observations, self.actions))
        return f"observations of {observations} and {actions} actions"

    def is_critic_only(self, path: tuple) -> bool:
        """Whether the part of the observation at `path` is hidden from the policy."""
        return any(spaces.dotted(path[: i + 1]) in self.critic_only for i in range(len(path)))

    @property
    def of_actor(self) -> "EnvSpec":
        """The spec as the policy sees it, with the parts that only the critic sees left out."""
        seen = spaces.map_parts(
            lambda path, part: () if self.is_critic_only(path) else part, self.observations
        )
        return dataclasses.replace(self, observations=seen, critic_only=())

    def to_json(self) -> dict[str, Any]:
        """The spec as plain data, for a checkpoint or an export."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return fields | {key: spaces.to_json(fields[key]) for key in ("observations", "actions")}

    @classmethod
    def from_json(cls, written: dict[str, Any]) -> Self:
        """Reads what `to_json` wrote."""
        read = {key: spaces.from_json(written[key]) for key in ("observations", "actions")}
        read["critic_only"] = tuple(written.get("critic_only", ()))
        return cls(**written | read)


class Outcome(NamedTuple):
    """What an environment returns from a reset or a step, beside its state."""

    observation: Tree  # In the form of the spec's `observations`.
    reward: ArrayLike = 0.0
    terminated: ArrayLike = False  # Whether the task reached a terminal state.
    truncated: ArrayLike = False  # For cuts other than the time limit of the spec.
    action_mask: Tree = None  # True for each legal option of each choice. None if all are.
    success: ArrayLike | None = None  # Counts on an episode's last step. None if undefined.
    metrics: Mapping[str, ArrayLike] | None = None  # Numbers of this step, for `env.metrics`.


class Environment(Protocol):
    """A task written in JAX: a `spec`, and pure `reset` and `step` functions for one instance.

    It neither resets by itself nor keeps a random key in its state. The runtime adds the batch, the
    resets and the time limit. It may also have a method `camera() -> Camera | None`, for videos,
    and the attributes `costly_reset = True` or `has_physics = False`, which make it quicker to run.
    With `env.schedule`, `reset` is also given `options`, a dictionary of the present values.
    """

    spec: EnvSpec

    def reset(self, key: Key) -> tuple[Tree, Outcome]:
        """Starts an episode from a random key, and returns the state and the first `Outcome`."""

    def step(self, state: Tree, action: Array, key: Key) -> tuple[Tree, Outcome]:
        """Plays one action, and returns the next state and an `Outcome`.

        Args:
            state: Any tree of arrays, as `reset` or the previous step returned it.
            action: In the shape and the units of the spec's `actions`.
            key: A fresh random key, for the step's noise.
        """


class HostEnvironment(Protocol):
    """One instance of a task that is not written in JAX. It returns the fields of an `Outcome`.

    It may also have `other_mask()`, for a mask that the outcome lacks, `unwrapped`, the object
    behind any wrappers, and `bounds`, the declared (low, high) of observed parts by their paths.
    """

    def reset(self, seed: int) -> tuple:
        """Starts the episode that this seed stands for."""

    def step(self, action: Tree) -> tuple:
        """Plays one action, in the task's own units."""

    def close(self) -> None:
        """Releases whatever the environment holds."""


@dataclass(frozen=True)
class HostTask:
    """A task that is not written in JAX: its spec, and how to make instances of it."""

    spec: EnvSpec
    make: Callable[[], HostEnvironment]  # Sent to worker processes by cloudpickle.
    make_with_camera: Callable[[], tuple[HostEnvironment, "Camera | None"]]
    isolate: bool = False  # Whether it runs in worker processes unless the user says otherwise.
    max_instances: int | None = None  # The most that each process of a run may have open at once.
    takes_options: bool = False  # Whether an instance has `reset(seed, options)`.
    schedule: Schedule = dataclasses.field(default_factory=dict, hash=False)  # Gives the options.


@dataclass(frozen=True)
class Camera:
    """How a task is drawn. Both functions take its own states, which are None for a host task."""

    steps_per_second: float
    draw: Callable[[Tree], np.ndarray]  # [height, width, 3] uint8
    page: Callable[[list[Tree]], str] | None = None  # An HTML viewer.
