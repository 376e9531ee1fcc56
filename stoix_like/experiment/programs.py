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

from stoix_like import _IMPORTED_AT_NS
from stoix_like.config import catalogue
from stoix_like.core.settings import settings_with
from stoix_like.experiment.build import Experiment
from stoix_like.platform import compilation, cpu, debugging, hosts
from stoix_like.platform.program_cache import ProgramCache
from stoix_like.runtime.anakin.learner import Anakin

# A file's times come from a coarser clock, and a module is read before it runs.
CLOCK_LAG_NS = 10**8


class Programs:
    """Starts a run's compilations, through the program cache wherever that is safe."""

    def __init__(self, experiment: Experiment) -> None:
        self._cache, folder = None, compilation.local_cache()
        self._options = experiment.runtime.options
        if folder and is_predictable(experiment):
            self._cache = ProgramCache(
                Path(folder, "whole"), experiment.devices, compiler(experiment), sources(experiment)
            )

    def start(
        self, name: str, lower: Callable[[], Lowered], runs_once: bool = False
    ) -> "Future[Compiled]":
        """Loads or compiles the program in the background. `lower` is called only if needed."""
        if self._cache:
            return self._cache.start(name, lower, runs_once, self._options)
        return compilation.start(lower(), runs_once, options=self._options)


def is_predictable(experiment: Experiment) -> bool:
    """Whether `sources` alone decides the run's programs. A user's code might read anything."""
    config, main = experiment.config, getattr(sys.modules["__main__"].__spec__, "name", None)
    system = catalogue.system_name(type(experiment.runtime.system))
    ours = main in (f"systems.{system}", "stoix_like.sweep.worker") and not experiment.user_modules
    simple = isinstance(experiment.runtime, Anakin) and not (experiment.loader or config.init_from)
    here = hosts.count() == 1 and experiment.devices[0].platform == "cpu"
    suite = catalogue.SUITES[experiment.task.spec.suite]
    return ours and simple and here and suite.self_contained and not debugging.is_on()


def compiler(experiment: Experiment) -> str:
    """A text that changes with everything that decides how a traced program is compiled."""
    variables = sorted(x for x in os.environ.items() if x[0].startswith(("XLA_", "PJRT_", "NPROC")))
    versions = (sys.version, jax.__version__, jaxlib.__version__)
    machine = (_processor(), len(cpu.cores()), experiment.devices)
    return repr((versions, machine, variables, jax.config.values, experiment.runtime.options))


def sources(experiment: Experiment) -> str | None:
    """A text that changes with everything that decides what is traced: settings and files.

    It is None if a file has changed since this process began, as it may not be what was loaded.
    """
    stamps = sorted(map(_stamp, set(_files(experiment.task.spec.suite))))
    if max(changed for *_, changed in stamps) > _IMPORTED_AT_NS - CLOCK_LAG_NS:
        return None
    traced = [f"system.{name}" for name in experiment.runtime.system.traced_settings]
    settings = [
        x for x in settings_with(experiment.config, "compiled").items() if x[0] not in traced
    ]
    shapes = (traced, experiment.runtime.population.shape, experiment.runtime.mesh)
    return repr((settings, shapes, stamps))


def _files(suite: str) -> Iterator[str]:
    """Every module that is loaded, ours that are not yet, and the suite's models."""
    for package in ("stoix_like", "stoix_like.envs"):
        yield from map(str, Path(sys.modules[package].__file__ or "").parent.rglob("*.py"))
    for name, module in list(sys.modules.items()):
        if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str):
            yield file
            if name == suite:
                yield from map(str, Path(file).parent.rglob("*.xml"))


def _stamp(file: str) -> tuple[str, int, int, int]:
    """Its name, size, inode and time of change, which unlike the mtime cannot be set back."""
    try:
        facts = os.stat(file)
    except OSError:
        return file, 0, 0, 0
    return file, facts.st_size, facts.st_ino, facts.st_ctime_ns


def _processor() -> list[str]:
    """Its model and instruction sets, since a home folder may be shared between machines."""
    if not (table := Path("/proc/cpuinfo")).exists():
        return [platform.node(), platform.machine()]
    first = table.read_text().partition("\n\n")[0].splitlines()
    return [line for line in first if line.startswith(("model", "flags", "Features", "CPU"))]
