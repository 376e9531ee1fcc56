"""The one network of an agent: a policy head and a critic head, on one torso or two."""

from collections.abc import Callable

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from stoix_like.core.environment import Discrete, EnvSpec
from stoix_like.core.errors import UsageError
from stoix_like.core.records import Key, Observation, Tree
from stoix_like.core.simulator import blank_observation
from stoix_like.core.system import NetworkConfig
from stoix_like.networks import layers
from stoix_like.networks.distributions import Policy


class _Actor(nn.Module):
    """All but the critic's head."""

    config: NetworkConfig
    spec: EnvSpec

    def setup(self) -> None:
        config, actions = self.config, self.spec.actions
        if config.shared:
            self.shared_torso = layers.MLP(config, config.torso)
        else:
            self.actor_torso = layers.MLP(config, config.torso)
            self.critic_torso = layers.MLP(config, config.torso)
        head = layers.CategoricalHead if isinstance(actions, Discrete) else layers.GaussianHead
        self.action_head: nn.Module = head(config, actions.size)

    def policy_and_features(self, obs: Observation) -> tuple[Policy, Array]:
        """The policy at `obs`, and the input of the critic's head."""
        view = obs.agent_view.reshape(*obs.step_count.shape, -1)
        if self.config.shared:
            for_actor = for_critic = self.shared_torso(view)
        else:
            for_actor, for_critic = self.actor_torso(view), self.critic_torso(view)
        return self.action_head(for_actor, obs.action_mask), for_critic


class ActorValue(_Actor):
    """With a critic of states."""

    def setup(self) -> None:
        super().setup()
        self.critic_head = layers.ValueHead(self.config)

    def __call__(self, obs: Observation) -> tuple[Policy, Array]:
        policy, features = self.policy_and_features(obs)
        return policy, self.critic_head(features)

    @nn.nowrap
    def initial_weights(self, key: Key) -> Tree:
        return self.init(key, blank_observation(self.spec))


class ActorQ(_Actor):
    """With a critic of states and actions."""

    critic_outputs: int  # 1, or the number of atoms of a distributional critic.

    def __post_init__(self) -> None:
        if not isinstance(self.spec.actions, Discrete) and not self.config.critic_head:
            raise UsageError(
                "network.critic_head needs a hidden layer for continuous actions, such as [64,64]:"
                " a linear head would rank actions alike in every state."
            )
        super().__post_init__()

    def setup(self) -> None:
        super().setup()
        config, actions = self.config, self.spec.actions
        self.critic_head: nn.Module
        if isinstance(actions, Discrete):
            self.critic_head = layers.DiscreteQHead(config, actions.size, self.critic_outputs)
        else:
            self.critic_head = layers.ContinuousQHead(config, self.critic_outputs)

    def __call__(self, obs: Observation) -> tuple[Policy, Callable[[Array], Array]]:
        """The policy at `obs`, and a function from its actions to the critic's outputs there.

        The torso runs once, however often that function is called. Call this through `bind`.
        """
        policy, features = self.policy_and_features(obs)
        return policy, lambda action: self.critic_head(features, policy.squash(action))

    @nn.nowrap
    def initial_weights(self, key: Key) -> Tree:
        def touch_every_layer(network: ActorQ) -> None:
            policy, critic = network(blank_observation(self.spec))
            critic(jnp.zeros_like(policy.mode()))

        return self.init(key, method=touch_every_layer)
