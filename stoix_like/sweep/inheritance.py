"""Gives members that are added to a sweep the settings of those that they join.

Presets change between releases, and a seed that trained by newer ones would be of another method.
"""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from stoix_like.config import catalogue, layers
from stoix_like.config.schema import RunConfig
from stoix_like.core.errors import UsageError
from stoix_like.core.settings import flatten_keys, float_settings, nest_keys
from stoix_like.sweep.expansion import Population

_OF_MEMBERS = ("seed", "num_seeds", "seeds", "grid")
Sibling = tuple[Mapping[str, Any], Callable[[], dict]]  # A job's settings, and its config's reader.


def joined(new: Population, siblings: Iterable[Sibling], make_task: Callable) -> Population:
    """The population, with what it inherits from a run that differs only in seeds and floats."""
    system = catalogue.find_system(new.system)
    floats = {f"system.{name}" for name in float_settings(system.Config())}

    def shared(planned: Mapping[str, Any]) -> dict[str, Any]:
        overrides = planned["overrides"] | planned["point"]
        return {key: value for key, value in overrides.items() if key not in floats}

    for planned, read_config in siblings:
        if shared(planned) == shared(new.settings):
            with contextlib.suppress(UsageError):  # It has not started, or it is damaged.
                earlier = layers.parse_run(system, read_config())
                return replace(new, inherited=_differences(new, earlier, make_task))
    return new


def _differences(new: Population, earlier: RunConfig, make_task: Callable) -> dict[str, Any]:
    """The overrides with which today's presets give the earlier run's settings."""
    first = {key: values[0] for key, values in new.grid.items()}
    given = new.fixed | new.point | first | {"env.name": new.env}
    own = tuple(f"{key}." for key in (*_OF_MEMBERS, *given))
    wanted = {k: x for k, x in _plain(earlier).items() if not f"{k}.".startswith(own)}
    system, pinned = catalogue.find_system(new.system), dict[str, Any]()
    while True:  # An override may choose other sections of the presets.
        now = _plain(
            layers.resolve_settings(system, nest_keys(pinned | given), make_task=make_task)
        )
        if not (more := {k: x for k, x in wanted.items() if k not in pinned and now.get(k) != x}):
            return dict(sorted(pinned.items()))
        pinned |= more


def _plain(config: RunConfig) -> dict[str, Any]:
    values = flatten_keys(config.as_saved())
    return {key: list(x) if isinstance(x, tuple) else x for key, x in values if x != {}}
