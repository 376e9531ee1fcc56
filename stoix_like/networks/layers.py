"""The dense layers that torsos and heads are made of."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from stoix_like.core.accelerator import on_accelerator
from stoix_like.core.system import NetworkConfig
from stoix_like.core.types import Key, Tree
from stoix_like.networks.cpu_kernels import dense_product, rms_norm, row_product

UNIT_KERNEL = "unit_kernel"  # The name by which such weights are found.
CONSTANT_INPUT = 3.0  # As in SimbaV2 (Lee et al. 2025).
_HIDDEN_INIT = nn.initializers.variance_scaling(1.0, "fan_in", "uniform")


def output_layer(features: int) -> nn.Dense:
    """A head's last layer, in full float32. It starts at zero, so a policy has no preference."""
    zeros = nn.initializers.zeros
    return nn.Dense(features, kernel_init=zeros, precision="highest", dot_general=dense_product)


def hidden_layer(features: int, config: NetworkConfig, **options: Any) -> nn.Dense:
    """A dense layer that computes in `config.compute_dtype`."""
    options |= {"dtype": config.compute_dtype, "dot_general": dense_product}
    return nn.Dense(features, kernel_init=_HIDDEN_INIT, **options)


def activate(x: Array, config: NetworkConfig) -> Array:
    """Applies LayerNorm, if the config has it, and then the nonlinearity."""
    if config.layer_norm:  # XLA makes one kernel of the two-pass variance on a GPU.
        x = nn.LayerNorm(dtype=config.compute_dtype, use_fast_variance=not on_accelerator())(x)
    return getattr(nn, config.activation)(x)


def dense_layers(x: Array, widths: tuple[int, ...], config: NetworkConfig) -> Array:
    """Passes `x` through hidden layers of these widths, which join the calling module."""
    for depth, width in enumerate(widths):
        if config.unit_norm:
            x = UnitLayer(config, width)(x if depth else with_constant(x))
        else:
            x = activate(hidden_layer(width, config)(x), config)
    return x


def residual_blocks(x: Array, config: NetworkConfig) -> Array:
    """Adds to `x` [..., F] what two layers make of its LayerNorm, once for each block."""
    for _ in range(config.residual_blocks):
        inner = hidden_layer(x.shape[-1], config)(nn.LayerNorm(dtype=config.compute_dtype)(x))
        x += hidden_layer(x.shape[-1], config)(getattr(nn, config.activation)(inner))
    return nn.LayerNorm(dtype=config.compute_dtype)(x) if config.residual_blocks else x


class UnitLayer(nn.Module):
    """A layer whose units have weights of length 1: a product, RMSNorm and the nonlinearity.

    The norm makes the length irrelevant to the output. Left alone it would grow, and so slow the
    learning down. The optimiser calls `with_unit_kernels` after each step.
    """

    config: NetworkConfig
    width: int

    @nn.compact
    def __call__(self, *parts: Array) -> Array:
        """Takes its input in parts [..., N_i], whose batch axes need only broadcast."""
        sizes, dtype = [part.shape[-1] for part in parts], self.config.compute_dtype
        kernel = self.param(UNIT_KERNEL, _unit_init, (sum(sizes), self.width))
        rows = jnp.split(kernel, np.cumsum(sizes)[:-1])
        first, *rest = (row_product(x, w, dtype) for x, w in zip(parts, rows, strict=True))
        gain = self.param("scale", nn.initializers.ones, (self.width,))
        bias = self.param("bias", nn.initializers.zeros, (self.width,))
        x = rms_norm(sum(rest, first), gain, bias)
        return getattr(nn, self.config.activation)(x)


def with_constant(x: Array) -> Array:
    """Appends a constant to [..., N], so that the length of `x` survives a norm."""
    return jnp.concatenate([x, jnp.full_like(x[..., :1], CONSTANT_INPUT)], -1)


def with_unit_kernels(weights: Tree) -> Tree:
    """`weights` with the columns of every `UnitLayer`'s kernel scaled to length 1."""

    def scaled(path: Tree, x: Array) -> Array:
        return _unit_columns(x) if path and getattr(path[-1], "key", None) == UNIT_KERNEL else x

    return jax.tree.map_with_path(scaled, weights)


def _unit_columns(kernel: Array) -> Array:
    return kernel * jax.lax.rsqrt((kernel**2).sum(0))


def _unit_init(key: Key, shape: tuple[int, int]) -> Array:
    return _unit_columns(_HIDDEN_INIT(key, shape))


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
