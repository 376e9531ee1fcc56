"""How the learners, one on each device, share their results. These run inside `shard_map`."""

from typing import TypeVar

import jax
from jax import Array

T = TypeVar("T")

AXIS = "data"


def device_mean(tree: T) -> T:
    """Averages every leaf over the devices, and gives the result to each of them."""
    return jax.lax.pmean(tree, AXIS)


def device_max(tree: T) -> T:
    """The largest of every leaf over the devices, entry by entry, for each of them."""
    return jax.lax.pmax(tree, AXIS)


def per_device_size(size: int) -> int:
    """This device's part of a global size."""
    return size // jax.lax.axis_size(AXIS)


def all_gather(part: Array) -> Array:
    """Stacks every device's `part` [...] into [devices, ...]."""
    return jax.lax.all_gather(part, AXIS)


def local_shard(parts: Array) -> Array:
    """Picks this device's row [...] out of `parts` [devices, ...]."""
    return parts[jax.lax.axis_index(AXIS)]
