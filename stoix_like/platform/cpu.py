"""This machine's cores, and how JAX uses them."""

import contextlib
import importlib.util
import os

import jax


def cores() -> list[int]:
    """The numbers of the cores that this process may use."""
    pinnable = hasattr(os, "sched_getaffinity")
    return sorted(os.sched_getaffinity(0) if pinnable else range(os.cpu_count() or 1))


def make_devices(count: int) -> None:
    """Asks for `count` CPU devices, unless the user has chosen a number or JAX has started."""
    forced = "host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if not forced and jax.config.values["jax_num_cpu_devices"] < 0:
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", count)


def use_one_thread_per_device() -> None:
    """Turns off XLA's thread pool, unless the user has sized it. XLA reads this as JAX starts."""
    if "NPROC" not in os.environ:
        os.environ.setdefault("PJRT_NPROC", "1")


def is_only_platform() -> bool:
    """Whether it is certain, without starting JAX, that JAX will find no accelerator."""
    if chosen := jax.config.values["jax_platforms"]:
        return chosen == "cpu"
    has_chips = "TPU_ML_PLATFORM" in os.environ  # JAX sets it on import.
    return not (has_chips or importlib.util.find_spec("jax_plugins"))


def skip_absent_tpu() -> None:
    """Spares JAX its slow and loud search for TPU chips, where libtpu is only there to compile."""
    if is_only_platform() and importlib.util.find_spec("libtpu"):
        jax.config.update("jax_platforms", "cpu")
