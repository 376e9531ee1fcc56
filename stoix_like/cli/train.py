"""The training command, `python -m systems.NAME KEY=VALUE ...`, which is built on Hydra."""

import argparse
import dataclasses
import functools
import itertools
import math
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig

from stoix_like.cli import arguments
from stoix_like.cli.exit import run_and_exit
from stoix_like.config import catalogue, layers, presets
from stoix_like.config.schema import RunConfig
from stoix_like.core.errors import RunError, UsageError
from stoix_like.core.system import System
from stoix_like.experiment.build import build
from stoix_like.experiment.resolve import resolve
from stoix_like.experiment.run import train
from stoix_like.storage.run_directory import RunDirectory

MAX_JOBS = 1000
_RESOLVED = "stoix_like_resolved"

_USAGE = """\
Usage: {command} env=SUITE/NAME [KEY=VALUE ...]

Suites: {suites}. Networks: {networks}.
The same command with the same run_dir resumes. Settings, {origin}:

{settings}

Hydra's flags: --cfg job prints the resolved settings, --multirun sweeps over KEY=A,B, and
--config-dir DIR adds files of your own. For the rest: --hydra-help."""


def main(system: type[System]) -> NoReturn:
    """Trains `system` with this process's arguments, and exits."""
    run_and_exit(lambda: run(system, sys.argv[1:]))


def run(system: type[System], words: Sequence[str]) -> None:
    """Trains once, runs a `--multirun` or prints the settings, as the arguments `words` ask."""
    flags = arguments.parse_command(words, RunConfig(system=system.Config()))
    command = [*_program(), *words]
    with arguments.errors_as_usage():
        if flags.help or flags.cfg:
            _show(system, flags)
        elif flags.multirun:
            _multirun(system, flags, command)
        else:
            task = functools.partial(_train, system, command, owns_process=True)
            arguments.call_hydra(task, flags.for_hydra, flags.overrides)


def _train(system: type[System], command: list[str], overrides: dict, owns_process: bool) -> None:
    if overrides.get("compile_for"):
        from stoix_like.experiment import ahead_of_time

        ahead_of_time.compile_for(system, overrides)
    else:
        train(system, overrides, command, owns_process=owns_process)


def _multirun(system: type[System], flags: argparse.Namespace, command: list[str]) -> None:
    """Trains the jobs in turn. Job N goes in `run_dir/N`, unless `run_dir` itself varies."""
    choices = [arguments.alternatives(override) for override in flags.overrides]
    if (count := math.prod(map(len, choices))) > MAX_JOBS:
        raise UsageError(f"--multirun takes at most {MAX_JOBS:,} jobs, not {count:,}.")
    jobs = [arguments.compose(flags, job) for job in itertools.product(*choices)]
    for job in jobs:  # Checks every job's settings before the first one trains.
        build(resolve(system, {**job, "run_dir": None}))
    folders = {job.get("run_dir") for job in jobs}
    shared = len(folders) == 1
    parent = RunDirectory.at(str(*folders)) if shared and None not in folders else None
    parent = parent or RunDirectory.fresh(f"{layers.name_of(system)}-multirun")
    failures = []

    def task(overrides: dict[str, Any]) -> None:
        folder = parent.path / str(HydraConfig.get().job.num) if shared else overrides["run_dir"]
        try:
            _train(system, command, {**overrides, "run_dir": str(folder)}, owns_process=False)
        except RunError as error:  # One job's failure does not stop the others.
            failures.append(f"{folder}: {error}")

    with parent.claimed(), tempfile.TemporaryDirectory() as scratch:  # For Hydra's own record.
        where = f"hydra.sweep.dir={arguments.quoted(scratch)}"
        arguments.call_hydra(task, [*flags.for_hydra, "--multirun"], [where, *flags.overrides])
    if failures:
        raise RunError("\n".join([f"{len(failures)} of {len(jobs)} jobs failed.", *failures]))


def _show(system: type[System], flags: argparse.Namespace) -> None:
    """Prints the settings for `--help` or `--cfg`, resolved if a task or a run is named."""
    overrides = arguments.compose(flags, flags.overrides)
    if "env" in overrides or "run_dir" in overrides:
        resolved = resolve(system, overrides)  # Only a built network shows if `init_from` fits.
        config, origin = (
            (build(resolved) if resolved.source else resolved).config,
            "as they would be",
        )
    else:
        config, origin = layers.parse_run(system, overrides), "before a task's presets apply"
    if flags.help:
        suites, networks = ", ".join(catalogue.SUITES), ", ".join(presets.network_names())
        texts = {"command": " ".join(_program()), "settings": arguments.listing(config)}
        print(_USAGE.format(suites=suites, networks=networks, origin=origin, **texts))
    else:
        ConfigStore.instance().store(_RESOLVED, dataclasses.asdict(config))
        own = [word for word in flags.overrides if word.lstrip("+~").startswith("hydra")]
        showing = [*flags.for_hydra, "--cfg", flags.cfg, "--config-name", _RESOLVED]
        arguments.call_hydra(print, showing, own)


def _program() -> list[str]:
    """The words with which the user would start this program again."""
    python = "python" if shutil.which("python") == sys.executable else sys.executable
    if Path(python).is_relative_to(Path.cwd()):
        python = os.path.relpath(python)
    spec = sys.modules["__main__"].__spec__
    return [python, "-m", spec.name] if spec else [python, sys.argv[0]]
