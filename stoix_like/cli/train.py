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

from stoix_like.cli import composing, overrides
from stoix_like.cli.exit import run_and_exit
from stoix_like.cli.help import listing
from stoix_like.config import catalogue, presets, resolve
from stoix_like.core.errors import RunError, UsageError
from stoix_like.core.system import System
from stoix_like.experiment import cores, plan
from stoix_like.experiment.configuring import configure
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
    flags, settings = composing.split(words)
    asked = [overrides.for_hydra(word, flags.config_dir, flags.multirun) for word in settings]
    command = [*_program(), *words]
    with composing.errors_as_usage():
        if flags.help or flags.cfg:
            _show(system, flags, asked)
        elif flags.multirun:
            _multirun(system, flags, asked, command)
        else:
            composing.hand_over(
                lambda typed: _train(system, typed, command, alone=True), flags.for_hydra, asked
            )


def _train(
    system: type[System], typed: dict[str, Any], command: list[str], alone: bool = False
) -> None:
    if typed.get("compile_for"):
        from stoix_like.experiment import slices

        slices.compile_for(system, typed)
        return
    if alone:
        cores.arrange(system, typed)
    configure(system, typed)  # A mistake is told before the slow imports that follow.
    from stoix_like.experiment.training import train

    train(system, typed, command)


def _multirun(
    system: type[System], flags: argparse.Namespace, asked: list[str], command: list[str]
) -> None:
    """Job N lives in `run_dir/N`, unless `run_dir` itself differs from job to job."""
    choices = [overrides.alternatives(override) for override in asked]
    if (count := math.prod(map(len, choices))) > MAX_JOBS:
        raise UsageError(f"--multirun takes at most {MAX_JOBS:,} jobs, not {count:,}.")
    jobs = [composing.compose(flags, job) for job in itertools.product(*choices)]
    for job in jobs:
        plan.make_plan(system, {**job, "run_dir": None})
    folders = {job.get("run_dir") for job in jobs}
    shared = len(folders) == 1
    parent = RunDirectory.at(str(*folders)) if shared and None not in folders else None
    parent = parent or RunDirectory.fresh(f"{resolve.name_of(system)}-multirun")
    failures = []

    def task(typed: dict[str, Any]) -> None:
        folder = parent.path / str(HydraConfig.get().job.num) if shared else typed["run_dir"]
        try:
            _train(system, {**typed, "run_dir": str(folder)}, command)
        except RunError as error:  # The other jobs still deserve their turn.
            failures.append(f"{folder}: {error}")

    with parent.claimed(), tempfile.TemporaryDirectory() as scratch:  # For Hydra's own record.
        where = f"hydra.sweep.dir={overrides.quoted(scratch)}"
        composing.hand_over(task, [*flags.for_hydra, "--multirun"], [where, *asked])
    if failures:
        raise RunError("\n".join([f"{len(failures)} of {len(jobs)} jobs failed.", *failures]))


def _show(system: type[System], flags: argparse.Namespace, asked: list[str]) -> None:
    typed = composing.compose(flags, asked)
    if "env" in typed or "run_dir" in typed:
        resolved = plan.make_plan if typed.get("init_from") else configure
        config, origin = resolved(system, typed).config, "as they would be"
    else:
        config, origin = resolve.parse_run(system, typed), "before a task's presets apply"
    if flags.help:
        suites, networks = ", ".join(catalogue.SUITES), ", ".join(presets.network_names())
        texts = {"command": " ".join(_program()), "origin": origin, "settings": listing(config)}
        print(_USAGE.format(suites=suites, networks=networks, **texts))
    else:
        ConfigStore.instance().store(_RESOLVED, dataclasses.asdict(config))
        own = [override for override in asked if override.lstrip("+~").startswith("hydra")]
        composing.hand_over(
            print, [*flags.for_hydra, "--cfg", flags.cfg, "--config-name", _RESOLVED], own
        )


def _program() -> list[str]:
    """How the user would start this program again."""
    python = "python" if shutil.which("python") == sys.executable else sys.executable
    if Path(python).is_relative_to(Path.cwd()):
        python = os.path.relpath(python)
    spec = sys.modules["__main__"].__spec__
    return [python, "-m", spec.name] if spec else [python, sys.argv[0]]
