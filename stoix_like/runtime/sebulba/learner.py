"""Sebulba: actor threads step host environments while a learner on each device learns.

Hessel et al. 2021, "Podracer architectures for scalable Reinforcement Learning". Rollout i is
always played by version i - lag of the parameters, so the threads' timing changes nothing.
"""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jax.stages import Compiled, Lowered, Traced

from stoix_like.config.schema import ActorsConfig
from stoix_like.core.actions import dummy_action
from stoix_like.core.collectives import AXIS, device_mean
from stoix_like.core.environment import HostTask
from stoix_like.core.errors import TaskError, UsageError
from stoix_like.core.held_noise import held_key
from stoix_like.core.recordings import SequenceBatch
from stoix_like.core.system import Mode
from stoix_like.core.types import Agent, Key, LearnerState, Observation, Rollout, TimeStep, Tree
from stoix_like.platform import debugging, hosts, placement
from stoix_like.platform.placement import REPLICATED
from stoix_like.platform.signals import Interrupted
from stoix_like.runtime.base import Check, Hyperparams, MetricHistory, Runtime, Say, no_op
from stoix_like.runtime.metrics import IterationMetrics
from stoix_like.runtime.population import Floats
from stoix_like.runtime.sebulba.actor import Actor, Assignment, EnvPosition, Experience, dummy_step
from stoix_like.runtime.sebulba.episodes import dummy_batch
from stoix_like.runtime.sebulba.pool import Pool, worker_count

MAX_HISTORY, DEFAULT_HISTORY = 30_000, 10_000  # Steps of an episode that a resume can play again.
_BY_ENVIRONMENT = PartitionSpec(None, AXIS)  # Splits a rollout [T, B] over the devices.


class ActorState(NamedTuple):
    """Sebulba's `env_state`, from which the actors can be restored. Most of it is on the host."""

    lagging_params: tuple[Tree, ...]  # The versions before the learner's, oldest first.
    key: np.ndarray
    episode: np.ndarray  # [environments]
    score: np.ndarray  # [environments]
    actions: np.ndarray  # [environments, steps] the actions taken so far in the present episodes


@dataclass(eq=False, kw_only=True)
class Sebulba(Runtime):
    """Each iteration takes a rollout from the actors, learns, and sends them the new parameters.

    Attributes:
        task: Makes the environments.
        config: The `actors.*` settings.
        acting_devices: The devices on which this process's actors choose their actions.
    """

    task: HostTask
    config: ActorsConfig
    acting_devices: Sequence[Any]

    def __post_init__(self) -> None:
        super().__post_init__()
        system, task, config = self.system, self.task, self.config
        self._own = np.arange(system.num_envs)[hosts.share(system.num_envs)]  # This process's envs.
        if config.threads > len(self._own):
            each = f" over {hosts.count()} processes" if hosts.count() > 1 else ""
            raise UsageError(
                f"actors.threads={config.threads} is more than num_envs={system.num_envs}{each}."
            )
        self._workers = worker_count(task, config, len(self._own))
        self._blank = dummy_batch(task.spec, jax.eval_shape(system.blank_memory), system.num_envs)
        self._act = jax.jit(self._choose_actions, compiler_options=dict(self.options))
        self._init = jax.jit(self._initial_state)
        shapes = self._init.eval_shape(np.uint32(0), self.hyperparams)
        self._specs = placement.partition(shapes)
        self._learner = placement.placed(shapes, self._specs, self.mesh)
        self._shardings = jax.tree.map(lambda x: x.sharding, self._learner)
        state = self._with_actors(self._learner, np.zeros(2, np.uint32))
        self.abstract_state = jax.tree.map(_abstract, state)

    def overview(self) -> dict[str, str]:
        """Says where the actors and the environments run."""
        where = f"{self._workers} worker processes" if self._workers else "this process"
        devices = ", ".join(map(str, self.acting_devices))
        return {"actors": f"{self.config.threads} on {devices}; environments in {where}"}

    def lower_init(self) -> Lowered:
        """The program that makes the learner's part of the initial state."""
        init = jax.jit(self._init, out_shardings=self._shardings)
        return debugging.traced(init, np.uint32(0), self.hyperparams).lower()

    def trace_advance(self) -> Traced:
        """One iteration of the learner. The parameters are not donated, as the actors use them."""
        learner = (self._learner.params, self._learner._replace(params=None))
        inputs = (self._abstract_rollout(), self._dataset_input[0], self.hyperparams, np.int32(0))
        return debugging.traced(self._jitted(), *learner, *inputs)

    def _jitted(self) -> Callable:
        split, rest = self._dataset_input[1], self._specs._replace(params=None)
        inputs = (REPLICATED, rest, _BY_ENVIRONMENT, split, REPLICATED, REPLICATED)
        outputs = (self._specs, REPLICATED)
        iterate = placement.on_each_device(self._iterate, self.mesh, inputs, outputs)
        return jax.jit(iterate, donate_argnums=1, out_shardings=(self._shardings, None))

    def init(self, program: Compiled, seed: Tree) -> LearnerState:
        """Makes the learner's state, and adds that of actors that have not started yet."""
        key = np.random.SeedSequence(seed).generate_state(2)
        return self._with_actors(program(np.uint32(seed), self.hyperparams), key)

    def with_params(self, state: LearnerState, params: Tree) -> LearnerState:
        """An initial state in which the learner and the actors all have these parameters."""
        return self._with_actors(state._replace(params=params), state.env_state.key)

    def gather_state(self, state: LearnerState) -> LearnerState:
        """Adds the other processes' environments to the state. Collective."""
        actors = state.env_state
        own = (actors.episode, actors.score, actors.actions[self._own], state.timestep)
        *parts, timestep = jax.tree.map(np.concatenate, hosts.all_gather_arrays(own))
        return state._replace(env_state=ActorState(*actors[:2], *parts), timestep=timestep)

    @contextlib.contextmanager
    def running(self, state: LearnerState, first: int, say: Say) -> Iterator[None]:
        """Starts the actors where `state` left them, and stops them at the end of the block."""
        self._actors: list[Actor] = []
        self._say = functools.cache(say)
        try:
            self._start_actors(state, first)
            with super().running(state, first, say):
                yield
        finally:
            self._stop_actors()

    def release_environments(self) -> None:
        """Stops the actors if the task limits its instances. They restart as after a resume."""
        if self.task.max_instances:
            self._stop_actors(patient=True)

    def _start_actors(self, state: LearnerState, first: int) -> None:
        threads = self.config.threads
        for index, rows in enumerate(np.array_split(self._own, threads)):
            device = self.acting_devices[index % len(self.acting_devices)]
            act = functools.partial(self._act, jax.device_put(self.hyperparams.floats, device))
            workers = min(math.ceil(self._workers / threads), len(rows))
            pool = Pool(self.task, workers, self.config.timeout)
            versions = [*state.env_state.lagging_params, state.params]
            work = self._assignment(state, first, rows)
            self._actors.append(Actor(work, act, device, pool, versions, self._say))

    def _stop_actors(self, patient: bool = False) -> None:
        actors, self._actors = self._actors, []
        with contextlib.ExitStack() as closing:
            for actor in actors:
                actor.stop()
                closing.callback(actor.close, patient)

    def advance(
        self, program: Compiled, state: LearnerState, first: int, count: int, check: Check = no_op
    ) -> tuple[LearnerState, MetricHistory]:
        """Runs up to `count` iterations. A failure or a metric that is not finite ends it early."""
        history: list[dict[str, Any]] = []
        if not self._actors:
            self._start_actors(state, first)
        call = debugging.locating_nans(program, self._jitted)
        hyperparams, first = self._from_iteration(first)
        hyperparams = jax.device_put(hyperparams, placement.replicated(self.mesh))
        for iteration in range(first, first + count):
            began = time.monotonic()
            try:
                for actor in self._actors:
                    actor.wait(check)
            except (TaskError, Interrupted):
                # The next call raises it again, once this one's work has been counted.
                if history and hosts.count() == 1:
                    break
                raise
            waited = time.monotonic() - began
            experience = _concatenated([actor.take() for actor in self._actors])
            rest = LearnerState._make((None, *state[1:4], None, None))
            rollout = self._with_other_processes(experience.rollout)
            recorded, waits = self.prefetcher.take() if self.prefetcher else (None, {})
            inputs = (rollout, recorded, hyperparams, np.int32(iteration))
            after, metrics = call(state.params, rest, *inputs)
            state = _next_state(state, after, experience)
            waits |= {"time/actor_wait_s": experience.waited, "time/learner_wait_s": waited}
            values = np.asarray(metrics.values)
            history.append(dict(zip(metrics.names, values, strict=True)) | waits)
            if not np.isfinite(values).all():  # Keeps NaN actions from the environments.
                break
            for actor in self._actors:
                actor.publish(state.params)
        return state, {name: np.array([x[name] for x in history]) for name in history[0]}

    def _with_other_processes(self, rollout: Rollout) -> Rollout:
        """This process's rollout as its part of the global one."""
        sharding = NamedSharding(self.mesh, _BY_ENVIRONMENT)
        alone = hosts.count() == 1
        return rollout if alone else jax.make_array_from_process_local_data(sharding, rollout)

    def _initial_state(self, seed: Array, hyperparams: Hyperparams) -> LearnerState:
        key, agent_key = jax.random.split(jax.random.PRNGKey(seed))
        agent = self.system.with_traced_settings(hyperparams.floats).init(agent_key)
        return LearnerState._make((*agent, key, None, None))

    def _with_actors(self, learner: LearnerState, key: np.ndarray) -> LearnerState:
        """Completes a learner's state with that of actors before their first episodes."""
        spec, count = self.task.spec, self.system.num_envs
        action = jax.eval_shape(lambda: dummy_action(spec.actions))
        steps = min(spec.time_limit or DEFAULT_HISTORY, MAX_HISTORY)
        actors = ActorState(
            lagging_params=(learner.params,) * self.config.lag,
            key=key,
            episode=np.full(count, -1, np.int32),
            score=np.zeros(count, np.float32),
            actions=np.zeros((count, steps, *action.shape), action.dtype),
        )
        return learner._replace(env_state=actors, timestep=_timestep(self._blank))

    def _assignment(self, state: LearnerState, first: int, rows: np.ndarray) -> Assignment:
        saved, length = state.env_state, self.system.config.rollout_length
        position = EnvPosition(state.timestep.observation, saved.episode, saved.score)
        # After an iteration the position is that of this process's environments alone.
        places = rows - self._own[0] * (len(saved.episode) < self.system.num_envs)
        stride = self.system.num_envs if self.task.schedule else 0
        blank, history = jax.tree.map(lambda x: x[rows], (self._blank, saved.actions))
        own = (blank, jax.tree.map(lambda x: x[places], position), history, stride)
        numbers = rows.astype(np.uint32)
        return Assignment(self.task.spec, numbers, saved.key, first * length, length, *own)

    def _choose_actions(
        self, floats: Floats, params: Tree, key: Key, numbers: Array, step: Array, obs: Tree
    ) -> tuple[Array, Tree, Tree]:
        """The actions, extras and next recurrent states [B] of the environments `numbers` [B]."""
        system, mode = self.system.with_traced_settings(floats), Mode(training=True)

        def key_at(step: Array, number: Array) -> Key:
            return jax.random.fold_in(jax.random.fold_in(key, step), number)

        def act(number: Array, obs: Observation) -> tuple[Array, Tree, Tree]:
            env_key = key_at(step, number)
            if (longest := system.config.noise_hold) > 1:
                first_step = step - obs.step_count.astype(step.dtype)
                held = held_key(key_at(first_step, number), obs.step_count, longest)
                env_key = jnp.where(system.holds_noise(params), held, env_key)
            return *system.act(params, obs, env_key, mode, None), system.recall(params, obs, mode)

        return jax.vmap(act)(numbers, obs)

    def _abstract_rollout(self) -> Rollout:
        count, key = self.system.num_envs, np.zeros(2, np.uint32)
        inputs = (self._learner.params, key, np.zeros(count, np.uint32), np.uint32(0), self._blank)
        _, extras, _ = jax.eval_shape(self._choose_actions, self.hyperparams.floats, *inputs)
        step = dummy_step(self.task.spec, self._blank, extras)
        length = self.system.config.rollout_length
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct((length, *x.shape), x.dtype), step)
        return placement.placed(shapes, jax.tree.map(lambda _: _BY_ENVIRONMENT, shapes), self.mesh)

    def _iterate(
        self,
        params: Tree,
        rest: LearnerState,
        rollout: Rollout,
        recorded: SequenceBatch | None,
        hyperparams: Hyperparams,
        iteration: Array,
    ) -> tuple[LearnerState, IterationMetrics]:
        key, _, learn_key = self._keys(rest.key)
        agent = Agent(params, rest.opt_states, rest.buffer_state)
        agent, metrics = self._learn(agent, rollout, recorded, learn_key, hyperparams, iteration)
        return LearnerState._make((*agent, key, None, None)), device_mean(metrics)


def _concatenated(parts: list[Experience]) -> Experience:
    """Joins several actors' experience along the axis of environments."""
    if len(parts) == 1:
        return parts[0]
    rollout, actions = jax.tree.map(lambda *x: np.concatenate(x, 1), *(x[:2] for x in parts))
    position = jax.tree.map(lambda *x: np.concatenate(x), *(x.position for x in parts))
    return Experience(rollout, actions, position, sum(x.waited for x in parts) / len(parts))


def _next_state(before: LearnerState, after: LearnerState, experience: Experience) -> LearnerState:
    """The state after an iteration, in which the actors stand at the end of its rollout."""
    actors, (obs, episode, score) = before.env_state, experience.position
    steps = np.asarray(experience.rollout.obs.step_count)
    history = actors.actions[hosts.share(len(actors.actions))]
    for step, actions in zip(steps, experience.actions, strict=True):  # In order: episodes restart.
        rows = np.flatnonzero(step < history.shape[1])
        history[rows, step[rows]] = actions[rows]
    lagging = (*actors.lagging_params, before.params)[1:]
    actors = actors._replace(lagging_params=lagging, episode=episode, score=score)
    return after._replace(env_state=actors, timestep=_timestep(obs))


def _timestep(obs: Observation) -> TimeStep:
    return TimeStep._make((None, None, None, obs, None))


def _abstract(leaf: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=getattr(leaf, "sharding", None))
