"""An agent's one network: a policy head and a critic head, on one torso or on two."""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from stoix_like.core.encoding import actor_observation, dummy_observation, view_shape
from stoix_like.core.environment import EnvSpec
from stoix_like.core.errors import UsageError
from stoix_like.core.spaces import Discrete, choice_sizes, in_words
from stoix_like.core.system import NetworkConfig
from stoix_like.core.types import Key, Observation, Tree
from stoix_like.networks import heads, layers, torsos
from stoix_like.networks.distributions import Distribution
from stoix_like.networks.statistics import Normaliser, RunningStatistics

CRITIC_HEAD = "critic_head"  # The name of the first, which further ones have with a number.


class ActorNetwork(nn.Module):
    """The policy without a critic, and the base of the actor-critics.

    It also knows how its weights are laid out, so that no other code depends on their names.
    """

    config: NetworkConfig
    spec: EnvSpec
    has_critic: ClassVar[bool] = False

    @property
    def roles(self) -> tuple[str, ...]:
        """The names of the torsos. The first feeds the policy, and the last the critic."""
        return ("shared",) if self.config.shared else ("actor", "critic")[: 1 + self.has_critic]

    def setup(self) -> None:
        """Makes the torsos, their recurrent layers and the policy head."""
        config, spec = self.config, self.spec
        for role in self.roles:
            seen = spec if role == "critic" else spec.of_actor
            setattr(self, f"{role}_torso", torsos.Torso(config, seen))
            if config.memory:
                setattr(self, f"{role}_memory", torsos.Memory(config))
        if self._critic_sees_more:
            self.critic_torso = torsos.Torso(config, spec)
        self.action_head = heads.policy_head(config, spec.actions)

    @property
    def _critic_sees_more(self) -> bool:
        """Whether the critic needs a torso beside the shared one, for what only it may see."""
        return self.has_critic and self.config.shared and bool(self.spec.critic_only)

    def __call__(self, obs: Observation) -> tuple[Distribution, Any]:
        """The policy at normalised observations, and the features that a critic head takes."""
        features = self.embed(obs)
        if self.config.memory:
            for role, state in self.recur(obs.memory, features).items():
                output = state[..., -self.config.memory_size :]
                features[role] = jnp.concatenate([output, features[role]], -1)
        of_critic = features[self.roles[-1]]
        if self._critic_sees_more:
            of_critic = jnp.concatenate([of_critic, self.critic_torso(obs)], -1)
        return self.action_head(features[self.roles[0]], obs.action_mask), of_critic

    def embed(self, obs: Observation) -> dict[str, Array]:
        """Each torso's features [..., F], by its role."""
        seen = actor_observation(self.spec, obs)
        return {x: getattr(self, f"{x}_torso")(obs if x == "critic" else seen) for x in self.roles}

    def recur(self, memory: Tree, features: dict[str, Array]) -> dict[str, Array]:
        """Each recurrent layer's next state, by its role."""
        return {x: getattr(self, f"{x}_memory")(memory[x], features[x]) for x in self.roles}

    @nn.nowrap
    def blank_memory(self) -> Tree:
        """The recurrent states at the start of an episode. None without memory."""
        if not self.config.memory:
            return None
        return {role: jnp.zeros(torsos.memory_width(self.config)) for role in self.roles}

    @nn.nowrap
    def recall(self, weights: Tree, obs: Observation) -> Tree:
        """The recurrent states after `obs`. None without memory."""
        network = self.bind(weights)
        return network.recur(obs.memory, network.embed(obs)) if self.config.memory else None

    @nn.nowrap
    def unroll(self, weights: Tree, obs: Observation) -> tuple[Tree, Tree]:
        """The recurrent states before and after each step of `obs` [T, B], or None twice.

        It starts from the first step's own state, and from zeros wherever an episode begins.
        """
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
        """Freshly initialised weights for every layer."""

        def touch_every_layer(network: ActorNetwork) -> None:
            policy, critic = network(dummy_observation(self.spec, self.blank_memory()))
            if callable(critic):
                critic(jnp.zeros_like(policy.mode()))

        return self.init(key, method=touch_every_layer)

    @staticmethod
    @nn.nowrap
    def split_weights(weights: Tree) -> tuple[Tree, Tree]:
        """The weights that acting needs, with any shared torso, and those of the critic alone."""
        critic = {name: x for name, x in weights["params"].items() if name.startswith("critic_")}
        policy = {name: x for name, x in weights["params"].items() if name not in critic}
        return {"params": policy}, {"params": critic}

    @staticmethod
    @nn.nowrap
    def rescale_critic(weights: Tree, rescale: Callable[[Tree], Tree]) -> Tree:
        """`weights` with `rescale` applied to each critic head's last layer, as PopArt needs."""
        rescaled = {
            name: {**head, heads.OUTPUT_LAYER: rescale(head[heads.OUTPUT_LAYER])}
            for name, head in weights["params"].items()
            if re.fullmatch(rf"{CRITIC_HEAD}(_\d+)?", name)
        }
        return {"params": {**weights["params"], **rescaled}}

    @staticmethod
    @nn.nowrap
    def initial_observation_stats(spec: EnvSpec) -> RunningStatistics | None:
        """The statistics that `normalise` takes. None if no part of an observation needs any."""
        return None if 0 in view_shape(spec) else RunningStatistics.initial(view_shape(spec))

    @staticmethod
    @nn.nowrap
    def normalise(obs: Observation, stats: RunningStatistics | None) -> Observation:
        """The observation as this network takes it, with its numeric parts standardised."""
        return obs if stats is None else Normaliser.of(stats)(obs)


class ActorValueNetwork(ActorNetwork):
    """An actor-critic with a critic of states, V(s)."""

    has_critic: ClassVar[bool] = True

    def setup(self) -> None:
        """Adds the value head."""
        super().setup()
        self.critic_head = heads.ValueHead(self.config)

    def __call__(self, obs: Observation) -> tuple[Distribution, Array]:
        policy, features = super().__call__(obs)
        return policy, self.critic_head(features)


class ActorQNetwork(ActorNetwork):
    """An actor-critic with a critic of states and actions, Q(s, a)."""

    critic_outputs: int = 1  # Or the number of atoms of a distributional critic.
    has_critic: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not isinstance(self.spec.actions, Discrete) and not self.config.critic_head:
            raise UsageError(
                f"network.critic_head needs a hidden layer for {in_words(self.spec.actions)}"
                " actions, such as [64,64]: a linear head would rank actions alike in every state."
            )
        super().__post_init__()

    def setup(self) -> None:
        """Adds the Q heads that suit the actions."""
        super().setup()
        config, actions = self.config, self.spec.actions
        for name in self._head_names():
            if isinstance(actions, Discrete):
                setattr(self, name, heads.DiscreteQHead(config, actions.size, self.critic_outputs))
            else:
                setattr(self, name, heads.VectorQHead(config, self.critic_outputs))

    def __call__(self, obs: Observation) -> tuple[Distribution, "QFunction"]:
        """The policy at `obs`, and a function from its actions to the critic's outputs there.

        The torso runs once, however often that function is called. Call this through `bind`.
        """
        (policy, features), actions = super().__call__(obs), self.spec.actions

        def q(name: str, action: Array) -> Array:
            played, sizes = policy.squash(action), choice_sizes(actions)
            if sizes and not isinstance(actions, Discrete):
                amounts = played[..., len(sizes) :].astype(jnp.float32)
                played = jnp.concatenate([layers.one_hots(played, sizes), amounts], -1)
            return getattr(self, name)(features, played)

        return policy, QFunction([functools.partial(q, name) for name in self._head_names()])

    @nn.nowrap
    def _head_names(self) -> list[str]:
        return [CRITIC_HEAD, *(f"{CRITIC_HEAD}_{x + 1}" for x in range(1, self.config.q_heads))]


@dataclass(frozen=True)
class QFunction:
    """The critic at some states: a function from actions to its outputs [..., outputs].

    Of several heads, each action gets the one that values it lowest (Fujimoto et al. 2018), or
    else their mean.
    """

    heads: Sequence[Callable[[Array], Array]]
    lowest: Array | bool = True  # []

    def __call__(self, action: Array) -> Array:
        def lower(one: Array, other: Array) -> Array:
            return jnp.where(_height(one) <= _height(other), one, other)

        outputs = [head(action) for head in self.heads]
        if self.lowest is True or len(outputs) == 1:
            return functools.reduce(lower, outputs)
        return jnp.where(self.lowest, functools.reduce(lower, outputs), _average(outputs))


def _average(outputs: Sequence[Array]) -> Array:
    """The mean of numbers [..., 1], or for logits those of the mixture."""
    if outputs[0].shape[-1] == 1:
        return sum(outputs[1:], outputs[0]) / len(outputs)
    return jnp.log(sum(map(jax.nn.softmax, outputs)) + 1e-20)


def _height(outputs: Array) -> Array:
    """Rises with the value [..., 1] that one number, or logits over rising atoms, stand for."""
    if (atoms := outputs.shape[-1]) == 1:
        return outputs
    return (jax.nn.softmax(outputs) * jnp.arange(atoms)).sum(-1, keepdims=True)
