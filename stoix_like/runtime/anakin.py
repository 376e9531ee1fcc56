"""Anakin: acting, replay and learning in one compiled program, with a learner on each device.

Hessel et al. 2021, "Podracer architectures for scalable Reinforcement Learning".
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.stages import Compiled, Lowered

from stoix_like.core.collectives import AXIS, device_mean, device_share
from stoix_like.core.records import Agent, Key, LearnerState, Rollout, TimeStep, Tree
from stoix_like.core.settings import float_settings
from stoix_like.core.simulator import Simulator, World
from stoix_like.core.system import Mode, System
from stoix_like.runtime import episodes, placement, report
from stoix_like.runtime.episodes import EpisodeState
from stoix_like.runtime.placement import SHARED
from stoix_like.runtime.report import Report

MAX_ITERATIONS = 256  # Per call, so that the report has a fixed size however long the run is.


class Controls(NamedTuple):
    """What can change without a new compilation."""

    floats: Mapping[str, Tree]  # The system's float settings.
    warmup: Tree  # Iterations without learning.
    schedule: Tree  # Iterations over which `progress` goes from 0 to 1.


class Anakin:
    """An iteration is one rollout and one learning phase.

    Randomness comes from the state alone, so it makes no difference how a run's iterations are
    divided among calls to `advance`.
    """

    def __init__(self, system: System, simulator: Simulator, mesh: Mesh, anneal_steps: int) -> None:
        self.system, self.simulator, self.mesh = system, simulator, mesh
        self.steps_per_iteration = system.num_envs * system.config.rollout_length
        self.controls = Controls(
            floats={name: np.float32(x) for name, x in float_settings(system.config).items()},
            warmup=np.int32(system.warmup_rollouts),
            schedule=np.float32(anneal_steps / self.steps_per_iteration),
        )
        self._init = jax.jit(self._initial_state)
        shapes = self._init.eval_shape(np.uint32(0), self.controls)
        self._specs = placement.partition(shapes)
        self.abstract_state: LearnerState = placement.placed(shapes, self._specs, mesh)
        self._shardings = jax.tree.map(lambda x: x.sharding, self.abstract_state)

    def lower_init(self) -> Lowered:
        init = jax.jit(self._init, out_shardings=self._shardings)
        return init.lower(np.uint32(0), self.controls)

    def lower_advance(self) -> Lowered:
        inputs, outputs = (self._specs, SHARED, SHARED, SHARED), (self._specs, SHARED)
        advance = placement.on_each_device(self._advance, self.mesh, inputs, outputs)
        program = jax.jit(advance, donate_argnums=0, out_shardings=(self._shardings, None))
        return program.lower(self.abstract_state, self.controls, np.int32(0), np.int32(0))

    def init(self, program: Compiled, seed: int) -> LearnerState:
        return program(np.uint32(seed), self.controls)

    def advance(
        self, program: Compiled, state: LearnerState, first: int, count: int
    ) -> tuple[LearnerState, dict[str, np.ndarray]]:
        """Runs `count` iterations from number `first`, using up `state`. Reports each of them."""
        state, rows = program(state, self.controls, np.int32(first), np.int32(count))
        return state, dict(zip(rows.names, np.asarray(rows.values)[:count].T, strict=True))

    def _initial_state(self, seed: Array, controls: Controls) -> LearnerState:
        key, agent_key, env_key = jax.random.split(jax.random.PRNGKey(seed), 3)
        agent = self.system.with_floats(controls.floats).init(agent_key)
        env_state, timestep = episodes.start(self.simulator, env_key, self.system.num_envs)
        return LearnerState(*agent, key, env_state, timestep)

    def _advance(
        self, state: LearnerState, controls: Controls, first: Array, count: Array
    ) -> tuple[LearnerState, Report]:
        iterate = jax.jit(self._iterate)  # Traced once for both its shapes and the loop.
        row = iterate.eval_shape(state, controls, first)[1]

        def body(index: Array, carry: tuple[LearnerState, Array]) -> tuple[LearnerState, Array]:
            state, row = iterate(carry[0], controls, first + index)
            return state, carry[1].at[index].set(row.values)

        rows = jnp.zeros((MAX_ITERATIONS, len(row.names)))
        state, rows = jax.lax.fori_loop(0, count, body, (state, rows))
        return state, Report(row.names, device_mean(rows))

    def _iterate(
        self, state: LearnerState, controls: Controls, iteration: Array
    ) -> tuple[LearnerState, Report]:
        system = self.system.with_floats(controls.floats)
        keys = jax.random.split(state.key, 1 + 2 * self.mesh.size)
        act_key, learn_key = keys[1:].reshape(-1, 2, *state.key.shape)[jax.lax.axis_index(AXIS)]

        shape = (system.config.rollout_length, device_share(system.num_envs))
        (env_state, timestep), rollout = jax.lax.scan(
            functools.partial(self._step, system, state.params),
            (state.env_state, state.timestep),
            jax.random.split(act_key, shape),
        )
        agent = system.remember(Agent(state.params, state.opt_states, state.buffer_state), rollout)

        @jax.jit
        def learn(agent: Agent) -> tuple[Agent, Report]:
            progress = jnp.minimum(iteration / controls.schedule, 1)
            agent, metrics = system.learn(agent, rollout, learn_key, progress)
            return agent, report.of_learning(metrics)

        nothing = jax.tree.map(jnp.zeros_like, learn.eval_shape(agent)[1])
        warm = iteration >= controls.warmup
        agent, learnt = jax.lax.cond(warm, learn, lambda same: (same, nothing), agent)
        state = LearnerState(**agent._asdict(), key=keys[0], env_state=env_state, timestep=timestep)
        return state, report.joined(report.of_rollout(rollout), learnt)

    def _step(
        self, system: System, params: Tree, carry: tuple[EpisodeState, TimeStep], keys: Key
    ) -> tuple[tuple[EpisodeState, TimeStep], Rollout]:
        env_state, before = carry

        def act(obs: Tree, state: Tree, key: Key) -> tuple[Array, Tree]:
            return system.act(params, obs, key, Mode(training=True), World(self.simulator, state))

        action, extras = jax.vmap(act)(before.observation, env_state.simulator_state, keys)
        env_state, after = episodes.step(self.simulator, env_state, action)
        return (env_state, after), Rollout(
            obs=before.observation,
            extras=extras,
            reward=after.reward,
            terminated=after.terminated,
            truncated=after.truncated,
            next_obs=after.extras.next_obs,
            info=after.extras.episode_metrics,
        )
