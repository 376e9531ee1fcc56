"""The one network of an agent: a policy head and a critic head, on one torso or two."""

from collections.abc import Callable
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from stoix_like.core.encoding import blank_observation
from stoix_like.core.environment import EnvSpec
from stoix_like.core.errors import UsageError
from stoix_like.core.records import Key, Observation, Tree
from stoix_like.core.spaces import Box, Discrete, MultiDiscrete
from stoix_like.core.system import NetworkConfig
from stoix_like.networks import layers, torsos
from stoix_like.networks.distributions import Distribution


class Actor(nn.Module):
    """The policy alone. Its weights are those of an actor-critic that are not named `critic_*`."""

    config: NetworkConfig
    spec: EnvSpec
    has_critic: ClassVar[bool] = False

    @property
    def roles(self) -> tuple[str, ...]:
        """Of the torsos. The first feeds the policy, and the last the critic."""
        return ("shared",) if self.config.shared else ("actor", "critic")[: 1 + self.has_critic]

    def setup(self) -> None:
        config, actions = self.config, self.spec.actions
        for role in self.roles:
            setattr(self, f"{role}_torso", torsos.Torso(config, self.spec))
            if config.memory:
                setattr(self, f"{role}_memory", torsos.Memory(config))
        self.action_head: nn.Module
        if isinstance(actions, MultiDiscrete):
            self.action_head = layers.MultiCategoricalHead(config, actions.sizes)
        else:
            head = layers.GaussianHead if isinstance(actions, Box) else layers.CategoricalHead
            self.action_head = head(config, actions.size)

    def __call__(self, obs: Observation) -> tuple[Distribution, Any]:
        """The policy at `obs`, and the input of a critic's head."""
        features = self.embed(obs)
        if self.config.memory:
            for role, state in self.recur(obs.memory, features).items():
                output = state[..., -self.config.memory_size :]
                features[role] = jnp.concatenate([output, features[role]], -1)
        return self.action_head(features[self.roles[0]], obs.action_mask), features[self.roles[-1]]

    def embed(self, obs: Observation) -> dict[str, Array]:
        return {role: getattr(self, f"{role}_torso")(obs) for role in self.roles}

    def recur(self, memory: Tree, features: dict[str, Array]) -> dict[str, Array]:
        return {x: getattr(self, f"{x}_memory")(memory[x], features[x]) for x in self.roles}

    @nn.nowrap
    def blank_memory(self) -> Tree:
        if not self.config.memory:
            return None
        return {role: jnp.zeros(torsos.memory_width(self.config)) for role in self.roles}

    @nn.nowrap
    def recall(self, weights: Tree, obs: Observation) -> Tree:
        """The memory after `obs`."""
        network = self.bind(weights)
        return network.recur(obs.memory, network.embed(obs)) if self.config.memory else None

    @nn.nowrap
    def unroll(self, weights: Tree, obs: Observation) -> tuple[Tree, Tree]:
        """The memory before and after each of a sequence of steps, from the first step's own."""
        if not self.config.memory:
            return None, None

        def step(memory: Tree, now: tuple[Tree, Array]) -> tuple[Tree, tuple[Tree, Tree]]:
            features, starts_episode = now
            before = jax.tree.map(lambda x: jnp.where(starts_episode[..., None], 0, x), memory)
            after = self.bind(weights).recur(before, features)
            return after, (before, after)

        first = jax.tree.map(lambda x: x[0], obs.memory)
        return jax.lax.scan(step, first, (self.bind(weights).embed(obs), obs.step_count == 0))[1]

    @nn.nowrap
    def initial_weights(self, key: Key) -> Tree:
        def touch_every_layer(network: Actor) -> None:
            policy, critic = network(blank_observation(self.spec, self.blank_memory()))
            if callable(critic):
                critic(jnp.zeros_like(policy.mode()))

        return self.init(key, method=touch_every_layer)


class ActorValue(Actor):
    """With a critic of states."""

    has_critic: ClassVar[bool] = True

    def setup(self) -> None:
        super().setup()
        self.critic_head = layers.ValueHead(self.config)

    def __call__(self, obs: Observation) -> tuple[Distribution, Array]:
        policy, features = super().__call__(obs)
        return policy, self.critic_head(features)


class ActorQ(Actor):
    """With a critic of states and actions."""

    critic_outputs: int = 1  # Or the number of atoms of a distributional critic.
    has_critic: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not isinstance(self.spec.actions, Discrete) and not self.config.critic_head:
            raise UsageError(
                f"network.critic_head needs a hidden layer for {self.spec.actions} actions, such as"
                " [64,64]: a linear head would rank actions alike in every state."
            )
        super().__post_init__()

    def setup(self) -> None:
        super().setup()
        config, actions = self.config, self.spec.actions
        self.critic_head: nn.Module
        if isinstance(actions, Discrete):
            self.critic_head = layers.DiscreteQHead(config, actions.size, self.critic_outputs)
        else:
            self.critic_head = layers.VectorQHead(config, self.critic_outputs)

    def __call__(self, obs: Observation) -> tuple[Distribution, Callable[[Array], Array]]:
        """The policy at `obs`, and a function from its actions to the critic's outputs there.

        The torso runs once, however often that function is called. Call this through `bind`.
        """
        (policy, features), actions = super().__call__(obs), self.spec.actions

        def q(action: Array) -> Array:
            if isinstance(actions, MultiDiscrete):
                return self.critic_head(features, layers.one_hots(action, actions.sizes))
            return self.critic_head(features, policy.squash(action))

        return policy, q


def without_critic(weights: Tree) -> Tree:
    modules = weights["params"].items()
    return {"params": {name: x for name, x in modules if not name.startswith("critic_")}}
