"""This machine's cores, and how JAX uses them."""

import contextlib
import functools
import os

import jax
import numpy as np
from jax import Array
from jax.extend.random import threefry2x32_p
from jax.interpreters import mlir

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))


def cores() -> list[int]:
    """Those that this process may use."""
    pinnable = hasattr(os, "sched_getaffinity")
    return sorted(os.sched_getaffinity(0) if pinnable else range(os.cpu_count() or 1))


def make_devices(count: int) -> None:
    """Unless the user has chosen their number, or JAX has started."""
    forced = "host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if not forced and jax.config.values["jax_num_cpu_devices"] < 0:
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", count)


def use_one_thread_per_device() -> None:
    """Unless the user has chosen their number. XLA reads it when JAX starts."""
    if "NPROC" not in os.environ:
        os.environ.setdefault("PJRT_NPROC", "1")


@functools.cache
def unroll_random_numbers() -> None:
    """Makes a draw one kernel, where JAX has a loop of some fifty. The bits are the same."""
    lowering = mlir.lower_fun(_threefry, multiple_results=True)
    mlir.register_lowering(threefry2x32_p, lowering, platform="cpu", inline=False)


def _threefry(key0: Array, key1: Array, x: Array, y: Array) -> tuple[Array, Array]:
    """Salmon et al. 2011, "Parallel Random Numbers: As Easy as 1, 2, 3"."""
    keys = (key0, key1, key0 ^ key1 ^ np.uint32(0x1BD11BDA))
    x, y = x + key0, y + key1
    for block in range(1, 6):
        for bits in _ROTATIONS[1 - block % 2]:
            x += y
            y = (y << np.uint32(bits) | y >> np.uint32(32 - bits)) ^ x
        x, y = x + keys[block % 3], y + keys[(block + 1) % 3] + np.uint32(block)
    return x, y
