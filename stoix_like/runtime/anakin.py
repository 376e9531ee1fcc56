"""Anakin: acting, replay and learning in one compiled program, with a learner on each device.

Hessel et al. 2021, "Podracer architectures for scalable Reinforcement Learning".
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.stages import Compiled, Lowered, Traced

from stoix_like.core.collectives import device_mean, device_share
from stoix_like.core.records import Agent, Key, LearnerState, Rollout, TimeStep, Tree
from stoix_like.core.simulator import Simulator, World
from stoix_like.core.system import Mode, System
from stoix_like.runtime import episodes, placement
from stoix_like.runtime.base import MAX_ITERATIONS, Controls, Rows, Runtime
from stoix_like.runtime.episodes import EpisodeState
from stoix_like.runtime.members import ALONE, Members
from stoix_like.runtime.placement import SHARED
from stoix_like.runtime.report import Report

_BY_MEMBER = Controls(floats=0, warmup=None, schedule=None)  # type: ignore[arg-type]


class Anakin(Runtime):
    def __init__(
        self,
        system: System,
        simulator: Simulator,
        mesh: Mesh,
        anneal_steps: int,
        members: Members = ALONE,
    ) -> None:
        super().__init__(system, mesh, anneal_steps, members)
        self.simulator = simulator
        self._init = jax.jit(members.each(self._initial_state, (0, _BY_MEMBER)))
        shapes = self._init.eval_shape(members.seeds(), self.controls)
        self._specs = placement.partition(shapes, len(members.shape))
        self.abstract_state = placement.placed(shapes, self._specs, mesh)
        self._shardings = jax.tree.map(lambda x: x.sharding, self.abstract_state)

    def lower_init(self) -> Lowered:
        init = jax.jit(self._init, out_shardings=self._shardings)
        return init.lower(self.members.seeds(), self.controls)

    def trace_advance(self) -> Traced:
        inputs, outputs = (self._specs, SHARED, SHARED, SHARED), (self._specs, SHARED)
        advance = placement.on_each_device(self._advance, self.mesh, inputs, outputs)
        program = jax.jit(advance, donate_argnums=0, out_shardings=(self._shardings, None))
        return program.trace(self.abstract_state, self.controls, np.int32(0), np.int32(0))

    def init(self, program: Compiled, seed: Tree) -> LearnerState:
        return program(self.members.seeds(seed), self.controls)

    def advance(
        self,
        program: Compiled,
        state: LearnerState,
        first: int,
        count: int,
        check: Callable[[], None] = lambda: None,
    ) -> tuple[LearnerState, Rows]:
        state, rows = program(state, self.controls, np.int32(first), np.int32(count))
        return state, dict(zip(rows.names, np.asarray(rows.values)[:count].T, strict=True))

    def _initial_state(self, seed: Array, controls: Controls) -> LearnerState:
        system = self.system.with_floats(controls.floats)
        key, agent_key, env_key = jax.random.split(jax.random.PRNGKey(seed), 3)
        env_state, timestep = episodes.start(self.simulator, env_key, system.num_envs)
        memory = jax.vmap(system.blank_memory, axis_size=system.num_envs)()
        timestep = timestep._replace(observation=timestep.observation._replace(memory=memory))
        return LearnerState(*system.init(agent_key), key, env_state, timestep)

    def _advance(
        self, state: LearnerState, controls: Controls, first: Array, count: Array
    ) -> tuple[LearnerState, Report]:
        # Traced once for both its shapes and the loop.
        iterate = jax.jit(self.members.each(self._iterate, (0, _BY_MEMBER, None)))
        row = iterate.eval_shape(state, controls, first)[1]

        def body(index: Array, carry: tuple[LearnerState, Array]) -> tuple[LearnerState, Array]:
            state, row = iterate(carry[0], controls, first + index)
            return state, carry[1].at[index].set(row.values)

        rows = jnp.zeros((MAX_ITERATIONS, *row.values.shape))
        state, rows = jax.lax.fori_loop(0, count, body, (state, rows))
        return state, Report(row.names, device_mean(rows))

    def _iterate(
        self, state: LearnerState, controls: Controls, iteration: Array
    ) -> tuple[LearnerState, Report]:
        system = self.system.with_floats(controls.floats)
        key, act_key, learn_key = self._keys(state.key)
        shape = (system.config.rollout_length, device_share(system.num_envs))
        (env_state, timestep), rollout = jax.lax.scan(
            functools.partial(self._step, system, state.params),
            (state.env_state, state.timestep),
            jax.random.split(act_key, shape),
        )
        agent, row = self._learn(Agent(*state[:3]), rollout, learn_key, controls, iteration)
        return LearnerState(*agent, key, env_state, timestep), row

    def _step(
        self, system: System, params: Tree, carry: tuple[EpisodeState, TimeStep], keys: Key
    ) -> tuple[tuple[EpisodeState, TimeStep], Rollout]:
        (env_state, before), mode = carry, Mode(training=True)

        def act(obs: Tree, state: Tree, key: Key) -> tuple[Array, Tree, Tree]:
            action, extras = system.act(params, obs, key, mode, World(self.simulator, state))
            return action, extras, system.recall(params, obs, mode)

        action, extras, memory = jax.vmap(act)(before.observation, env_state.simulator_state, keys)
        env_state, after = episodes.step(self.simulator, env_state, action, self.members.anywhere)
        info, next_obs = after.extras
        kept = episodes.select(after.last, jax.tree.map(jnp.zeros_like, memory), memory)
        carried = after._replace(
            observation=after.observation._replace(memory=kept),
            extras=episodes.Extras(info._replace(success=None), next_obs),
        )
        return (env_state, carried), Rollout(
            obs=before.observation,
            extras=extras,
            reward=after.reward,
            terminated=after.terminated,
            truncated=after.truncated,
            next_obs=next_obs._replace(memory=memory),
            info=info,
        )
