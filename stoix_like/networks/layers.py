"""The MLP and the heads. The last dense layer of a head is always its `Dense_0`."""

import math
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from stoix_like.core.system import NetworkConfig
from stoix_like.networks.dense import dense_product
from stoix_like.networks.distributions import Categorical, MultiCategorical, SquashedGaussian

_HIDDEN_INIT = nn.initializers.variance_scaling(1.0, "fan_in", "uniform")


def _output(features: int) -> nn.Dense:
    """Starts at zero: the first policy has no preference, and the first values have no units."""
    return nn.Dense(features, kernel_init=nn.initializers.zeros, dot_general=dense_product)


def _hidden(features: int, config: NetworkConfig, **options: Any) -> nn.Dense:
    options |= {"dtype": config.compute_dtype, "dot_general": dense_product}
    return nn.Dense(features, kernel_init=_HIDDEN_INIT, **options)


def _activate(x: Array, config: NetworkConfig) -> Array:
    x = nn.LayerNorm(dtype=config.compute_dtype)(x) if config.layer_norm else x
    return getattr(nn, config.activation)(x)


def dense_layers(x: Array, widths: tuple[int, ...], config: NetworkConfig) -> Array:
    """Adds its layers to the module that calls it."""
    for width in widths:
        x = _activate(_hidden(width, config)(x), config)
    return x


def one_hots(indices: Array, sizes: tuple[int, ...]) -> Array:
    """[..., len(sizes)] to [..., sum(sizes)]."""
    each = [indices[..., i : i + 1] == np.arange(size) for i, size in enumerate(sizes)]
    return jnp.concatenate(each, -1).astype(jnp.float32)


class MLP(nn.Module):
    config: NetworkConfig
    widths: tuple[int, ...]

    @nn.compact
    def __call__(self, x: Array) -> Array:
        return dense_layers(x, self.widths, self.config)


class CategoricalHead(nn.Module):
    config: NetworkConfig
    size: int

    @nn.compact
    def __call__(self, features: Array, mask: Array) -> Categorical:
        hidden = MLP(self.config, self.config.action_head, name="hidden")(features)
        return Categorical.from_logits(_output(self.size)(hidden), mask)


class MultiCategoricalHead(nn.Module):
    config: NetworkConfig
    sizes: tuple[int, ...]

    @nn.compact
    def __call__(self, features: Array, mask: None) -> MultiCategorical:
        hidden = MLP(self.config, self.config.action_head, name="hidden")(features)
        exists = np.arange(max(self.sizes)) < np.array(self.sizes)[:, None]
        logits = _output(exists.size)(hidden).reshape(*hidden.shape[:-1], *exists.shape)
        legal = jnp.broadcast_to(exists, logits.shape)
        return MultiCategorical(Categorical.from_logits(logits, legal))


class GaussianHead(nn.Module):
    config: NetworkConfig
    size: int

    @nn.compact
    def __call__(self, features: Array, mask: None) -> SquashedGaussian:
        hidden = MLP(self.config, self.config.action_head, name="hidden")(features)
        mean, spread = jnp.split(_output(2 * self.size)(hidden), 2, axis=-1)
        scale = self.config.initial_scale / math.log(2) * nn.softplus(spread)
        return SquashedGaussian(mean, scale + self.config.min_scale)


class ValueHead(nn.Module):
    config: NetworkConfig

    @nn.compact
    def __call__(self, features: Array) -> Array:
        hidden = MLP(self.config, self.config.critic_head, name="hidden")(features)
        return _output(1)(hidden)[..., 0]


class DiscreteQHead(nn.Module):
    """One pass scores every action, and those asked about are picked out."""

    config: NetworkConfig
    size: int
    outputs: int

    @nn.compact
    def __call__(self, features: Array, action: Array) -> Array:
        hidden = MLP(self.config, self.config.critic_head, name="hidden")(features)
        every = _output(self.size * self.outputs)(hidden)
        every = every.reshape(*hidden.shape[:-1], self.size, self.outputs)
        chosen = action[..., None] == jnp.arange(self.size)
        return jnp.where(chosen[..., None], every, 0).sum(-2)


class VectorQHead(nn.Module):
    """The state's part of the first layer is computed once, however many actions are scored."""

    config: NetworkConfig
    outputs: int

    @nn.compact
    def __call__(self, features: Array, action: Array) -> Array:
        first, *rest = self.config.critic_head
        by_state = _hidden(first, self.config, name="state")(features)
        by_action = _hidden(first, self.config, use_bias=False, name="action")(action)
        hidden = _activate(by_state + by_action, self.config)
        return _output(self.outputs)(MLP(self.config, tuple(rest), name="hidden")(hidden))
