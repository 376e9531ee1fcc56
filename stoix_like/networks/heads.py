"""The heads, which turn a torso's features [..., F] into a policy or into a critic's outputs."""

import math

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from stoix_like.core import spaces
from stoix_like.core.system import NetworkConfig
from stoix_like.networks.cpu_kernels import unfused
from stoix_like.networks.distributions import (
    Categorical,
    Hybrid,
    MultiCategorical,
    SquashedGaussian,
    pick,
)
from stoix_like.networks.layers import (
    MLP,
    UnitLayer,
    activate,
    hidden_layer,
    output_layer,
    with_constant,
)

OUTPUT_LAYER = "Dense_0"  # The name of every head's last layer.
ACTION_GAIN = 3**0.5  # Gives uniform actions in [-1, 1] the variance of a standardised observation.


class CategoricalHead(nn.Module):
    """A policy over `size` discrete actions, restricted to those that the mask allows."""

    config: NetworkConfig
    size: int

    @nn.compact
    def __call__(self, features: Array, mask: Array) -> Categorical:
        hidden = MLP(self.config, self.config.action_head, name="hidden")(features)
        return Categorical.from_logits(output_layer(self.size)(hidden), mask)


class MultiCategoricalHead(nn.Module):
    """Independent categorical policies, one for each of `sizes`. The mask has them in a row."""

    config: NetworkConfig
    sizes: tuple[int, ...]

    @nn.compact
    def __call__(self, features: Array, mask: Array | None) -> MultiCategorical:
        hidden = MLP(self.config, self.config.action_head, name="hidden")(features)
        exists = np.arange(max(self.sizes)) < np.array(self.sizes)[:, None]
        logits = output_layer(exists.size)(hidden).reshape(*hidden.shape[:-1], *exists.shape)
        legal = jnp.broadcast_to(exists, logits.shape)
        if mask is not None:
            allowed = _by_choice(mask, self.sizes)
            legal &= allowed | ~allowed.any(-1, keepdims=True)
        return MultiCategorical(Categorical.from_logits(logits, legal))


class GaussianHead(nn.Module):
    """A tanh-squashed Gaussian policy over `size` continuous actions."""

    config: NetworkConfig
    size: int

    @nn.compact
    def __call__(self, features: Array, mask: None) -> SquashedGaussian:
        hidden = MLP(self.config, self.config.action_head, name="hidden")(features)
        mean, raw_scale = jnp.split(output_layer(2 * self.size)(hidden), 2, axis=-1)
        scale = self.config.initial_scale / math.log(2) * nn.softplus(raw_scale)
        return SquashedGaussian(mean, scale + self.config.min_scale)


class HybridHead(nn.Module):
    """A head for the discrete choices `sizes`, beside one for `size` continuous actions."""

    config: NetworkConfig
    sizes: tuple[int, ...]
    size: int

    @nn.compact
    def __call__(self, features: Array, mask: Array | None) -> Hybrid:
        choices = MultiCategoricalHead(self.config, self.sizes, name="choices")(features, mask)
        return Hybrid(choices, GaussianHead(self.config, self.size, name="amounts")(features, None))


def policy_head(config: NetworkConfig, actions: spaces.Actions) -> nn.Module:
    """The head for these actions."""
    sizes, size = spaces.choice_sizes(actions), spaces.continuous_size(actions)
    if isinstance(actions, spaces.Discrete):
        return CategoricalHead(config, actions.size)
    if sizes and size:
        return HybridHead(config, sizes, size)
    return MultiCategoricalHead(config, sizes) if sizes else GaussianHead(config, size)


def _by_choice(mask: Array, sizes: tuple[int, ...]) -> Array:
    """From [..., sum(sizes)] to [..., len(sizes), max(sizes)], padded with false."""
    padding = jnp.zeros((*mask.shape[:-1], max(sizes)), bool)
    parts = jnp.split(mask, np.cumsum(sizes)[:-1], -1)
    padded = [x for part in parts for x in (part, padding[..., part.shape[-1] :]) if x.shape[-1]]
    return jnp.concatenate(padded, -1).reshape(*mask.shape[:-1], len(sizes), max(sizes))


class ValueHead(nn.Module):
    """V(s), as [...] in the critic's standard units."""

    config: NetworkConfig

    @nn.compact
    def __call__(self, features: Array) -> Array:
        hidden = MLP(self.config, self.config.critic_head, name="hidden")(features)
        return output_layer(1)(hidden)[..., 0]


class DiscreteQHead(nn.Module):
    """Q(s, a) as [..., outputs]. One pass scores every action, and `action` picks among them."""

    config: NetworkConfig
    size: int
    outputs: int

    @nn.compact
    def __call__(self, features: Array, action: Array) -> Array:
        hidden = MLP(self.config, self.config.critic_head, name="hidden")(features)
        every = output_layer(self.size * self.outputs)(hidden)
        every = every.reshape(*hidden.shape[:-1], self.size, self.outputs)
        return pick(every, action[..., None, None], axis=-2)


class VectorQHead(nn.Module):
    """Q(s, a) as [..., outputs], for actions that are vectors [..., D].

    The state's part of the first layer is computed once, however many actions are scored.
    """

    config: NetworkConfig
    outputs: int

    @nn.compact
    def __call__(self, features: Array, action: Array) -> Array:
        first, *rest = self.config.critic_head
        if self.config.unit_norm:
            hidden = UnitLayer(self.config, first)(with_constant(features), ACTION_GAIN * action)
            for width in rest:
                hidden = UnitLayer(self.config, width)(hidden)
            return unfused(output_layer(self.outputs)(hidden))
        by_state = hidden_layer(first, self.config, name="state")(features)
        by_action = hidden_layer(first, self.config, use_bias=False, name="action")(action)
        hidden = activate(by_state + by_action, self.config)
        return output_layer(self.outputs)(MLP(self.config, tuple(rest), name="hidden")(hidden))
