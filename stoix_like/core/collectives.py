"""How the learners, one on each device, share their results. These run inside `shard_map`."""

from typing import TypeVar

import jax
from jax import Array

T = TypeVar("T")

AXIS = "data"


def is_eager() -> bool:
    """Whether `JAX_DISABLE_JIT` is on. A run then has one device, and its values are not traced."""
    return bool(jax.config.values["jax_disable_jit"])


def device_index() -> Array | int:
    """This device's number [], from 0."""
    return 0 if is_eager() else jax.lax.axis_index(AXIS)


def device_mean(tree: T) -> T:
    """Averages every leaf over the devices, and gives the result to each of them."""
    return tree if is_eager() else jax.lax.pmean(tree, AXIS)


def device_max(tree: T) -> T:
    """The largest of every leaf over the devices, entry by entry, for each of them."""
    return tree if is_eager() else jax.lax.pmax(tree, AXIS)


def per_device_size(size: int) -> int:
    """This device's part of a global size."""
    return size // jax.lax.axis_size(AXIS)


def all_gather(part: Array) -> Array:
    """Stacks every device's `part` [...] into [devices, ...]."""
    return part[None] if is_eager() else jax.lax.all_gather(part, AXIS)


def local_shard(parts: Array) -> Array:
    """Picks this device's row [...] out of `parts` [devices, ...]."""
    return parts[device_index()]
