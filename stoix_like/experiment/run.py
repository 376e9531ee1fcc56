"""The last of a run's three stages, and `train`, which goes through all three."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from stoix_like.config.presets import Layer
from stoix_like.core.errors import RunError, UsageError, first_line
from stoix_like.core.settings import settings_with
from stoix_like.core.system import System
from stoix_like.experiment.build import Experiment, build
from stoix_like.experiment.callbacks.base import Callback, RunContext
from stoix_like.experiment.callbacks.console import ConsoleCallback
from stoix_like.experiment.callbacks.curve import CurveCallback
from stoix_like.experiment.callbacks.loggers import loggers_for
from stoix_like.experiment.callbacks.user import UserCallbacks
from stoix_like.experiment.resolve import resolve
from stoix_like.platform import hosts, patches
from stoix_like.platform.signals import Interrupts
from stoix_like.storage.run_directory import RunDirectory


def train(
    system: type[System],
    overrides: Layer,
    command: Sequence[str] = (),
    owns_process: bool = False,
    callbacks: Sequence[Any] = (),
    member: int | None = None,
) -> RunDirectory:
    """Resolves, builds and runs. It starts a run, or resumes the one in its `run_dir`.

    `command` is the command line, for the summary and run.json. `callbacks` are the user's, who are
    told if this run is a `member` of a larger one. The rest is as for `resolve`.

    Raises:
        UsageError: For a mistake in the settings, before anything is written.
        RunError: If the run fails.
        Interrupted: After saving, if a signal comes.
    """
    try:
        with Interrupts().handled(), patches.for_a_run():
            resolved = resolve(system, overrides, owns_process=owns_process)
            experiment = hosts.raise_together(lambda: build(resolved))
            return run(experiment, command, users=UserCallbacks(experiment, callbacks, member))
    except jax.errors.JaxRuntimeError as error:
        if hosts.count() == 1:
            raise
        raise RunError(
            f"process {hosts.index()} cannot go on, most likely as another has died. The same"
            f" command resumes the run. JAX says: {first_line(error)}"
        ) from error


def run(
    experiment: Experiment,
    command: Sequence[str] = (),
    callbacks: Sequence[Callback] = (),
    users: UserCallbacks | None = None,
) -> RunDirectory:
    """Claims the run's folder and trains there, watched by the built-in callbacks and these."""
    from stoix_like.experiment.launch import Launch
    from stoix_like.experiment.sequential import SequentialPopulation

    config, users = experiment.config, users or UserCallbacks(experiment, ())
    _require_same_settings(experiment)
    if experiment.loader:
        experiment.loader.prepare(float(np.max(experiment.runtime.hyperparams.floats["gamma"])))
    label = f"{config.system.name}-{config.env.name.partition('/')[2]}"
    where = config.run_dir or hosts.from_leader(lambda: str(RunDirectory.fresh(label).path))
    directory = RunDirectory.at(where)

    with directory.claimed() as confirm_lock, contextlib.closing(experiment.evaluator):
        context = RunContext(experiment, directory, command, confirm_lock)
        console = ConsoleCallback(context)
        of_leader = [*loggers_for(context, console.on_warning), CurveCallback(context), *callbacks]
        watching = [*((*of_leader, users) if hosts.is_leader() else ()), console]
        if experiment.is_sequential:
            system = type(experiment.runtime.system)
            train_member = functools.partial(train, system, callbacks=users.callbacks)
            SequentialPopulation(context, watching).run(train_member)
        else:
            with Interrupts().handled() as interrupts:
                Launch(context, watching, interrupts).run()
    return directory


def _require_same_settings(experiment: Experiment) -> None:
    shared = settings_with(experiment.config, "per_process", False)
    first, *others = hosts.all_gather_json({key: repr(value) for key, value in shared.items()})
    for process, other in enumerate(others, 1):
        for key in (key for key in first if first[key] != other.get(key)):
            raise UsageError(
                f"process 0 has {key}={first[key]}, but process {process} has {other.get(key)}."
            )
