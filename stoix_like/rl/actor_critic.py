"""What the systems that learn an actor-critic network have in common."""

from typing import Any, TypeVar

from jax import Array

from stoix_like.core.environment import EnvSpec
from stoix_like.core.system import Mode, NetworkConfig, System, SystemConfig
from stoix_like.core.types import Agent, Key, Observation, Rollout, Tree
from stoix_like.networks.actor_critic import ActorNetwork, ActorValueNetwork
from stoix_like.networks.distributions import Distribution
from stoix_like.rl.duals import DualConfig, Duals
from stoix_like.rl.optimiser import Optimiser
from stoix_like.rl.params import Params

C = TypeVar("C", bound=SystemConfig)


class ActorCritic(System[C]):
    """A system with the built-in network, so that a subclass needs only `act` and `learn`.

    Its `params` are `Params`, and it gets memory, running statistics, `init_from` and exports. Its
    `network` has a critic of states, unless a subclass puts another in its place.
    """

    def __init__(self, config: C, network: NetworkConfig, spec: EnvSpec, num_envs: int) -> None:
        """Adds the network that the `network.*` settings describe."""
        super().__init__(config, network, spec, num_envs)
        self.network: ActorNetwork = ActorValueNetwork(network, spec)

    @property
    def network_class(self) -> type[ActorNetwork]:
        """What knows the network's parts. A foreign module is taken to have the built-in layout."""
        return type(self.network) if isinstance(self.network, ActorNetwork) else ActorNetwork

    def init(self, key: Key) -> Agent:
        """The new agent. With a `DualConfig` it has duals and a target network."""
        config, spec = self.config, self.spec
        duals = self.initial_duals()
        stats = self.network_class.initial_observation_stats(spec)
        params = Params.initial(self.network.initial_weights(key), duals, stats, config)
        return Agent(params, Optimiser(config).init(params))

    def initial_duals(self) -> Duals | None:
        """The duals at the start, which only a system with a `DualConfig` has."""
        return Duals.of(self.config, self.spec) if isinstance(self.config, DualConfig) else None

    def acting_weights(self, params: Params, mode: Mode) -> Tree:
        """The copy of the weights that acts in this mode."""
        return params.acting(mode)

    def forward(self, params: Params, weights: Tree, obs: Observation) -> tuple[Distribution, Any]:
        """Runs the network on raw observations.

        Args:
            params: For the observation statistics.
            weights: The copy to run, such as `params.ac_params` or the argument of a loss.
            obs: Observations with any batch axes [...].

        Returns:
            The policy, and the critic's output in standard units: V [...], or Q as a function.
        """
        return self.network.bind(weights)(
            self.network_class.normalise(obs, params.observation_stats)
        )

    def policy(self, params: Params, obs: Observation, mode: Mode) -> Distribution:
        """The policy to act with at raw observations [...], from the weights that suit `mode`."""
        return self.forward(params, self.acting_weights(params, mode), obs)[0]

    def state_value(self, params: Params, obs: Observation) -> Array:
        """V [...] at raw observations [...], as a return, from the weights that evaluations use."""
        _, value = self.forward(params, self.acting_weights(params, Mode()), obs)
        return params.units.to_value(value)

    def blank_memory(self) -> Tree:
        """The network's recurrent state at the start of an episode, or None."""
        return self.network.blank_memory()

    def recall(self, params: Params, obs: Observation, mode: Mode) -> Tree:
        """The network's recurrent state after one raw observation, or None."""
        obs = self.network_class.normalise(obs, params.observation_stats)
        return self.network.recall(self.acting_weights(params, mode), obs)

    def unroll_memory(self, params: Params, weights: Tree, obs: Observation) -> tuple[Tree, Tree]:
        """The recurrent states before and after each of the raw observations [T, B]."""
        return self.network.unroll(
            weights, self.network_class.normalise(obs, params.observation_stats)
        )

    def remember(self, agent: Agent, rollout: Rollout) -> Agent:
        """Updates the statistics of observations and rewards with a rollout [T, B]."""
        params = agent.params.with_observations(rollout.obs).with_rewarded_share(rollout.reward)
        return agent._replace(params=params)

    def holds_noise(self, params: Params) -> Array | bool:
        """Always, or only while rewards are rarer than `config.hold_below`."""
        share, limit = params.rewarded_share, self.config.hold_below
        return share is None or limit is None or share < limit


def select_action(policy: Distribution, key: Key, mode: Mode) -> Array:
    """An action for each of the policy's states: its mode if `mode` is greedy, else a sample."""
    return policy.mode() if mode.greedy else policy.sample(key)
