"""Random draws for which JAX's own samplers sort or loop, which is slow to compile and to run."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from stoix_like.core.accelerator import on_accelerator
from stoix_like.core.types import Key

PROPOSALS = 6  # Each is accepted 95 times in 100, so all fail less often than once in 1e7.


def permutations(key: Key, count: int, size: int) -> Array:
    """`count` random orders of `range(size)`, as [count, size].

    This is the swap-or-not shuffle of Hoang, Morris and Rogaway 2012. Each round pairs every index
    with its reflection, and a hash of the pair decides whether the two swap.
    """
    rounds = 8 + 2 * math.ceil(math.log2(size))
    mirrors, salts = jax.random.bits(key, (2, rounds, count, 1))

    def swap(index: Array, drawn: tuple[Array, Array]) -> tuple[Array, None]:
        mirror, salt = drawn
        partner = jnp.where(index <= mirror, mirror, mirror + size) - index
        return jnp.where(_coin(jnp.maximum(index, partner) ^ salt), partner, index), None

    ordered = jax.lax.broadcasted_iota(jnp.uint32, (count, size), 1)
    shuffled, _ = jax.lax.scan(swap, ordered, (mirrors % size, salts), unroll=on_accelerator())
    return shuffled.astype(jnp.int32)


def _coin(x: Array) -> Array:
    """The top bit of MurmurHash3's finaliser."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    return ((x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)) >> 31 == 1


def log_gamma(key: Key, concentration: Array | float, shape: tuple[int, ...]) -> Array:
    """The logarithms of draws from Gamma(a), where a is `concentration`, in this shape.

    Marsaglia and Tsang 2000 give Gamma(a + 1), and that times U^(1/a) is Gamma(a).
    """
    uniform = jax.random.uniform(key, (2 * PROPOSALS + 1, *shape), minval=1e-7, maxval=1 - 1e-7)
    x, log_u = jax.scipy.special.ndtri(uniform[:PROPOSALS]), jnp.log(uniform[PROPOSALS:])
    d = concentration + 2 / 3
    v = jnp.maximum(1 + x / jnp.sqrt(9 * d), 1e-10) ** 3
    accepted = log_u[1:] < x**2 / 2 + d * (1 - v + jnp.log(v))
    first = jnp.take_along_axis(v, accepted.argmax(0)[None], 0)[0]
    return jnp.log(d * first) + log_u[0] / concentration
