"""A dense layer's product, whose gradient is fast on a CPU.

There XLA packs a transposed left operand slowly, and JAX's own gradient of a kernel has one. Taken
as (g^T x)^T it is a third faster at width 64, and ten times as fast for a narrow output layer.
"""

from typing import Any

import jax
from jax import Array

NARROW = 16  # With fewer inputs than this, JAX's own order is the faster.


def dense_product(x: Array, kernel: Array, *_: Any, **__: Any) -> Array:
    """In the place of `dot_general` for a `flax.linen.Dense` with default options."""
    return x @ kernel if len(kernel) < NARROW else _product(x, kernel)


@jax.custom_vjp
def _product(x: Array, kernel: Array) -> Array:
    return x @ kernel


def _backward(inputs: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    x, kernel = inputs
    rows = (part.reshape(-1, part.shape[-1]) for part in (x, grad))
    of_kernel = jax.lax.platform_dependent(*rows, cpu=_turned_round, default=lambda x, g: x.T @ g)
    return grad @ kernel.T, of_kernel


def _turned_round(x: Array, grad: Array) -> Array:
    kept = jax.lax.optimization_barrier  # Or XLA would fold the transposes back in.
    return kept(kept(grad.T) @ x).T


_product.defvjp(lambda x, kernel: (x @ kernel, (x, kernel)), _backward)
