"""The shipped YAML: tuned settings, named networks, sweeps and published bounds."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from importlib import resources
from typing import Any

import yaml

from stoix_like.core.errors import unknown
from stoix_like.core.suite import short_name

Layer = Mapping[str, Any]
_BY_SIZE: dict[str, Callable[[int], bool]] = {
    "one_action": lambda dimensions: dimensions == 1,
    "many_actions": lambda dimensions: dimensions >= 16,
}


def tuned_layers(
    system: str, env: str, *sections: str, dimensions: Callable[[], int] = int
) -> Iterator[Layer]:
    """Yields the presets for a system and a task, with these sections, most general first.

    `dimensions` counts the task's actions if all are continuous, and is otherwise 0. It is called
    only if an entry asks.
    """
    suite, _, name = env.partition("/")
    task = f"{suite.lower()}/{short_name(name)}"

    def among(patterns: Sequence[str]) -> bool:
        return any(fnmatchcase(task, short_name(pattern)) for pattern in patterns)

    for entry in (*_entries("every_system"), *_entries(system)):
        if among(entry.get("except", ())):
            continue
        if among(entry["envs"]) or (among(entry.get("if_continuous", ())) and dimensions()):
            by_size = [x for x, fits in _BY_SIZE.items() if x in entry and fits(dimensions())]
            own = (x for x in ("settings", *by_size, *sections) if x in entry)
            yield from (copy.deepcopy(entry[x]) for x in own)


@functools.cache
def _entries(owner: str) -> list[dict[str, Any]]:
    file = _files("presets").get(owner)
    return yaml.safe_load(file.read_text()) if file else []


def network_layer(name: str) -> Layer:
    """The settings that `network=NAME` stands for."""
    files = _files("network")
    if name.lower() not in files:
        raise unknown("network", name, files)
    return {"network": {**yaml.safe_load(files[name.lower()].read_text()), "name": name.lower()}}


def network_names() -> list[str]:
    """The names that `network=` takes."""
    return sorted(_files("network"))


def shipped_sweeps() -> dict[str, Any]:
    """By name, the sweep files that come with the package."""
    return _files("sweeps")


@functools.cache
def published_bounds() -> dict[str, dict[str, list[float]]]:
    """The returns that papers take as 0 and 1: by what they stand for, and then by task."""
    return yaml.safe_load((resources.files("stoix_like.configs") / "bounds.yaml").read_text())


def _files(folder: str) -> dict[str, Any]:
    files = (resources.files("stoix_like.configs") / folder).iterdir()
    return {file.name.removesuffix(".yaml"): file for file in files}
