"""What the systems that learn an actor-critic network have in common."""

from typing import Any, TypeVar

from jax import Array

from stoix_like.core.records import Agent, Key, Observation, Rollout, Tree
from stoix_like.core.system import Mode, System, SystemConfig
from stoix_like.networks.actor_critic import Actor
from stoix_like.networks.distributions import Policy
from stoix_like.networks.statistics import normalised
from stoix_like.rl.learner import Params

C = TypeVar("C", bound=SystemConfig)


class ActorCritic(System[C]):
    """A system whose `params` are `Params` for its `network`.

    That is all it takes for memory, running statistics, `init_from` and exports.
    """

    network: Actor

    def acting_weights(self, params: Params, mode: Mode) -> Tree:
        return params.acting(mode)

    def forward(self, params: Params, weights: Tree, obs: Observation) -> tuple[Policy, Any]:
        """The policy and the critic's output (V, or Q as a function) for raw observations."""
        return self.network.bind(weights)(normalised(obs, params.observation_stats))

    def policy(self, params: Params, obs: Observation, mode: Mode) -> Policy:
        return self.forward(params, self.acting_weights(params, mode), obs)[0]

    def blank_memory(self) -> Tree:
        return self.network.blank_memory()

    def recall(self, params: Params, obs: Observation, mode: Mode) -> Tree:
        obs = normalised(obs, params.observation_stats)
        return self.network.recall(self.acting_weights(params, mode), obs)

    def remember(self, agent: Agent, rollout: Rollout) -> Agent:
        return agent._replace(params=agent.params.with_observations(rollout.obs))


def choose(policy: Policy, key: Key, mode: Mode) -> Array:
    return policy.mode() if mode.greedy else policy.sample(key)
