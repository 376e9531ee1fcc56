"""What the outer loop asks of a runtime, and what the runtimes share."""

import contextlib
import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, PartitionSpec
from jax.stages import Compiled, Lowered, Traced

from stoix_like.core.accelerator import ITERATIONS, on_accelerator
from stoix_like.core.collectives import AXIS, device_index, device_mean, is_eager
from stoix_like.core.recordings import SequenceBatch
from stoix_like.core.system import System
from stoix_like.core.types import Agent, Key, LearnerState, Rollout, Tree
from stoix_like.platform import debugging, placement
from stoix_like.platform.placement import REPLICATED
from stoix_like.runtime.metrics import IterationMetrics, joined, of_learning, rollout_metrics
from stoix_like.runtime.population import SINGLE_AGENT, Floats, PopulationAxis
from stoix_like.runtime.prefetcher import Prefetcher

MAX_ITERATIONS = 256  # Per call to `advance`, so that its array of metrics has a fixed size.
ERA = 2**30  # A program counts iterations in int32, from the start of the era that they are in.
HORIZONS_IN_EPISODE, MAX_HORIZON = 5, 200  # For `system.anneal_gamma`, as in TD-MPC2.

MetricHistory = dict[str, np.ndarray]  # By name, [*members, iterations].
Check = Callable[[], None]  # Raises if the run has been told to stop.
Say = Callable[[str], None]  # Shows the user a notice.


def no_op() -> None:
    """The `Check` of a caller that never asks a run to stop."""


class Hyperparams(NamedTuple):
    """The numbers that reach the learner's program as arguments, and so need no compilation."""

    floats: Floats  # The system's float settings.
    warmup: Tree  # The number of the first iteration that learns.
    schedule: Tree  # Iterations over which `progress` goes from 0 to 1.
    elapsed: Tree = np.float32(0)  # Iterations in earlier eras.

    def progress(self, iteration: Array) -> Array:
        """How far the annealing schedule has come at this iteration, from 0 to 1."""
        return jnp.minimum((self.elapsed + iteration) / self.schedule, 1)


@dataclass(eq=False, kw_only=True)
class Runtime(ABC):
    """Runs a system on a mesh of devices, in iterations of one rollout and one learning phase.

    Randomness comes from the state alone, so it makes no difference how a run's iterations are
    divided among calls to `advance`.

    Attributes:
        prefetcher: The source of recorded sequences, in a run with a dataset.
        options: Those of XLA, with which the programs are to be compiled.
        abstract_state: The state's shapes and shardings. A leaf without one is kept on the host.
    """

    system: System
    mesh: Mesh
    anneal_steps: int
    population: PopulationAxis = SINGLE_AGENT
    prefetcher: Prefetcher | None = None
    reward_clip: float | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    abstract_state: LearnerState = field(init=False)

    def __post_init__(self) -> None:
        self.learning_from = self.system.warmup_rollouts  # The first iteration that learns.
        self.hyperparams = Hyperparams(
            floats=self.population.floats(self.system.traced_settings),
            warmup=np.int32(self.system.warmup_rollouts),
            schedule=np.float32(self.anneal_steps / self.steps_per_iteration),
        )

    @property
    def steps_per_iteration(self) -> int:
        """By how much an iteration advances the run's step."""
        return self.system.num_envs * self.system.config.rollout_length

    def with_hyperparams(self, **changes: Tree) -> Self:
        """A copy with other `Hyperparams`. It runs the same compiled programs."""
        runtime = copy.copy(self)
        runtime.hyperparams = self.hyperparams._replace(**changes)
        return runtime

    def idle_until(self, iteration: int) -> Self:
        """A copy that does not learn before this iteration, nor during its own warm-up."""
        runtime = copy.copy(self)
        runtime.learning_from = max(self.learning_from, iteration)
        return runtime

    def _from_iteration(self, first: int) -> tuple[Hyperparams, int]:
        """The program's `Hyperparams` in the era of iteration `first`, and its number there."""
        elapsed = first - first % ERA
        warmup = np.int32(np.clip(self.learning_from - elapsed, 0, ERA))
        return self.hyperparams._replace(warmup=warmup, elapsed=np.float32(elapsed)), first % ERA

    def overview(self) -> dict[str, str]:
        """What this runtime adds to the table that describes a run."""
        return {}

    @abstractmethod
    def lower_init(self) -> Lowered:
        """The program that makes the initial state, ready to compile."""

    @abstractmethod
    def trace_advance(self) -> Traced:
        """The learner's program, traced."""

    def lower_advance(self) -> Lowered:
        """The learner's program, ready to compile."""
        return self.trace_advance().lower()

    @abstractmethod
    def init(self, program: Compiled, seed: Tree) -> LearnerState:
        """Makes the initial state with the compiled `lower_init`. A population has a seed each."""

    def with_params(self, state: LearnerState, params: Tree) -> LearnerState:
        """An initial state with other parameters."""
        return state._replace(params=params)

    def gather_state(self, state: LearnerState) -> LearnerState:
        """The state to save, with what the other processes keep on their hosts. Collective."""
        return state

    @contextlib.contextmanager
    def running(self, state: LearnerState, first: int, say: Say) -> Iterator[None]:
        """The block in which `advance` is called, going on from `state` and iteration `first`."""
        with self.prefetcher.running(first) if self.prefetcher else contextlib.nullcontext():
            yield

    def release_environments(self) -> None:  # noqa: B027  Overriding it is optional.
        """Closes environments that an evaluation needs for itself, until the next `advance`."""

    @abstractmethod
    def advance(
        self, program: Compiled, state: LearnerState, first: int, count: int, check: Check = no_op
    ) -> tuple[LearnerState, MetricHistory]:
        """Runs between 1 and `count` iterations from number `first`, and uses up `state`.

        They must all be in one `ERA`. `program` is the compiled `lower_advance`. A long wait calls
        `check`. If that or a task raises, `state` is left as it was.
        """

    @property
    def _dataset_input(self) -> tuple[Tree, Tree]:
        """The shapes of an iteration's recorded sequences, and how they are split over devices."""
        return (self.prefetcher.abstract, self.prefetcher.spec) if self.prefetcher else (None, None)

    def _keys(self, key: Key) -> tuple[Key, Key, Key]:
        """The state's next key, and this device's keys for acting and for learning."""
        keys = jax.random.split(key, 1 + 2 * jax.lax.axis_size(AXIS))
        act_key, learn_key = keys[1:].reshape(-1, 2, *key.shape)[device_index()]
        return keys[0], act_key, learn_key

    def _floats_at(self, hyperparams: Hyperparams, iteration: Array) -> Floats:
        """The float settings to learn with. An annealed horizon 1 / (1 - gamma) grows linearly."""
        floats, limit = hyperparams.floats, self.system.spec.time_limit
        if not self.system.config.anneal_gamma or limit is None:
            return floats
        first, last = 1 / (1 - floats["gamma"]), min(limit / HORIZONS_IN_EPISODE, MAX_HORIZON)
        gamma = 1 - 1 / (first + hyperparams.progress(iteration) * (last - first))
        return {**floats, "gamma": jnp.where(last > first + 0.5, gamma, floats["gamma"])}

    def _clipped(self, steps: Tree) -> Tree:
        """A rollout or recorded sequences, with the rewards that are learnt from."""
        if (most := self.reward_clip) is None:
            return steps
        return steps._replace(reward=jnp.clip(steps.reward, -most, most))

    def _learn(
        self,
        agent: Agent,
        rollout: Rollout,
        recorded: SequenceBatch | None,
        key: Key,
        hyperparams: Hyperparams,
        iteration: Array,
    ) -> tuple[Agent, IterationMetrics]:
        """Stores a rollout, and learns unless the run is still warming up."""
        system = self.system.with_traced_settings(self._floats_at(hyperparams, iteration))
        of_rollout = rollout_metrics(rollout, system.spec.metrics)
        rollout = rollout._replace(info=rollout.info._replace(unstable=None, metrics=None))
        rollout, recorded = self._clipped(rollout), recorded and self._clipped(recorded)
        agent = system.remember(agent, rollout)

        def learn(agent: Agent) -> tuple[Agent, IterationMetrics]:
            method: Callable = system.learn if recorded is None else system.learn_with_dataset
            progress = hyperparams.progress(iteration)
            agent, metrics = method(agent, recorded or rollout, key, progress)
            return agent, of_learning(metrics)

        warm = iteration >= hyperparams.warmup
        if is_eager():  # Tracing it for its shapes would stop at a breakpoint with no values.
            agent, learnt = learn(agent) if warm else (agent, IterationMetrics((), jnp.zeros(0)))
        elif on_accelerator():  # It learns in vain during the warm-up, and so needs no branch.
            after, learnt = learn(agent)
            agent = jax.tree.map(lambda x, y: x if x is y else jnp.where(warm, x, y), after, agent)
            learnt = jax.tree.map(lambda x: jnp.where(warm, x, 0), learnt)
        else:
            once = jax.jit(learn)  # So that one trace serves for its shapes and for the branch.
            nothing = jax.tree.map(jnp.zeros_like, once.eval_shape(agent)[1])
            agent, learnt = jax.lax.cond(warm, once, lambda same: (same, nothing), agent)
        return agent, joined(of_rollout, learnt)


_BY_MEMBER = Hyperparams._make((0, None, None, None))  # Axes for `vmap`: only the floats vary.


class DeviceRuntime(Runtime):
    """A runtime whose whole state is on the devices, so that one call runs many iterations."""

    def __post_init__(self) -> None:
        super().__post_init__()
        population = self.population
        self._init = jax.jit(population.vmap(self._initial_state, (0, _BY_MEMBER)))
        shapes = self._init.eval_shape(population.seeds(), self.hyperparams)
        self._specs = placement.partition(shapes, population.spec)
        self.abstract_state = placement.placed(shapes, self._specs, self.mesh)
        self._shardings = jax.tree.map(lambda x: x.sharding, self.abstract_state)

    @abstractmethod
    def _initial_state(self, seed: Array, hyperparams: Hyperparams) -> LearnerState:
        """The initial state of one member."""

    @abstractmethod
    def _iterate(
        self, state: LearnerState, recorded: Tree, hyperparams: Hyperparams, iteration: Array
    ) -> tuple[LearnerState, IterationMetrics]:
        """One member's iteration on one device."""

    def lower_init(self) -> Lowered:
        """The initial states of all members, each leaf placed on its devices."""
        init = jax.jit(self._init, out_shardings=self._shardings)
        return debugging.traced(init, self.population.seeds(), self.hyperparams).lower()

    def trace_advance(self) -> Traced:
        """A loop over iterations, on each device. The number of iterations is an argument."""
        inputs = (self._dataset_input[0], self.hyperparams, np.int32(0), np.int32(0))
        return debugging.traced(self._jitted(), self.abstract_state, *inputs)

    def _jitted(self) -> Callable:
        hyperparams = Hyperparams._make((self.population.spec, *[REPLICATED] * 3))
        inputs = (self._specs, self._dataset_input[1], hyperparams, REPLICATED, REPLICATED)
        outputs = (self._specs, PartitionSpec(None, *self.population.spec))
        advance = placement.on_each_device(self._advance, self.mesh, inputs, outputs)
        return jax.jit(advance, donate_argnums=0, out_shardings=(self._shardings, None))

    def init(self, program: Compiled, seed: Tree) -> LearnerState:
        """Runs the program for this seed, or for each of these."""
        return program(self.population.seeds(seed), self.hyperparams)

    def advance(
        self, program: Compiled, state: LearnerState, first: int, count: int, check: Check = no_op
    ) -> tuple[LearnerState, MetricHistory]:
        """Runs all `count` iterations: in one call, or with a dataset in one call for each."""
        per_call = 1 if self.prefetcher or debugging.is_on() else count
        parts, shape = [], (*self.population.shape, 1)
        call = debugging.locating_nans(program, self._jitted)
        hyperparams, first = self._from_iteration(first)
        for start in range(first, first + count, per_call):
            recorded, waits = self.prefetcher.take() if self.prefetcher else (None, {})
            start_and_count = np.int32(start), np.int32(per_call)
            state, metrics = call(state, recorded, hyperparams, *start_and_count)
            part = dict(zip(metrics.names, np.asarray(metrics.values)[:per_call].T, strict=True))
            parts.append(part | {name: np.full(shape, x) for name, x in waits.items()})
        return state, {name: np.concatenate([x[name] for x in parts], -1) for name in parts[0]}

    def _advance(
        self,
        state: LearnerState,
        recorded: Tree,
        hyperparams: Hyperparams,
        first: Array,
        count: Array,
    ) -> tuple[LearnerState, IterationMetrics]:
        """Runs `count` iterations on one device, and returns metrics [MAX_ITERATIONS, ...].

        The iteration is jitted so that one trace serves both for its shapes and for the loop.
        """
        iterate = jax.jit(self.population.vmap(self._iterate, (0, 0, _BY_MEMBER, None)))
        if is_eager():  # Then `count` is 1.
            state, metrics = iterate(state, recorded, hyperparams, first)
            return state, IterationMetrics(metrics.names, metrics.values[None])
        metrics = iterate.eval_shape(state, recorded, hyperparams, first)[1]

        def body(index: Array, carry: tuple[LearnerState, Array]) -> tuple[LearnerState, Array]:
            state, metrics = iterate(carry[0], recorded, hyperparams, first + index)
            return state, carry[1].at[index].set(metrics.values)

        history = jnp.zeros((MAX_ITERATIONS, *metrics.values.shape))
        with jax.named_scope(ITERATIONS):
            state, history = jax.lax.fori_loop(0, count, body, (state, history))
        return state, IterationMetrics(metrics.names, device_mean(history))
