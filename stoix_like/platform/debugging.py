"""Makes JAX's own aids, `JAX_DISABLE_JIT` and `JAX_DEBUG_NANS`, work on programs compiled ahead."""

import contextlib
import os
import pathlib
import sysconfig
import tempfile
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from stoix_like.core.collectives import is_eager
from stoix_like.core.errors import Diverged, first_line
from stoix_like.core.types import Tree

MAX_FRAMES = 4  # In the message about a NaN.
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "chex")


def checks_nans() -> bool:
    """Whether `JAX_DEBUG_NANS` is on."""
    return bool(jax.config.values["jax_debug_nans"])


def is_on() -> bool:
    """Whether either aid is on. A run then has a single device, so that its values can be seen."""
    return is_eager() or checks_nans()


class Eager:
    """Stands in for a program at each of its stages, and only ever calls its function."""

    def __init__(self, function: Callable) -> None:
        self._function = function

    def __call__(self, *arguments: Tree) -> Tree:
        # A NaN that is masked afterwards does no harm. `locating_nans` finds those that do.
        with jax.debug_nans(False):
            return self._function(*arguments)

    def lower(self) -> "Eager":
        """There is nothing to lower."""
        return self

    def compile(self, options: object = None) -> "Eager":
        """There is nothing to compile."""
        return self


def traced(jitted: Any, *abstract: Tree) -> Any:
    """The jitted function traced for these arguments, or with `JAX_DISABLE_JIT` an `Eager`."""
    return Eager(jitted) if is_eager() else jitted.trace(*abstract)


def locating_nans(program: Callable, jitted: Callable[[], Callable]) -> Callable:
    """`program`, which with `JAX_DEBUG_NANS` runs `jitted()` again if its metrics have a NaN.

    That goes one operation at a time, which is slow, and raises `Diverged` with the line at fault.
    """

    def run(*arguments: Tree) -> Tree:
        with jax.debug_nans(False):
            kept = jax.tree.map(lambda x: x.copy() if isinstance(x, jax.Array) else x, arguments)
            result = program(*arguments)
        if np.isnan(result[1].values).any():
            try:
                # Once a block has turned the check off, JAX's global flag misses cached operations.
                with jax.disable_jit(), jax.debug_nans(True):
                    jitted()(*kept)
            except FloatingPointError as error:
                raise Diverged(f"{first_line(error)}, at\n{_place(error)}") from error
        return result

    return run if checks_nans() else program


def _place(error: BaseException) -> str:
    """The last frames outside the libraries. For a gradient they are those of its forward pass."""
    cause = error.__cause__
    if cause and type(cause).__name__ == "JaxStackTraceBeforeTransformation":
        error = cause
    standard = pathlib.Path(sysconfig.get_path("stdlib"))

    def is_shown(file: pathlib.Path) -> bool:
        return file.parent != standard and not any(x in file.parts[-6:] for x in _LIBRARIES)

    frames = traceback.extract_tb(error.__traceback__)
    shown = [frame for frame in frames if is_shown(pathlib.Path(frame.filename))]
    return "".join(traceback.format_list(shown[-MAX_FRAMES:])).rstrip()


@contextlib.contextmanager
def profiled(keep: Callable[[str, bytes], None]) -> Iterator[None]:
    """Profiles the block, and gives `keep` the name and the contents of each file of the trace."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # Every Python call would slow the actors, and bury the rest.
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            yield
        for file in pathlib.Path(folder).rglob("*.*.*"):  # HOST.xplane.pb and HOST.trace.json.gz
            keep("run." + file.name.removeprefix(f"{os.uname().nodename}."), file.read_bytes())
