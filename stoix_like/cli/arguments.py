"""Prepares command-line words for Hydra, and reads what it composed.

Hydra starts from an empty configuration, so what it composes is exactly what the user asked for,
on the command line or in files of their own. Defaults, presets and checks are applied afterwards.
"""

import argparse
import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from stoix_like.cli import arguments
from stoix_like.core.errors import UsageError
from stoix_like.core.settings import NAMED_GROUPS, format_value, iter_settings, settings_with
from stoix_like.platform import patches

MAX_NESTING = 8


def for_hydra(word: str, schema: Any, config_dir: str | None = None, sweeping: bool = False) -> str:
    """Adds the `++` that lets Hydra take a key which it has not seen, and quotes what is text.

    `schema` is the command's config with its defaults, which tells which settings are text.
    """
    key, equals, value = word.partition("=")
    key = key.lstrip("+")
    if key == "hydra/launcher" and value != "basic":  # It would not tell us of a job's failure.
        raise UsageError(f"{word} is not supported. For Ray or Slurm, use: stoix-like sweep")
    if key.startswith(("hydra.", "hydra/")):
        return word
    if not equals or key.startswith("~"):
        raise UsageError(f"'{word}' is not of the form KEY=VALUE.")
    if key.count(".") + _depth(value) > MAX_NESTING:
        raise UsageError(f"{key} is nested more than {MAX_NESTING} deep.")
    if config_dir and _names_a_file(Path(config_dir, key), value):
        return f"+{key}={value}"
    texts = settings_with(schema, "text") if schema else {}
    if (
        (key in texts or f"{key}.name" in texts)
        and value != "null"
        and value[:1] not in "'\""
        and not (sweeping and "," in value)
    ):
        value = quoted(value)
    if key == "allow" and not value.startswith("["):
        value = f"[{value}]"
    override = f"++{key}.name={value}" if key in NAMED_GROUPS else f"++{key}={value}"
    try:
        is_sweep = OverridesParser.create().parse_override(override).is_sweep_override()
    except HydraException:
        raise UsageError(
            f"'{word}' cannot be read. Text with symbols needs quotes: \"KEY='TEXT'\"."
        ) from None
    if is_sweep and not sweeping:
        raise UsageError(
            f"{word} has several values: write a list as [{value}], or add --multirun."
        )
    return override


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def alternatives(override: str) -> list[str]:
    """The single overrides that a sweep stands for."""
    parsed = OverridesParser.create().parse_override(override)
    if not parsed.is_discrete_sweep():
        return [override]
    return [f"{parsed.get_key_element()}={value}" for value in parsed.sweep_string_iterator()]


def as_dict(config: Any) -> dict[str, Any]:
    return OmegaConf.to_container(config, resolve=True)  # type: ignore[return-value]


def parse_options(words: Sequence[str], schema: Any = None) -> dict[str, Any]:
    """`KEY=VALUE` words as nested values, in the same grammar as for training."""
    config, prepared = OmegaConf.create(), [for_hydra(word, schema) for word in words]
    for override in OverridesParser.create().parse_overrides(prepared):
        OmegaConf.update(config, override.key_or_group, override.value())
    return as_dict(config)


def _names_a_file(group: Path, value: str) -> bool:
    return group.is_dir() and (
        group.name not in NAMED_GROUPS
        or all((group / f"{x}.yaml").is_file() for x in value.split(","))
    )


def _depth(value: str) -> int:
    depth = deepest = 0
    for bracket in re.findall(r"[][{}()]", value):
        depth += 1 if bracket in "[{(" else -1
        deepest = max(deepest, depth)
    return deepest


def listing(config: Any) -> str:
    rows = [
        (f"{key.removesuffix('.name')}={format_value(value)}", declared.help.replace("`", ""))
        for key, value, declared in iter_settings(config)
    ]
    width = min(34, max(len(word) for word, _ in rows))
    return "\n".join(f"  {word:<{width}}  {help}" for word, help in rows)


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

    @hydra.main(config_path=None, config_name=_EMPTY, version_base="1.3")
    def with_config(config: DictConfig) -> None:
        try:
            task(arguments.as_dict(config))
        except Exception as error:  # Hydra would add a message of its own.
            errors.append(error)

    with patches.for_hydra([*flags, *_QUIET, *asked]):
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
