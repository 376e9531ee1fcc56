"""Learning from a dataset alone. There is no environment and no replay, and a step is an update."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from stoix_like.core.recordings import Windows
from stoix_like.core.records import Agent, LearnerState
from stoix_like.core.system import System
from stoix_like.runtime import rows
from stoix_like.runtime.base import Controls
from stoix_like.runtime.fused import Fused
from stoix_like.runtime.members import ALONE, Members
from stoix_like.runtime.rows import ROLLOUT_COLUMNS, Row


class Offline(Fused):
    def __init__(
        self, system: System, updates: int, mesh: Mesh, anneal_steps: int, members: Members = ALONE
    ) -> None:
        self._updates = updates
        super().__init__(system, mesh, anneal_steps, members)
        self.controls = self.controls._replace(warmup=0 * self.controls.warmup)

    @property
    def steps_per_iteration(self) -> int:
        return self._updates

    def _initial_state(self, seed: Array, controls: Controls) -> LearnerState:
        key, agent_key = jax.random.split(jax.random.PRNGKey(seed))
        params, opt_states, _ = self.system.with_floats(controls.floats).init(agent_key)
        return LearnerState._make((params, opt_states, None, key, None, None))

    def _iterate(
        self, state: LearnerState, recorded: Windows, controls: Controls, iteration: Array
    ) -> tuple[LearnerState, Row]:
        system, (key, _, own_key) = self.system.with_floats(controls.floats), self._keys(state.key)
        agent, metrics = system.study(
            Agent(*state[:2]), recorded, own_key, controls.progress(iteration)
        )
        no_rollout = Row(ROLLOUT_COLUMNS, jnp.zeros(len(ROLLOUT_COLUMNS)))
        state = state._replace(params=agent.params, opt_states=agent.opt_states, key=key)
        return state, rows.joined(no_rollout, rows.of_learning(metrics))
