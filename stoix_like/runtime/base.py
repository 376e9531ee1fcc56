"""What the outer loop asks of a runtime, and the learning phase that both runtimes share."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.stages import Compiled, Lowered, Traced

from stoix_like.core.collectives import AXIS
from stoix_like.core.recordings import Windows
from stoix_like.core.records import Agent, Key, LearnerState, Rollout, Tree
from stoix_like.core.system import System
from stoix_like.runtime import rows
from stoix_like.runtime.feed import Feed
from stoix_like.runtime.members import ALONE, Members
from stoix_like.runtime.rows import Row

MAX_ITERATIONS = 256  # Per call, so that its rows have a fixed size however long the run is.

Rows = dict[str, np.ndarray]  # By name, [*members, iterations].


class Controls(NamedTuple):
    """What can change without a new compilation."""

    floats: Mapping[str, Tree]  # The system's float settings.
    warmup: Tree  # The number of the first iteration that learns.
    schedule: Tree  # Iterations over which `progress` goes from 0 to 1.

    def progress(self, iteration: Array) -> Array:
        return jnp.minimum(iteration / self.schedule, 1)


class Runtime(ABC):
    """An iteration is one rollout and one learning phase.

    Randomness comes from the state alone, so it makes no difference how a run's iterations are
    divided among calls to `advance`.
    """

    abstract_state: LearnerState  # Shapes and shardings. A leaf without a sharding is on the host.
    feed: Feed | None = None  # Of a run with a dataset. It is set before anything is traced.

    def __init__(
        self, system: System, mesh: Mesh, anneal_steps: int, members: Members = ALONE
    ) -> None:
        self.system, self.mesh, self.members = system, mesh, members
        self.controls = Controls(
            floats=members.floats(system.floats),
            warmup=np.int32(system.warmup_rollouts),
            schedule=np.float32(anneal_steps / self.steps_per_iteration),
        )

    @property
    def steps_per_iteration(self) -> int:
        return self.system.num_envs * self.system.config.rollout_length

    def overview(self) -> dict[str, str]:
        """Rows for the table of the set-up."""
        return {}

    @abstractmethod
    def lower_init(self) -> Lowered: ...

    @abstractmethod
    def trace_advance(self) -> Traced: ...

    def lower_advance(self) -> Lowered:
        return self.trace_advance().lower()

    @abstractmethod
    def init(self, program: Compiled, seed: Tree) -> LearnerState:
        """`seed` is a list for a population."""

    def with_params(self, state: LearnerState, params: Tree) -> LearnerState:
        """An initial state with other parameters."""
        return state._replace(params=params)

    def whole(self, state: LearnerState) -> LearnerState:
        """Collective. The state to save, with what the other processes keep on their hosts."""
        return state

    @contextlib.contextmanager
    def running(
        self, state: LearnerState, first: int, say: Callable[[str], None]
    ) -> Iterator[None]:
        """The block in which `advance` is called, going on from `state` and iteration `first`."""
        with self.feed.running(first) if self.feed else contextlib.nullcontext():
            yield

    @abstractmethod
    def advance(
        self,
        program: Compiled,
        state: LearnerState,
        first: int,
        count: int,
        check: Callable[[], None] = lambda: None,
    ) -> tuple[LearnerState, Rows]:
        """Runs from 1 to `count` iterations from number `first`, using up `state`.

        A long wait calls `check`. If that or a task raises, `state` is left as it was.
        """

    @property
    def _recorded(self) -> tuple[Tree, Tree]:
        """The shapes of an iteration's recorded windows, and how they are split."""
        return (self.feed.abstract, self.feed.spec) if self.feed else (None, None)

    def _keys(self, key: Key) -> tuple[Key, Key, Key]:
        """The state's next key, and this device's keys for acting and for learning."""
        keys = jax.random.split(key, 1 + 2 * jax.lax.axis_size(AXIS))
        act_key, learn_key = keys[1:].reshape(-1, 2, *key.shape)[jax.lax.axis_index(AXIS)]
        return keys[0], act_key, learn_key

    def _learn(
        self,
        agent: Agent,
        rollout: Rollout,
        recorded: Windows | None,
        key: Key,
        controls: Controls,
        iteration: Array,
    ) -> tuple[Agent, Row]:
        system = self.system.with_floats(controls.floats)
        agent = system.remember(agent, rollout)

        @jax.jit
        def learn(agent: Agent) -> tuple[Agent, Row]:
            if recorded is None:
                agent, metrics = system.learn(agent, rollout, key, controls.progress(iteration))
            else:
                agent, metrics = system.study(agent, recorded, key, controls.progress(iteration))
            return agent, rows.of_learning(metrics)

        nothing = jax.tree.map(jnp.zeros_like, learn.eval_shape(agent)[1])
        warm = iteration >= controls.warmup
        agent, learnt = jax.lax.cond(warm, learn, lambda same: (same, nothing), agent)
        return agent, rows.joined(rows.of_rollout(rollout), learnt)
