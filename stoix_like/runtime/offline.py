"""Learning from a dataset alone. There is no environment and no replay, and a step is an update."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from stoix_like.core.types import Agent, LearnerState, Tree
from stoix_like.runtime.base import DeviceRuntime, Hyperparams
from stoix_like.runtime.metrics import ROLLOUT_METRICS, IterationMetrics, joined, of_learning


@dataclass(eq=False, kw_only=True)
class Offline(DeviceRuntime):
    """Each iteration is one learning phase on the prefetcher's next sequences."""

    updates: int  # Gradient steps in an iteration.

    def __post_init__(self) -> None:
        super().__post_init__()
        self.hyperparams = self.hyperparams._replace(warmup=np.int32(0))

    @property
    def steps_per_iteration(self) -> int:
        """Offline, the run's steps are gradient steps."""
        return self.updates

    def _initial_state(self, seed: Array, hyperparams: Hyperparams) -> LearnerState:
        key, agent_key = jax.random.split(jax.random.PRNGKey(seed))
        params, opt_states, _ = self.system.with_traced_settings(hyperparams.floats).init(agent_key)
        return LearnerState._make((params, opt_states, None, key, None, None))

    def _iterate(
        self, state: LearnerState, recorded: Tree, hyperparams: Hyperparams, iteration: Array
    ) -> tuple[LearnerState, IterationMetrics]:
        system = self.system.with_traced_settings(hyperparams.floats)
        key, _, learn_key = self._keys(state.key)
        agent, progress = Agent(state.params, state.opt_states), hyperparams.progress(iteration)
        agent, metrics = system.learn_with_dataset(
            agent, self._clipped(recorded), learn_key, progress
        )
        no_rollout = IterationMetrics(ROLLOUT_METRICS, jnp.zeros(len(ROLLOUT_METRICS)))
        state = state._replace(params=agent.params, opt_states=agent.opt_states, key=key)
        return state, joined(no_rollout, of_learning(metrics))
