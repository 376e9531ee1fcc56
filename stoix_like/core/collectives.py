"""How the learners, one on each device, talk to each other."""

from typing import TypeVar

import jax
from jax import Array

T = TypeVar("T")

AXIS = "data"


def device_mean(tree: T) -> T:
    """The mean over the devices, on every device."""
    return jax.lax.pmean(tree, AXIS)


def device_share(size: int) -> int:
    """This device's part of a global size."""
    return size // jax.lax.axis_size(AXIS)


def gathered(part: Array) -> Array:
    """Every device's `part`, on a new first axis."""
    return jax.lax.all_gather(part, AXIS)


def own_part(parts: Array) -> Array:
    """The inverse of `gathered`."""
    return parts[jax.lax.axis_index(AXIS)]
