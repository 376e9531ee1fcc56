"""Keeps compiled programs on disk between processes."""

import os

import jax
import platformdirs


def enable() -> str | None:
    """Turns the cache on. If it cannot be written, says so instead."""
    if not jax.config.values["jax_enable_compilation_cache"]:
        return None
    folder = jax.config.values["jax_compilation_cache_dir"]
    folder = folder or os.path.join(platformdirs.user_cache_dir("stoix-like"), "compiled")
    if "://" not in folder:
        try:
            os.makedirs(folder, exist_ok=True)
        except OSError as error:
            jax.config.update("jax_enable_compilation_cache", False)
            return f"No compilation cache: {folder} cannot be made ({error.strerror})."
    jax.config.update("jax_compilation_cache_dir", folder)
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)  # JAX's own is 1 s.
    return None
