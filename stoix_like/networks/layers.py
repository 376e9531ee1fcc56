"""The dense layers that torsos and heads are made of."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from stoix_like.core.system import NetworkConfig
from stoix_like.networks.cpu_kernels import dense_product

_HIDDEN_INIT = nn.initializers.variance_scaling(1.0, "fan_in", "uniform")


def output_layer(features: int) -> nn.Dense:
    """A head's last layer. It starts at zero, so the first policy has no preference."""
    return nn.Dense(features, kernel_init=nn.initializers.zeros, dot_general=dense_product)


def hidden_layer(features: int, config: NetworkConfig, **options: Any) -> nn.Dense:
    """A dense layer that computes in `config.compute_dtype`."""
    options |= {"dtype": config.compute_dtype, "dot_general": dense_product}
    return nn.Dense(features, kernel_init=_HIDDEN_INIT, **options)


def activate(x: Array, config: NetworkConfig) -> Array:
    """Applies LayerNorm, if the config has it, and then the nonlinearity."""
    x = nn.LayerNorm(dtype=config.compute_dtype)(x) if config.layer_norm else x
    return getattr(nn, config.activation)(x)


def dense_layers(x: Array, widths: tuple[int, ...], config: NetworkConfig) -> Array:
    """Passes `x` through hidden layers of these widths, which join the calling module."""
    for width in widths:
        x = activate(hidden_layer(width, config)(x), config)
    return x


def one_hots(indices: Array, sizes: tuple[int, ...]) -> Array:
    """Encodes indices [..., len(sizes)] as one-hot vectors in a row, [..., sum(sizes)]."""
    each = [indices[..., i : i + 1] == np.arange(size) for i, size in enumerate(sizes)]
    return jnp.concatenate(each, -1).astype(jnp.float32)


class MLP(nn.Module):
    """Hidden layers of these widths, as a module of their own."""

    config: NetworkConfig
    widths: tuple[int, ...]

    @nn.compact
    def __call__(self, x: Array) -> Array:
        return dense_layers(x, self.widths, self.config)
