"""`python -m systems.NAME KEY=VALUE ...`, on Hydra."""

import argparse
import contextlib
import dataclasses
import itertools
import math
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigSource
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from stoix_like.cli import overrides
from stoix_like.cli.exit import run_and_exit
from stoix_like.cli.help import listing
from stoix_like.config import catalogue, presets, resolve
from stoix_like.core.errors import RunError, UsageError
from stoix_like.core.system import System
from stoix_like.experiment import cores, plan
from stoix_like.storage.run_directory import RunDirectory

MAX_JOBS = 1000
_EMPTY, _RESOLVED = "stoix_like_empty", "stoix_like_resolved"
# Hydra is to make no folder and no log of its own: the run directory has all of that.
_QUIET = [
    "hydra.run.dir=.",
    "hydra.output_subdir=null",
    "hydra/job_logging=none",
    "hydra/hydra_logging=none",
]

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
    flags, settings = _split(words)
    asked = [overrides.for_hydra(word, flags.config_dir, flags.multirun) for word in settings]
    command = [*_program(), *words]
    ConfigStore.instance().store(_EMPTY, {})
    with _hydra_errors_as_usage():
        if flags.help or flags.cfg:
            _show(system, flags, asked)
        elif flags.multirun:
            _multirun(system, flags, asked, command)
        else:
            _hydra(lambda typed: _train(system, typed, command, alone=True), flags.for_hydra, asked)


def _train(
    system: type[System], typed: dict[str, Any], command: list[str], alone: bool = False
) -> None:
    if typed.get("compile_for"):
        from stoix_like.experiment import slices

        slices.compile_for(system, typed)
        return
    if alone:
        cores.arrange(system, typed)
    plan.configure(system, typed)  # A mistake is told before the slow imports that follow.
    from stoix_like.experiment.training import train

    train(system, typed, command)


def _multirun(
    system: type[System], flags: argparse.Namespace, asked: list[str], command: list[str]
) -> None:
    """Job N lives in `run_dir/N`, unless `run_dir` itself differs from job to job."""
    choices = [overrides.alternatives(override) for override in asked]
    if (count := math.prod(map(len, choices))) > MAX_JOBS:
        raise UsageError(f"--multirun takes at most {MAX_JOBS:,} jobs, not {count:,}.")
    jobs = [_compose(flags, job) for job in itertools.product(*choices)]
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
        _hydra(task, [*flags.for_hydra, "--multirun"], [where, *asked])
    if failures:
        raise RunError("\n".join([f"{len(failures)} of {len(jobs)} jobs failed.", *failures]))


def _show(system: type[System], flags: argparse.Namespace, asked: list[str]) -> None:
    typed = _compose(flags, asked)
    if "env" in typed or "run_dir" in typed:
        resolved = plan.make_plan if typed.get("init_from") else plan.configure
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
        _hydra(print, [*flags.for_hydra, "--cfg", flags.cfg, "--config-name", _RESOLVED], own)


def _compose(flags: argparse.Namespace, asked: Sequence[str]) -> dict[str, Any]:
    composed: list[dict[str, Any]] = []
    _hydra(composed.append, flags.sources, [word for word in asked if "hydra/launcher" not in word])
    return composed[0]


def _hydra(task: Any, flags: list[str], asked: Sequence[str]) -> None:
    """Hands over to `hydra.main`, which reads `sys.argv`, and has it raise instead of exit."""
    errors: list[Exception] = []
    read_header = ConfigSource._get_header_dict

    @hydra.main(config_path=None, config_name=_EMPTY, version_base="1.3")
    def with_config(config: DictConfig) -> None:
        try:
            task(overrides.as_dict(config))
        except Exception as error:  # Hydra would add a message of its own.
            errors.append(error)

    with (
        mock.patch.object(sys, "argv", [sys.argv[0], *flags, *_QUIET, *asked]),
        mock.patch.dict(os.environ, HYDRA_FULL_ERROR="1"),
        # Hydra overlooks `# @package` in a file that was saved with a byte order mark.
        mock.patch.object(
            ConfigSource, "_get_header_dict", lambda text: read_header(text.lstrip("\ufeff"))
        ),
    ):
        with_config()
    if errors:
        raise errors[0]


def _split(words: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """The flags, and the settings. Flags that do not matter here are Hydra's to judge."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--help", "-h", action="store_true")
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--cfg", "-c", choices=["job", "hydra", "all"])
    for name, short in (("dir", "-cd"), ("name", "-cn"), ("path", "-cp")):
        parser.add_argument(f"--config-{name}", short)
    parser.add_argument("--package", "-p")
    parser.add_argument("--info", "-i", nargs="?", const="all")
    try:
        flags, rest = parser.parse_known_args(words)
    except argparse.ArgumentError as error:
        raise UsageError(str(error)) from None
    others = [word for word in rest if word.startswith("-")]
    for word in others:
        if word not in ("--resolve", "--hydra-help", "--version", "--run", "-r"):
            raise UsageError(f"unknown flag '{word}'. Settings are written KEY=VALUE; see --help.")
    flags.config_path = flags.config_path and os.path.abspath(flags.config_path)

    def given(*names: str) -> list[str]:
        values = {name: getattr(flags, name.replace("-", "_")) for name in names}
        return [f"--{name}={value}" for name, value in values.items() if value]

    flags.sources = given("config-dir", "config-name", "config-path")
    flags.for_hydra = flags.sources + given("package", "info") + others
    return flags, [word for word in rest if word not in others]


def _program() -> list[str]:
    """How the user would start this program again."""
    python = "python" if shutil.which("python") == sys.executable else sys.executable
    if Path(python).is_relative_to(Path.cwd()):
        python = os.path.relpath(python)
    spec = sys.modules["__main__"].__spec__
    return [python, "-m", spec.name] if spec else [python, sys.argv[0]]


@contextlib.contextmanager
def _hydra_errors_as_usage() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        cause = str(error).partition("Config search path")[0].partition("full_key")[0]
        raise UsageError(" ".join(cause.split())) from error
