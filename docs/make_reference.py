"""Writes reference.md from the dataclasses that declare the settings: make reference"""

import importlib
import typing
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from stoix_like.cli.tools import VERBS
from stoix_like.config import catalogue, layers
from stoix_like.core.settings import declared_type, format_value, iter_settings
from stoix_like.sweep.settings import Rule, Variant

PAGE = Path(__file__).with_name("reference.md")
_OPENING = """\
# Reference of settings

This page lists every key of every command, with its default before [presets](settings.md#presets)
apply. `make reference` writes it from the code. Python has [its own reference](api.md).
"""
# By the first part of a key: a heading, and where to read more.
_GROUPS = {
    "": ("The run", "See [runs](runs.md) and [populations](populations.md)."),
    "env": ("The task", "See [the suites](settings.md#the-task)."),
    "network": ("The network", "See [the named networks](settings.md#the-network)."),
    "eval": ("Evaluation", "A run always ends with an evaluation."),
    "checkpoint": ("Checkpoints", "A run always ends with [a checkpoint](runs.md#checkpoints)."),
    "log": ("Logs", "The two loggers need the extras `tensorboard` and `wandb`."),
    "dataset": ("The dataset", "For MPO on [recorded episodes](datasets.md)."),
    "actors": ("Actors", "For [tasks that are not written in JAX](gymnasium.md)."),
    "cluster": ("The cluster", "For [several hosts](hosts.md). These are not saved with a run."),
}
_HEAD = ("Key", "Default", "Values", "Meaning")


def page() -> str:
    runs = {name: layers.parse_run(catalogue.find_system(name)) for name in catalogue.SYSTEMS}
    common = [row for row in _rows(runs["mpo"]) if not row[0].startswith("`system")]
    sections = [_OPENING, _systems(runs)]
    for prefix, (heading, about) in _GROUPS.items():
        rows = (row for row in common if _group_of(row[0]) == prefix)
        sections.insert(len(sections) if prefix else 1, _section(heading, about, _HEAD, rows))
    for verb, about in VERBS.items():
        module = importlib.import_module(f"stoix_like.cli.verbs.{verb}")
        usage = f"`stoix-like {verb} {module.PATHS}`. {about} `json=true` prints one JSON object."
        sections.append(_section(verb, usage, _HEAD, _rows(module.Options())))
    sections.append(_section("A sweep's rule", "An item of `rules`.", _HEAD, _rows(Rule())))
    about = "An entry of `variants`, under the name of its column."
    sections.append(_section("A sweep's variant", about, _HEAD, _rows(Variant())))
    return "\n".join(sections)


def _systems(runs: Mapping[str, Any]) -> str:
    """One table, with a column of defaults for each system."""
    defaults: dict[tuple[str, str, str], dict[str, str]] = {}
    for name, config in runs.items():
        for key, default, values, meaning in _rows(config):
            if key.startswith("`system."):
                defaults.setdefault((key, values, meaning), {})[name] = default
    rows = (
        (key, *(own.get(name, "") for name in runs), values, meaning)
        for (key, values, meaning), own in defaults.items()
    )
    head = ("Key", *(f"[{name}]({name}.md)" for name in runs), *_HEAD[2:])
    return _section(
        "The system", "An empty cell means that the system has no such key.", head, rows
    )


def _rows(config: Any) -> Iterator[tuple[str, str, str, str]]:
    for key, value, declared in iter_settings(config):
        default = (
            ""
            if value in ("", {}) or (value is None and not key.startswith("system."))
            else f"`{format_value(value)}`"
        )
        values = ", ".join(_choices(declared_type(config, key))) or _range(declared.bounds)
        yield f"`{key.removesuffix('.name')}`", default, values, declared.help


def _range(bounds: Mapping[str, float | None]) -> str:
    given = {k: f"{x:,}" if x < 1e10 else f"{x:.0e}" for k, x in bounds.items() if x is not None}
    if set(given) == {"at least", "at most"}:
        return " to ".join(given.values())
    return ", ".join(f"{words} {x}" for words, x in given.items())


def _choices(hint: Any) -> list[str]:
    if typing.get_origin(hint) is Literal:
        return [f"`{choice}`" for choice in typing.get_args(hint)]
    return [choice for part in typing.get_args(hint) for choice in _choices(part)]


def _group_of(key: str) -> str:
    first = key.strip("`").partition(".")[0]
    return first if first in _GROUPS else ""


def _section(heading: str, about: str, head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    table = (f"| {' | '.join(cells)} |\n" for cells in (head, ["---"] * len(head), *rows))
    return f"## {heading}\n\n{about}\n\n{''.join(table)}"


if __name__ == "__main__":
    PAGE.write_text(page())
