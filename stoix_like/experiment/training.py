"""A run from its settings to its folder, which it claims before anything is written."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax

from stoix_like.config.presets import Layer
from stoix_like.core.errors import RunError, UsageError, first_line
from stoix_like.core.settings import walk
from stoix_like.core.system import System
from stoix_like.experiment.configuring import configure
from stoix_like.experiment.launch import Launch
from stoix_like.experiment.plan import Plan, make_plan
from stoix_like.experiment.series import Series
from stoix_like.runtime import hosts
from stoix_like.runtime.interrupts import Interrupts
from stoix_like.storage import trees
from stoix_like.storage.run_directory import RunDirectory


def train(
    system: type[System],
    typed: Layer,
    command: Sequence[str] = (),
    devices: Sequence[Any] | None = None,
) -> RunDirectory:
    """Starts or resumes a run. Raises `UsageError`, `RunError` or `Interrupted`."""
    configure(system, typed, devices)  # Which joins a cluster.
    try:
        with Interrupts().handled() as interrupts, trees.quiet():
            plan = hosts.agreed(lambda: make_plan(system, typed, devices))
            _require_same_settings(plan)
            if plan.loader:
                plan.loader.prepare()
            directory = _directory(plan)
            with directory.claimed() as confirm_lock, contextlib.closing(plan.evaluator):
                if plan.one_by_one:
                    Series(plan, directory, command).run(lambda x: train(system, x, (), devices))
                else:
                    Launch(plan, directory, command, interrupts, confirm_lock).run()
    except jax.errors.JaxRuntimeError as error:
        if hosts.count() == 1:
            raise
        raise RunError(
            f"process {hosts.index()} cannot go on, most likely as another has died. The same"
            f" command resumes the run. JAX says: {first_line(error)}"
        ) from error
    return directory


def _directory(plan: Plan) -> RunDirectory:
    config = plan.config
    label = f"{config.system.name}-{config.env.name.partition('/')[2]}"
    where = config.run_dir or hosts.from_leader(lambda: str(RunDirectory.fresh(label).path))
    return RunDirectory.at(where)


def _require_same_settings(plan: Plan) -> None:
    local = ("cluster.", "run_dir")  # A shared folder may be mounted under several names.
    own = {key: repr(value) for key, value, _ in walk(plan.config) if not key.startswith(local)}
    first, *others = hosts.gathered(own)
    for process, other in enumerate(others, 1):
        for key in (key for key in first if first[key] != other.get(key)):
            raise UsageError(
                f"process 0 has {key}={first[key]}, but process {process} has {other.get(key)}."
            )
