"""Prepares command-line words for Hydra, and reads what it composed.

Hydra starts from an empty configuration, so what it composes is exactly what the user asked for,
on the command line or in files of their own. Defaults, presets and checks are applied afterwards.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import OmegaConf

from stoix_like.core.errors import UsageError
from stoix_like.core.settings import NAMED

# Never read as a number or a list.
TEXT = (
    "run_dir",
    "init_from",
    "log.wandb_project",
    "checkpoint",
    "out",
    "video",
    "bounds",
    "dataset",
)
MAX_NESTING = 8


def for_hydra(word: str, config_dir: str | None = None, sweeping: bool = False) -> str:
    """Adds the `++` that lets Hydra take a key which it has not seen."""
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
    if (
        key in TEXT
        and value != "null"
        and value[:1] not in "'\""
        and not (sweeping and "," in value)
    ):
        value = quoted(value)
    if key == "allow" and not value.startswith("["):
        value = f"[{value}]"
    override = f"++{key}.name={value}" if key in NAMED else f"++{key}={value}"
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


def parse_options(words: Sequence[str]) -> dict[str, Any]:
    """`KEY=VALUE` words as nested values, in the same grammar as for training."""
    config = OmegaConf.create()
    for override in OverridesParser.create().parse_overrides([for_hydra(word) for word in words]):
        OmegaConf.update(config, override.key_or_group, override.value())
    return as_dict(config)


def _names_a_file(group: Path, value: str) -> bool:
    return group.is_dir() and (
        group.name not in NAMED or all((group / f"{x}.yaml").is_file() for x in value.split(","))
    )


def _depth(value: str) -> int:
    depth = deepest = 0
    for bracket in re.findall(r"[][{}()]", value):
        depth += 1 if bracket in "[{(" else -1
        deepest = max(deepest, depth)
    return deepest
