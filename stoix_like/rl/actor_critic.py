"""What the systems that learn an actor-critic network have in common."""

from typing import Any, TypeVar

from jax import Array

from stoix_like.core.environment import EnvSpec
from stoix_like.core.records import Agent, Key, Observation, Rollout, Tree
from stoix_like.core.system import Mode, NetworkConfig, System, SystemConfig
from stoix_like.networks.actor_critic import Actor, ActorValue
from stoix_like.networks.distributions import Distribution
from stoix_like.networks.statistics import normalised
from stoix_like.rl.duals import DualConfig, Duals
from stoix_like.rl.learner import Optimiser, Params

C = TypeVar("C", bound=SystemConfig)


class ActorCritic(System[C]):
    """A system whose `params` are `Params` for its `network`.

    That is all it takes for memory, running statistics, `init_from` and exports. The network has a
    critic of states, unless a subclass puts another in its place.
    """

    def __init__(self, config: C, network: NetworkConfig, spec: EnvSpec, num_envs: int) -> None:
        super().__init__(config, network, spec, num_envs)
        self.network: Actor = ActorValue(network, spec)

    def init(self, key: Key) -> Agent:
        config, spec = self.config, self.spec
        duals = Duals.of(config, spec) if isinstance(config, DualConfig) else None
        params = Params.initial(self.network.initial_weights(key), duals, config, spec)
        return Agent(params, Optimiser(config).init(params))

    def acting_weights(self, params: Params, mode: Mode) -> Tree:
        return params.acting(mode)

    def forward(self, params: Params, weights: Tree, obs: Observation) -> tuple[Distribution, Any]:
        """The policy and the critic's output (V, or Q as a function) for raw observations."""
        return self.network.bind(weights)(normalised(obs, params.observation_stats))

    def policy(self, params: Params, obs: Observation, mode: Mode) -> Distribution:
        return self.forward(params, self.acting_weights(params, mode), obs)[0]

    def blank_memory(self) -> Tree:
        return self.network.blank_memory()

    def recall(self, params: Params, obs: Observation, mode: Mode) -> Tree:
        obs = normalised(obs, params.observation_stats)
        return self.network.recall(self.acting_weights(params, mode), obs)

    def remember(self, agent: Agent, rollout: Rollout) -> Agent:
        return agent._replace(params=agent.params.with_observations(rollout.obs))


def choose(policy: Distribution, key: Key, mode: Mode) -> Array:
    return policy.mode() if mode.greedy else policy.sample(key)
