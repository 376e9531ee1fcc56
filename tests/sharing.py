"""Lets the runs in one test process share their programs, as commands do through the disk.

JAX's own cache spares only the compiler, and tracing is most of what is left of a tiny run.
"""

from stoix_like.core.environment import HostTask
from stoix_like.core.settings import settings_with
from stoix_like.experiment import launch
from stoix_like.experiment.programs import Programs
from stoix_like.platform import patches

MAX_PROGRAMS = 36  # The slow tier makes hundreds, some of them large.
_programs = {}  # From the least recently used to the most.


def shared_programs():
    """Within this block, a run takes its programs from an earlier run like it, if there was one."""
    return patches.attribute_replaced(launch, "Programs", SharedPrograms)


class SharedPrograms(Programs):
    def __init__(self, experiment):
        super().__init__(experiment)
        self._experiment = experiment

    def start(self, name, lower, runs_once=False):
        key = identity(self._experiment, name)
        _programs[key] = _programs.pop(key, None) or super().start(name, lower, runs_once)
        if len(_programs) > MAX_PROGRAMS:
            del _programs[next(iter(_programs))]
        return _programs[key]


def identity(experiment, name):
    """All that decides one program. test_programs.py checks the floats and the loop's settings."""
    runtime, task = experiment.runtime, experiment.task
    traced = [f"system.{setting}" for setting in runtime.system.traced_settings]
    ignored = ("init_from", "allow", "actors.", "eval.max_steps")
    ignored += () if name == "evaluate" else ("eval.",)
    ignored += ("env.kwargs",) if isinstance(task, HostTask) else ()
    settings = [
        (key, value)
        for key, value in settings_with(experiment.config, "compiled").items()
        if key not in traced and not key.startswith(ignored)
    ]
    shapes = (task.spec, runtime.population.shape, experiment.loader and experiment.loader.shapes)
    code = (type(runtime), type(runtime.system), patches._unrolled_threefry)
    return name, code, runtime.mesh, repr((settings, traced, shapes))
