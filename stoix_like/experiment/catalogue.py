"""Finds systems and environments by name. Each is imported only when it is asked for."""

import importlib

import jax
import numpy as np

from stoix_like.core.errors import UsageError, unknown
from stoix_like.core.simulator import Simulator, blank_action
from stoix_like.core.system import System
from stoix_like.experiment.config import EnvConfig

SYSTEMS = {"mpo": "MPO", "vmpo": "VMPO", "spo": "SPO", "ppo": "PPO"}  # Module in `systems`: class.
SUITES = {"gymnax": "gymnax", "brax": "brax", "probe": "stoix-like"}  # Adapter: its distribution.


def find_system(name: str) -> type[System]:
    if name not in SYSTEMS:
        raise unknown("system", name, SYSTEMS)
    return getattr(importlib.import_module(f"systems.{name}"), SYSTEMS[name])


def check_suite(env: str) -> None:
    suite, _, name = env.partition("/")
    if not name:
        example = f"gymnax/{env}" if env and suite.lower() not in SUITES else "gymnax/cartpole"
        raise UsageError(
            f"name a task as env=SUITE/NAME, such as env={example}. Suites: {', '.join(SUITES)}."
        )
    if suite.lower() not in SUITES:
        raise unknown("suite", suite, SUITES)


def make_simulator(config: EnvConfig) -> Simulator:
    check_suite(config.name)
    suite, _, name = config.name.partition("/")
    adapter = importlib.import_module(f"stoix_like.envs.{suite.lower()}")
    try:
        simulator = Simulator(adapter.make(name, config.kwargs), config.precision)
        if config.kwargs:  # Some bad values show only in a step.
            _trace_a_step(simulator)
    except UsageError:
        raise
    except Exception as error:  # The suites raise every kind for a bad argument.
        given = "".join(f" env.kwargs.{key}={value}" for key, value in config.kwargs.items())
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise UsageError(f"env={config.name}{given} cannot be made: {cause}") from error
    if (limit := simulator.spec.time_limit) is not None and limit < 1:
        raise UsageError(f"env.kwargs gives {config.name} a time limit of {limit} steps.")
    return simulator


def _trace_a_step(simulator: Simulator) -> None:
    action, key = blank_action(simulator.spec), np.zeros(2, np.uint32)
    jax.eval_shape(simulator.step, jax.eval_shape(simulator.reset, key)[0], action, key)
