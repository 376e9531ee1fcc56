"""Where a run gets its compiled programs: from the compiler, or from an earlier run like it."""

import os
import platform
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path

import jax
import jaxlib
from jax.stages import Compiled, Lowered

from stoix_like.config import catalogue
from stoix_like.core.settings import walk
from stoix_like.experiment.plan import Plan
from stoix_like.runtime import compilation, cpu, hosts
from stoix_like.runtime.anakin import Anakin
from stoix_like.runtime.program_store import ProgramStore

SUITES = ("gymnax", "brax", "probe")  # Whose tasks read no file from outside their package.
# Settings that are no part of a program. Any other, a new one too, sets programs apart.
OUTSIDE = (
    *("seed", "seeds", "num_seeds", "grid", "total_steps", "anneal_steps", "stop_at_return"),
    *("run_dir", "checkpoint", "log", "eval.every_steps"),
)


class Programs:
    def __init__(self, plan: Plan) -> None:
        self._store, folder = None, compilation.local_cache()
        if folder and is_predictable(plan):
            self._store = ProgramStore(
                Path(folder, "whole"), plan.devices, compiler(plan), sources(plan)
            )

    def start(
        self, name: str, lower: Callable[[], Lowered], runs_once: bool = False
    ) -> "Future[Compiled]":
        if self._store:
            return self._store.start(name, lower, runs_once)
        return compilation.start(lower(), runs_once)


def is_predictable(plan: Plan) -> bool:
    """Whether `sources` decides the programs. A user's code might read anything."""
    config, main = plan.config, getattr(sys.modules["__main__"].__spec__, "name", None)
    system = catalogue.system_name(type(plan.runtime.system))
    ours = main in (f"systems.{system}", "stoix_like.sweep.worker") and not plan.user_modules
    simple = isinstance(plan.runtime, Anakin) and not (plan.loader or config.init_from)
    here = hosts.count() == 1 and plan.devices[0].platform == "cpu"
    return ours and simple and here and plan.task.spec.suite in SUITES


def compiler(plan: Plan) -> str:
    variables = sorted(x for x in os.environ.items() if x[0].startswith(("XLA_", "PJRT_", "NPROC")))
    versions = (sys.version, jax.__version__, jaxlib.__version__)
    return repr(
        (versions, _processor(), len(cpu.cores()), plan.devices, variables, jax.config.values)
    )


def sources(plan: Plan) -> str:
    traced = [f"system.{name}" for name in plan.runtime.system.floats]
    left_out = tuple(f"{key}." for key in (*OUTSIDE, *traced))
    settings = [(key, x) for key, x, _ in walk(plan.config) if not f"{key}.".startswith(left_out)]
    shapes = (traced, plan.runtime.members.shape, plan.runtime.mesh)
    return repr((settings, shapes, sorted(map(_stamp, _files(plan.task.spec.suite)))))


def _files(suite: str) -> Iterator[str]:
    """Every module that is loaded, and the suite's models."""
    for name, module in list(sys.modules.items()):
        if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str):
            yield file
            if name == suite:
                yield from map(str, Path(file).parent.rglob("*.xml"))


def _stamp(file: str) -> tuple[str, int, int]:
    try:
        facts = os.stat(file)
    except OSError:
        return file, 0, 0
    return file, facts.st_size, facts.st_mtime_ns


def _processor() -> list[str]:
    """Its model and instruction sets, since a home folder may be shared between machines."""
    if not (table := Path("/proc/cpuinfo")).exists():
        return [platform.node(), platform.machine()]
    first = table.read_text().partition("\n\n")[0].splitlines()
    return [line for line in first if line.startswith(("model", "flags", "Features", "CPU"))]
