"""Hands the training command's flags and overrides to Hydra, which composes what was typed."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigSource
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from stoix_like.cli import overrides
from stoix_like.core.errors import UsageError

_EMPTY = "stoix_like_empty"


# Hydra is to make no folder and no log of its own: the run directory has all of that.
_QUIET = [
    "hydra.run.dir=.",
    "hydra.output_subdir=null",
    "hydra/job_logging=none",
    "hydra/hydra_logging=none",
]


def split(words: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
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


def compose(flags: argparse.Namespace, asked: Sequence[str]) -> dict[str, Any]:
    composed: list[dict[str, Any]] = []
    hand_over(composed.append, flags.sources, asked)
    return composed[0]


def hand_over(task: Any, flags: list[str], asked: Sequence[str]) -> None:
    """Hands over to `hydra.main`, which reads `sys.argv`, and has it raise instead of exit."""
    errors: list[Exception] = []
    ConfigStore.instance().store(_EMPTY, {})
    read_header = ConfigSource._get_header_dict  # noqa: SLF001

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


@contextlib.contextmanager
def errors_as_usage() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        cause = str(error).partition("Config search path")[0].partition("full_key")[0]
        raise UsageError(" ".join(cause.split())) from error
