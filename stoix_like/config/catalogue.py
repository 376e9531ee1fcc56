"""Finds systems and tasks by name. Each is imported only when it is asked for."""

import importlib
from typing import Any, TypeAlias

import jax
import numpy as np

from stoix_like.config.schema import EnvConfig
from stoix_like.core import user_code
from stoix_like.core.encoding import blank_action
from stoix_like.core.environment import HostTask
from stoix_like.core.errors import RunError, UsageError, first_line, require_extra, unknown
from stoix_like.core.simulator import Simulator
from stoix_like.core.system import System

Task: TypeAlias = Simulator | HostTask

SYSTEMS = {"mpo": "MPO", "vmpo": "VMPO", "spo": "SPO", "ppo": "PPO"}  # Module in `systems`: class.
SUITES = ("gymnax", "brax", "gymnasium", "playground", "python", "probe")  # Modules in `envs`.
JAX_SUITES = ("gymnax", "brax", "playground", "probe")


def find_system(name: str) -> type[System]:
    """One of ours, or a user's as MODULE:CLASS."""
    if ":" in name:
        found = user_code.find(name)
        if not (isinstance(found, type) and issubclass(found, System)):
            raise UsageError(f"{name} is not a system.")
        return found
    if name not in SYSTEMS:
        raise unknown("system", name, SYSTEMS)
    return getattr(importlib.import_module(f"systems.{name}"), SYSTEMS[name])


def system_name(system: type[System]) -> str:
    """The inverse of `find_system`."""
    ours = {f"systems.{name}:{attribute}": name for name, attribute in SYSTEMS.items()}
    return ours.get(name := user_code.name_of(system), name)


def check_suite(env: str) -> None:
    suite, _, name = env.partition("/")
    if not name:
        example = f"gymnax/{env}" if env and suite.lower() not in SUITES else "gymnax/cartpole"
        raise UsageError(
            f"name a task as env=SUITE/NAME, such as env={example}. Suites: {', '.join(SUITES)}."
        )
    if suite.lower() not in SUITES:
        raise unknown("suite", suite, SUITES)


def code_of(env: str) -> str:
    """The part of a task's id that, if it has a colon, names a module to import."""
    return env.partition("/")[2]


def make_task(config: EnvConfig) -> Task:
    check_suite(config.name)
    suite, _, name = config.name.partition("/")
    try:
        made = importlib.import_module(f"stoix_like.envs.{suite.lower()}").make(name, config.kwargs)
        task = made if isinstance(made, HostTask) else Simulator(made, config.precision)
        if isinstance(task, Simulator) and (config.kwargs or ":" in name):
            _trace_a_step(task)  # Some mistakes show only there.
    except (UsageError, RunError):
        raise
    except Exception as error:  # The suites raise every kind for a bad argument.
        given = "".join(f" env.kwargs.{key}={value}" for key, value in config.kwargs.items())
        raise UsageError(f"env={config.name}{given} cannot be made: {first_line(error)}") from error
    if (limit := task.spec.time_limit) is not None and limit < 1:
        raise UsageError(f"env.kwargs gives {config.name} a time limit of {limit} steps.")
    return task


def minari_adapter(asked: str) -> Any:
    for module in ("minari", "h5py"):
        require_extra("minari", module, asked)
    return importlib.import_module("stoix_like.envs.minari")


def _trace_a_step(simulator: Simulator) -> None:
    action, key = blank_action(simulator.spec), np.zeros(2, np.uint32)
    jax.eval_shape(simulator.step, jax.eval_shape(simulator.reset, key)[0], action, key)
