"""Exploration that lasts: acting keeps its random key for some steps, and so its noise.

A Gaussian policy then keeps its offset from the mean, and a discrete one keeps a random action
that it has begun. Every step's key is still uniform, so the policy's distribution is unchanged.

Holds last 1, 2, 4, ... steps, and each length takes an equal share of the time. The noise
therefore has the autocorrelation of pink noise (Eberhard et al. 2023), and a hold of about n steps
has a chance that falls as in the ez-greedy of Dabney et al. 2021.
"""

import jax
import jax.numpy as jnp
from jax import Array

from stoix_like.core.types import Key

_APART = 2**31  # Folded in, so that no key here is one that splitting the episode's key gives.


def held_key(episode_key: Key, step_count: Array, longest: int) -> Key:
    """The key to act with at one step of one episode. It needs no state, so a resume is exact.

    Time is cut into nested blocks, which are 2^k steps long at level k. Such a block is one hold
    with probability 1 / (k + 1), and is otherwise left to its two halves.

    Args:
        episode_key: A key that is the same throughout the episode, and differs between episodes.
        step_count: [] steps since the episode began.
        longest: The longest hold, which is rounded down to a power of 2.
    """
    levels = jnp.arange(longest.bit_length(), dtype=jnp.uint32)
    time = step_count.astype(jnp.uint32) + episode_key[0] % 2**16  # Blocks begin anywhere.

    def block(level: Array) -> tuple[Array, Key]:
        of_level = jax.random.fold_in(episode_key, jnp.uint32(_APART) + level)
        choice, key = jax.random.split(jax.random.fold_in(of_level, time >> level))
        return jax.random.uniform(choice) * (level + 1) < 1, key

    held, keys = jax.vmap(block)(levels)
    return keys[jnp.where(held, levels, 0).max()]
