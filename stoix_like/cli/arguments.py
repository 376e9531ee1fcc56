"""Parses the command line with Hydra's grammar, and lists the settings for `--help`.

Hydra starts from an empty configuration, so what it composes is exactly what the user asked for, on
the command line or in files of their own. Defaults, presets and checks are applied afterwards.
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

from stoix_like.core.errors import UsageError
from stoix_like.core.settings import NAMED_GROUPS, format_value, iter_settings, settings_with
from stoix_like.platform import patches

MAX_NESTING = 8
_EMPTY = "stoix_like_empty"  # The name of the empty config from which Hydra starts.
# Hydra must make no folder and no log of its own, since the run directory has all of that.
_NO_FOLDER = ["hydra.run.dir=.", "hydra.output_subdir=null"]
_NO_LOGS = ["hydra/job_logging=none", "hydra/hydra_logging=none"]


def parse_command(words: Sequence[str], schema: Any) -> argparse.Namespace:
    """Parses the training command, whose config with its defaults is `schema`.

    Returns:
        The flags by name, and three lists to give to Hydra: `overrides` has the settings, `sources`
            the flags that locate config files, and `for_hydra` those and the other flags that Hydra
            handles itself.
    """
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
    settings = (word for word in rest if word not in others)
    flags.overrides = [for_hydra(x, schema, flags.config_dir, flags.multirun) for x in settings]
    return flags


def parse_options(words: Sequence[str], schema: Any = None) -> dict[str, Any]:
    """Parses a verb's `KEY=VALUE` words into nested values, in the same grammar as for training."""
    config, prepared = OmegaConf.create(), [for_hydra(word, schema) for word in words]
    for override in OverridesParser.create().parse_overrides(prepared):
        OmegaConf.update(config, override.key_or_group, override.value())
    return _as_dict(config)


def listing(config: Any) -> str:
    """The settings for `--help`: a line for each, with its value and its help text."""
    rows = [
        (f"{key.removesuffix('.name')}={format_value(value)}", declared.help.replace("`", ""))
        for key, value, declared in iter_settings(config)
    ]
    width = min(34, max(len(word) for word, _ in rows))
    return "\n".join(f"  {word:<{width}}  {help}" for word, help in rows)


def for_hydra(word: str, schema: Any, config_dir: str | None = None, sweeping: bool = False) -> str:
    """Rewrites `KEY=VALUE` for Hydra, adding `++` so that it takes a new key, and quoting text.

    Args:
        word: What the user typed.
        schema: The command's config with its defaults, which tells which settings are text.
        config_dir: The user's folder of config groups, in which the value may name a file.
        sweeping: Whether this is a `--multirun`, in which commas separate alternatives.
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
    already_syntax = value == "null" or value[:1] in "'\"" or (sweeping and "," in value)
    if (key in texts or f"{key}.name" in texts) and not already_syntax:
        value = quoted(value)
    if key == "allow" and not value.startswith("["):
        value = f"[{value}]"
    override = f"++{key}.name={value}" if key in NAMED_GROUPS else f"++{key}={value}"
    try:
        is_sweep = OverridesParser.create().parse_override(override).is_sweep_override()
    except HydraException:
        advice = "Text with symbols needs quotes: \"KEY='TEXT'\"."
        raise UsageError(f"'{word}' cannot be read. {advice}") from None
    if is_sweep and not sweeping:
        advice = f"write a list as [{value}], or add --multirun."
        raise UsageError(f"{word} has several values: {advice}")
    return override


def quoted(text: str) -> str:
    """Quotes text so that Hydra reads it literally."""
    return QuotedString(text, Quote.single).with_quotes()


def alternatives(override: str) -> list[str]:
    """Expands an override of a multirun, such as `KEY=A,B`, into one override for each value."""
    parsed = OverridesParser.create().parse_override(override)
    if not parsed.is_discrete_sweep():
        return [override]
    return [f"{parsed.get_key_element()}={value}" for value in parsed.sweep_string_iterator()]


def _as_dict(config: Any) -> dict[str, Any]:
    return OmegaConf.to_container(config, resolve=True)  # type: ignore[return-value]


def compose(flags: argparse.Namespace, overrides: Sequence[str]) -> dict[str, Any]:
    """The nested values that Hydra composes from these overrides and the user's config files."""
    composed: list[dict[str, Any]] = []
    call_hydra(composed.append, flags.sources, overrides)
    return composed[0]


def call_hydra(task: Any, flags: list[str], overrides: Sequence[str]) -> None:
    """Has `hydra.main` call `task` with each job's values, and raise errors instead of exiting."""
    errors: list[Exception] = []
    ConfigStore.instance().store(_EMPTY, {})

    @hydra.main(config_path=None, config_name=_EMPTY, version_base="1.3")
    def with_config(config: DictConfig) -> None:
        try:
            task(_as_dict(config))
        except Exception as error:  # Hydra would add a message of its own.
            errors.append(error)

    with patches.for_hydra([*flags, *_NO_FOLDER, *_NO_LOGS, *overrides]):
        with_config()
    if errors:
        raise errors[0]


@contextlib.contextmanager
def errors_as_usage() -> Iterator[None]:
    """Turns the errors of Hydra, OmegaConf and YAML into a one-line `UsageError`."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        cause = str(error).partition("Config search path")[0].partition("full_key")[0]
        raise UsageError(" ".join(cause.split())) from error


def _names_a_file(group: Path, value: str) -> bool:
    """Whether the value chooses a file of the user's config group, rather than sets a key."""
    paths = (group / f"{name}.yaml" for name in value.split(","))
    return group.is_dir() and (group.name not in NAMED_GROUPS or all(x.is_file() for x in paths))


def _depth(value: str) -> int:
    """How deeply the brackets in a value are nested."""
    depth = deepest = 0
    for bracket in re.findall(r"[][{}()]", value):
        depth += 1 if bracket in "[{(" else -1
        deepest = max(deepest, depth)
    return deepest
