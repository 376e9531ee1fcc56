"""Finds systems and tasks by name. Each is imported only when it is asked for."""

import dataclasses
import importlib
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np

from stoix_like.config.schema import EnvConfig
from stoix_like.core import curriculum, task_metrics, user_code
from stoix_like.core.actions import dummy_action
from stoix_like.core.environment import HostTask
from stoix_like.core.errors import RunError, UsageError, first_line, require_extra, unknown
from stoix_like.core.randomisation import Randomiser
from stoix_like.core.settings import flatten_keys
from stoix_like.core.simulator import Simulator
from stoix_like.core.suite import Suite
from stoix_like.core.system import System
from stoix_like.envs import registry

Task: TypeAlias = Simulator | HostTask

SYSTEMS = {"mpo": "MPO", "vmpo": "VMPO", "spo": "SPO", "ppo": "PPO"}  # Module in `systems`: class.
SUITES: dict[str, Suite] = registry.SUITES


def find_system(name: str) -> type[System]:
    """The class of one of our systems, or of a user's that is named as MODULE:CLASS."""
    if ":" in name:
        found = user_code.find(name)
        if not (isinstance(found, type) and issubclass(found, System)):
            raise UsageError(f"{name} is not a system.")
        return found
    if name not in SYSTEMS:
        raise unknown("system", name, SYSTEMS)
    return getattr(importlib.import_module(f"systems.{name}"), SYSTEMS[name])


def system_name(system: type[System]) -> str:
    """The name under which `find_system` finds this class."""
    ours = {f"systems.{name}:{attribute}": name for name, attribute in SYSTEMS.items()}
    return ours.get(name := user_code.name_of(system), name)


def suite_of(env: str) -> Suite:
    """The suite of a task that is named as SUITE/NAME."""
    suite, _, name = env.partition("/")
    if not name:
        example = f"gymnax/{env}" if env and suite.lower() not in SUITES else "gymnax/cartpole"
        raise UsageError(
            f"name a task as env=SUITE/NAME, such as env={example}. Suites: {', '.join(SUITES)}."
        )
    if suite.lower() not in SUITES:
        raise unknown("suite", suite, SUITES)
    return SUITES[suite.lower()]


def code_of(env: str) -> str:
    """The NAME in SUITE/NAME. If it has a colon, it names a module to import."""
    return env.partition("/")[2]


def make_task(config: EnvConfig) -> Task:
    """Makes the task, and turns whatever its suite raises into a `UsageError`."""
    suite, name = suite_of(config.name), code_of(config.name)
    try:
        made = suite.adapter.make(name, config.kwargs)
        metrics = task_metrics.checked({**made.spec.metrics, **dict(flatten_keys(config.metrics))})
        success = config.success or made.spec.success
        spec = dataclasses.replace(made.spec, metrics=metrics, success=success)
        schedule, randomiser = _schedule(config, made), _randomiser(config, made)
        if isinstance(made, HostTask):
            task: Task = dataclasses.replace(made, spec=spec, schedule=schedule)
        else:
            task = Simulator(made, config.precision, spec, schedule, randomiser)
            if config.kwargs or config.metrics or schedule or randomiser or ":" in name:
                _trace_a_step(task)  # Some mistakes show only there.
    except (UsageError, RunError):
        raise
    except Exception as error:  # The suites raise every kind for a bad argument.
        given = "".join(f" env.kwargs.{key}={value}" for key, value in config.kwargs.items())
        raise UsageError(f"env={config.name}{given} cannot be made: {first_line(error)}") from error
    if (limit := task.spec.time_limit) is not None and limit < 1:
        raise UsageError(f"env.kwargs gives {config.name} a time limit of {limit} steps.")
    if isinstance(task, HostTask):
        return dataclasses.replace(task, max_instances=config.max_instances)
    if config.max_instances:
        raise UsageError(f"env.max_instances cannot apply: {config.name} is written in JAX.")
    return task


def _schedule(config: EnvConfig, made: Any) -> curriculum.Schedule:
    schedule = curriculum.parsed(config.schedule)
    takes = made.takes_options if isinstance(made, HostTask) else hasattr(made, "with_options")
    if schedule and not takes:
        raise UsageError(
            f"env.schedule cannot apply to {config.name}. It is for Gymnasium, gymnax and your own"
            " stoix_like.Environment."
        )
    return schedule


def _randomiser(config: EnvConfig, made: Any) -> Randomiser | None:
    if (name := config.randomiser) is None:
        return None
    if not hasattr(made, "with_model"):
        raise UsageError(
            f"env.randomise needs a task of Brax, Playground or gymnax, and {config.name} is not"
            " one. Draw its physics in its own reset."
        )
    if ":" in name:
        return user_code.find(name)
    if name != "true":
        raise UsageError(f"env.randomise must be true, false or MODULE:FUNCTION, not '{name}'.")
    if (own := getattr(made, "randomiser", None)) is None:
        raise UsageError(
            f"{config.name} comes with no randomiser. Name yours: env.randomise=MODULE:FUNCTION."
        )
    return own


def task_cache() -> Callable[[EnvConfig], Task]:
    """A `make_task` that makes each task only once."""
    made: dict[str, Task] = {}

    def make(config: EnvConfig) -> Task:
        if (key := repr(config)) not in made:
            made[key] = make_task(config)
        return made[key]

    return make


def minari_adapter(asked: str) -> Any:
    """The module that reads and writes datasets. `asked` is what needs it, for the error."""
    for module in ("minari", "h5py"):
        require_extra("minari", module, asked)
    return importlib.import_module("stoix_like.envs.minari")


def _trace_a_step(simulator: Simulator) -> None:
    action, key = dummy_action(simulator.spec.actions), np.zeros(2, np.uint32)
    jax.eval_shape(simulator.step, jax.eval_shape(simulator.reset, key)[0], action, key)
