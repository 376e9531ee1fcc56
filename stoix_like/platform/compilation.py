"""Compiles programs in the background, and keeps them on disk between processes."""

import ctypes
import functools
import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

import jax
import platformdirs
from jax.stages import Compiled, Lowered

from stoix_like.platform.signals import in_background

OVERLAP = {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"}
_LEVEL = "xla_backend_optimization_level"
_this_thread = threading.local()


def options_for(
    platform: str, deterministic: bool, effort: str = "full", overlap: bool = False
) -> dict[str, Any]:
    """XLA's options for a run's programs. A CPU reads `effort`, and a GPU the others."""
    if platform == "gpu":
        # With it cuBLAS gets unaligned parts of the optimiser's flat vector, and may refuse them.
        options: dict[str, Any] = {"xla_gpu_enable_dynamic_slice_fusion": False}
        options |= {"xla_gpu_exclude_nondeterministic_ops": True} if deterministic else {}
        return options | (OVERLAP if overlap else {})
    if platform != "cpu" or effort == "full":
        return {}
    options = {_LEVEL: {"least": 0, "low": 1}[effort]}
    if jax.version.__version_info__ < (0, 11):  # XLA is retiring its older, quicker emitters.
        options["xla_cpu_use_fusion_emitters"] = False
    return options


def start(
    program: Lowered,
    runs_once: bool = False,
    if_new: Callable[[Compiled], None] | None = None,
    options: Mapping[str, Any] | None = None,
) -> "Future[Compiled]":
    """Compiles `program` in a thread of its own.

    Args:
        program: What to compile.
        runs_once: On a CPU such a program is not optimised, which would cost more than it saves.
        if_new: Is given the program unless it came from JAX's cache. One from there has lost its
            object code, and would fail only when it had been stored again, loaded and called.
        options: XLA's, from `options_for`.
    """
    if if_new:
        _notice_misses()
    if runs_once and jax.default_backend() == "cpu":
        options = {**(options or {}), _LEVEL: 0}

    def compile() -> Compiled:
        compiled = program.compile(dict(options) if options else None)
        if if_new and getattr(_this_thread, "missed", False):
            if_new(compiled)
        # The compiler frees more than a small run ever needs, and glibc would hold on to it.
        if release := getattr(ctypes.CDLL(None), "malloc_trim", None):
            release(0)
        return compiled

    return in_background(compile)


@functools.cache
def _notice_misses() -> None:
    def listen(event: str, **_: Any) -> None:
        if event == "/jax/compilation_cache/cache_misses":
            _this_thread.missed = True

    jax.monitoring.register_event_listener(listen)


def local_cache() -> str | None:
    """The folder of JAX's compilation cache, if that is on and is not a bucket."""
    folder = jax.config.values["jax_compilation_cache_dir"] or ""
    on = jax.config.values["jax_enable_compilation_cache"] and "://" not in folder
    return folder if on else None


def enable_cache() -> str | None:
    """Turns JAX's compilation cache on, or returns the reason why it must be off."""
    if not jax.config.values["jax_enable_compilation_cache"]:
        return None
    folder = jax.config.values["jax_compilation_cache_dir"]
    folder = folder or os.path.join(platformdirs.user_cache_dir("stoix-like"), "compiled")
    if "://" in folder:  # XLA keeps a GPU's tuning beside it, and can do so only on a disk.
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    elif jax.process_count() > 1 and jax.default_backend() == "gpu":
        # Only process 0 writes. One that then compiled alone would wait for its share of tuning.
        jax.config.update("jax_enable_compilation_cache", False)
        return "No compilation cache: GPUs on several processes need one that is in a bucket."
    else:
        try:
            os.makedirs(folder, exist_ok=True)
        except OSError as error:
            jax.config.update("jax_enable_compilation_cache", False)
            return f"No compilation cache: {folder} cannot be made ({error.strerror})."
    jax.config.update("jax_compilation_cache_dir", folder)
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)  # JAX's own is 1 s.
    return None
