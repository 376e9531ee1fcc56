"""This machine's cores, and how JAX sees them."""

import contextlib
import os

import jax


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
