"""`python -m systems.NAME KEY=VALUE ...`, on Hydra."""

import argparse
import dataclasses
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
from stoix_like.cli.arguments import listing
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
    run_and_exit(lambda: run(system, sys.argv[1:]))


def run(system: type[System], words: Sequence[str]) -> None:
    flags, settings = arguments.split(words)
    schema = RunConfig(system=system.Config())
    asked = [
        arguments.for_hydra(word, schema, flags.config_dir, flags.multirun) for word in settings
    ]
    command = [*_program(), *words]
    with arguments.errors_as_usage():
        if flags.help or flags.cfg:
            _show(system, flags, asked)
        elif flags.multirun:
            _multirun(system, flags, asked, command)
        else:
            arguments.hand_over(
                lambda overrides: _train(system, overrides, command, owns_process=True),
                flags.for_hydra,
                asked,
            )


def _train(
    system: type[System], overrides: dict[str, Any], command: list[str], owns_process: bool = False
) -> None:
    if overrides.get("compile_for"):
        from stoix_like.experiment import ahead_of_time

        ahead_of_time.compile_for(system, overrides)
    else:
        train(system, overrides, command, owns_process=owns_process)


def _multirun(
    system: type[System], flags: argparse.Namespace, asked: list[str], command: list[str]
) -> None:
    """Job N lives in `run_dir/N`, unless `run_dir` itself differs from job to job."""
    choices = [arguments.alternatives(override) for override in asked]
    if (count := math.prod(map(len, choices))) > MAX_JOBS:
        raise UsageError(f"--multirun takes at most {MAX_JOBS:,} jobs, not {count:,}.")
    jobs = [arguments.compose(flags, job) for job in itertools.product(*choices)]
    for job in jobs:
        build(
            resolve(system, {**job, "run_dir": None})
        )  # A dry run, so that no job starts in vain.
    folders = {job.get("run_dir") for job in jobs}
    shared = len(folders) == 1
    parent = RunDirectory.at(str(*folders)) if shared and None not in folders else None
    parent = parent or RunDirectory.fresh(f"{layers.name_of(system)}-multirun")
    failures = []

    def task(overrides: dict[str, Any]) -> None:
        folder = parent.path / str(HydraConfig.get().job.num) if shared else overrides["run_dir"]
        try:
            _train(system, {**overrides, "run_dir": str(folder)}, command)
        except RunError as error:  # The other jobs still deserve their turn.
            failures.append(f"{folder}: {error}")

    with parent.claimed(), tempfile.TemporaryDirectory() as scratch:  # For Hydra's own record.
        where = f"hydra.sweep.dir={arguments.quoted(scratch)}"
        arguments.hand_over(task, [*flags.for_hydra, "--multirun"], [where, *asked])
    if failures:
        raise RunError("\n".join([f"{len(failures)} of {len(jobs)} jobs failed.", *failures]))


def _show(system: type[System], flags: argparse.Namespace, asked: list[str]) -> None:
    overrides = arguments.compose(flags, asked)
    if "env" in overrides or "run_dir" in overrides:
        config, origin = resolve(system, overrides).config, "as they would be"
    else:
        config, origin = layers.parse_run(system, overrides), "before a task's presets apply"
    if flags.help:
        suites, networks = ", ".join(catalogue.SUITES), ", ".join(presets.network_names())
        texts = {"command": " ".join(_program()), "origin": origin, "settings": listing(config)}
        print(_USAGE.format(suites=suites, networks=networks, **texts))
    else:
        ConfigStore.instance().store(_RESOLVED, dataclasses.asdict(config))
        own = [override for override in asked if override.lstrip("+~").startswith("hydra")]
        arguments.hand_over(
            print, [*flags.for_hydra, "--cfg", flags.cfg, "--config-name", _RESOLVED], own
        )


def _program() -> list[str]:
    """How the user would start this program again."""
    python = "python" if shutil.which("python") == sys.executable else sys.executable
    if Path(python).is_relative_to(Path.cwd()):
        python = os.path.relpath(python)
    spec = sys.modules["__main__"].__spec__
    return [python, "-m", spec.name] if spec else [python, sys.argv[0]]
