"""Every patch of a library or of the interpreter. docs/architecture.md gives what each one gains.

Each is undone when its block ends, except `prepare_command`, whose process ends with the command,
and `dm_control_without_opengl`, since an import cannot be undone.
Worker processes import this module, so it imports JAX and the suites only where they are patched.
"""

import contextlib
import gc
import importlib
import logging
import os
import re
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

# The settings of JAX that a run may change.
_JAX_SETTINGS = (
    "jax_platforms",
    "jax_enable_preemption_service",
    "jax_enable_compilation_cache",
    "jax_compilation_cache_dir",
    "jax_persistent_cache_enable_xla_caches",
    "jax_persistent_cache_min_compile_time_secs",
)
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_lock, _runs, _undo = threading.Lock(), list[None](), contextlib.ExitStack()


@contextlib.contextmanager
def attribute_replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Within this block, `owner` has `value` as its attribute `name`."""
    original = vars(owner)[name]
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextlib.contextmanager
def for_a_run() -> Iterator[None]:
    """Patches JAX and Orbax for a run, and afterwards leaves them and MuJoCo as they were found.

    Runs may nest, or overlap in threads. The first applies the patches and the last undoes them.
    """
    with _lock:
        if not _runs:
            for patch in (_jax_settings_restored, _unrolled_threefry, quiet_orbax):
                _undo.enter_context(patch())
            _undo.callback(_unhush_mujoco)
        _runs.append(None)
    try:
        yield
    finally:
        with _lock:
            _runs.pop()
            if not _runs:
                _undo.close()


def prepare_command() -> None:
    """For `python -m systems.NAME`, before its imports, during which there is nothing to save."""
    gc.set_threshold(100_000)  # At the usual 700, collecting is a seventh of imports and tracing.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: os._exit(128 + received))


@contextlib.contextmanager
def _jax_settings_restored() -> Iterator[None]:
    import jax
    from jax.experimental.compilation_cache import compilation_cache

    before = {name: jax.config.values[name] for name in _JAX_SETTINGS}
    try:
        yield
    finally:
        for name in (name for name, value in before.items() if jax.config.values[name] != value):
            jax.config.update(name, before[name])
            compilation_cache.reset_cache()  # Or JAX would go on writing to the folder it opened.


def _unrolled_threefry() -> contextlib.AbstractContextManager:
    """On a CPU, makes a random draw one kernel, where JAX loops over some fifty."""
    from jax._src.interpreters import mlir  # No public function removes a lowering.
    from jax.extend.random import threefry2x32_p

    rules, undo = mlir._platform_specific_lowerings["cpu"], contextlib.ExitStack()  # noqa: SLF001
    undo.callback(rules.__setitem__, threefry2x32_p, rules[threefry2x32_p])
    lowering = mlir.lower_fun(_threefry, multiple_results=True)
    mlir.register_lowering(threefry2x32_p, lowering, platform="cpu", inline=False)
    return undo


def _threefry(key0: Any, key1: Any, x: Any, y: Any) -> tuple[Any, Any]:
    """Salmon et al. 2011, "Parallel Random Numbers: As Easy as 1, 2, 3"."""
    uint32 = x.dtype.type
    keys = (key0, key1, key0 ^ key1 ^ uint32(0x1BD11BDA))
    x, y = x + key0, y + key1
    for block in range(1, 6):
        for bits in _ROTATIONS[1 - block % 2]:
            x += y
            y = (y << uint32(bits) | y >> uint32(32 - bits)) ^ x
        x, y = x + keys[block % 3], y + keys[(block + 1) % 3] + uint32(block)
    return x, y


@contextlib.contextmanager
def quiet_orbax() -> Iterator[None]:
    """Silences the pages that Orbax logs about failures which it goes on to raise anyway."""
    report = sys.unraisablehook

    def unless_a_late_write(failure: Any) -> None:
        """When one write of a save fails, the others find that nothing waits for them."""
        if str(failure.exc_value) != "Event loop is closed":
            report(failure)

    with contextlib.ExitStack() as undo:
        undo.enter_context(attribute_replaced(sys, "unraisablehook", unless_a_late_write))
        for logger in map(logging.getLogger, ("absl", "asyncio")):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield


@contextlib.contextmanager
def for_hydra(arguments: Sequence[str]) -> Iterator[None]:
    """Makes `hydra.main` read these arguments, raise its errors, and accept a byte order mark.

    Unpatched, Hydra overlooks `# @package` in a file that starts with such a mark or with `---`.
    """
    from hydra.plugins.config_source import ConfigSource

    read = ConfigSource._get_header_dict  # noqa: SLF001
    header = staticmethod(
        lambda text: read(re.sub(r"(?m)^(---|%YAML .*)", "", text.lstrip("\ufeff")))
    )
    with contextlib.ExitStack() as undo:
        undo.enter_context(attribute_replaced(sys, "argv", [sys.argv[0], *arguments]))
        undo.enter_context(attribute_replaced(ConfigSource, "_get_header_dict", header))
        undo.callback(os.environ.update, HYDRA_FULL_ERROR=os.getenv("HYDRA_FULL_ERROR", ""))
        os.environ["HYDRA_FULL_ERROR"] = "1"
        yield


@contextlib.contextmanager
def brax_fluid_clip() -> Iterator[None]:
    """Lets Brax's fluid model call `clip` with the keyword `a_min`, which JAX has dropped."""
    import jax.numpy as jnp
    from brax import fluid

    def clip(x: Any, a_min: Any = None, a_max: Any = None, **bounds: Any) -> Any:
        return jnp.clip(x, **{"min": a_min, "max": a_max, **bounds})

    with attribute_replaced(fluid, "jp", SimpleNamespace(**vars(jnp) | {"clip": clip})):
        yield


def craftax_noise_added(noise: ModuleType) -> contextlib.AbstractContextManager[None]:
    """Within this block Craftax's Perlin noise adds its pairs of terms, and does not reduce them.

    On a CPU a reduction along an axis of two takes most of the time of generating a world.
    """
    import jax.numpy as jnp

    def added(terms: Any, axis: int) -> Any:
        return sum(jnp.unstack(terms, axis=axis))

    return attribute_replaced(noise, "jnp", SimpleNamespace(**vars(jnp) | {"sum": added}))


def dm_control_without_opengl() -> None:
    """Imports dm_control with no OpenGL, unless it is imported already or `MUJOCO_GL` is set.

    It would otherwise look for a display, and warn if there is none. One task, quadruped-escape,
    asks for a rendering context at every reset, and is told of none.
    """
    if "dm_control" in sys.modules or "MUJOCO_GL" in os.environ:
        return
    importlib.import_module("mujoco")  # It reads the variable too, and keeps its own renderer.
    os.environ["MUJOCO_GL"] = "disable"
    try:
        from dm_control.suite import quadruped
    finally:
        del os.environ["MUJOCO_GL"]
    quadruped.Physics.contexts = None


def hush_mujoco() -> None:
    """Turns MuJoCo's warnings into Python's, until `for_a_run` or the process ends.

    MuJoCo would repeat each warning for every instance, and write it to ./MUJOCO_LOG.TXT.
    """
    if (mujoco := sys.modules.get("mujoco")) and not mujoco.get_mju_user_warning():
        mujoco.set_mju_user_warning(_mujoco_warning)


@contextlib.contextmanager
def silent_mujoco() -> Iterator[None]:
    """Drops MuJoCo's and Python's warnings, for loading model files that a user cannot change."""
    import mujoco

    with contextlib.ExitStack() as undo:
        undo.enter_context(warnings.catch_warnings(action="ignore", category=UserWarning))
        undo.callback(mujoco.set_mju_user_warning, mujoco.get_mju_user_warning())
        mujoco.set_mju_user_warning(lambda message: None)
        yield


def _unhush_mujoco() -> None:
    if (mujoco := sys.modules.get("mujoco")) and mujoco.get_mju_user_warning() is _mujoco_warning:
        mujoco.set_mju_user_warning(None)


def _mujoco_warning(text: str) -> None:
    if "is deprecated" not in text:  # Those are about Gymnasium's own models.
        warnings.warn(f"MuJoCo: {text}", stacklevel=1)


class _DeferredModule(ModuleType):
    """Stands for a module, and imports it when one of its attributes is first used."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # The import system probes for these.
            raise AttributeError(name)
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]
        return getattr(importlib.import_module(self.__name__), name)


@contextlib.contextmanager
def deferred_imports(*names: str) -> Iterator[None]:
    """Within this block, importing one of `names` gives a proxy that loads it on first use."""
    proxies = {name: _DeferredModule(name) for name in names if name not in sys.modules}
    sys.modules.update(proxies)
    try:
        yield
    finally:
        for name, proxy in proxies.items():
            if sys.modules.get(name) is proxy:
                del sys.modules[name]
