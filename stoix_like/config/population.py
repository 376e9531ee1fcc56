"""The members of a run: every point of its grid with every one of its seeds."""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from stoix_like.config.schema import MAX_MEMBERS, MAX_SEED, RunConfig
from stoix_like.core.errors import UsageError, require_distinct, unknown
from stoix_like.core.settings import converted, float_settings, parse
from stoix_like.core.system import SystemConfig


class Member(NamedTuple):
    """One agent of a population."""

    seed: int
    floats: Mapping[str, float]  # Its point of the grid, by the names of the system's settings.

    @property
    def settings(self) -> dict[str, float]:
        """Its point of the grid, by dotted key."""
        return {f"system.{name}": value for name, value in self.floats.items()}

    def __str__(self) -> str:
        return ", ".join([f"seed {self.seed}", *(f"{k}={x:g}" for k, x in self.settings.items())])


def seeds_of(config: RunConfig) -> list[int]:
    """The run's seeds, however they were given."""
    return list(config.seeds or range(config.seed, config.seed + config.num_seeds))


def members_of(config: RunConfig) -> list[Member]:
    """The run's members, in the order of `member=`: the seed changes fastest."""
    grid = config.grid.get("system", {})
    points = [dict(zip(grid, point, strict=True)) for point in itertools.product(*grid.values())]
    return [Member(seed, point) for point in points for seed in seeds_of(config)]


def members_in(saved: Mapping[str, Any]) -> list[Member]:
    """The members that a config.yaml describes, without importing its system."""
    keys = {key: saved[key] for key in ("seed", "num_seeds", "seeds", "grid") if key in saved}
    return members_of(parse(RunConfig, {**keys, "system": SystemConfig()}))


def alone(config: RunConfig, member: Member) -> RunConfig:
    """The settings of a run that would train only this member."""
    system = dataclasses.replace(config.system, **member.floats)
    return dataclasses.replace(
        config, seed=member.seed, num_seeds=1, seeds=(), grid={}, system=system
    )


def checked(config: RunConfig) -> RunConfig:
    """Checks the seeds and the grid, and returns the grid with sorted keys and lists of floats."""
    if config.seeds and (config.seed or config.num_seeds > 1):
        raise UsageError("seeds=[...] cannot go with seed or num_seeds. Give one or the other.")
    if config.seed + config.num_seeds - 1 > MAX_SEED:
        raise UsageError(f"num_seeds={config.num_seeds} passes the last seed, {MAX_SEED:,}.")
    require_distinct("seeds", config.seeds)
    known = [f"grid.system.{name}" for name in float_settings(config.system)]
    grid = {}
    for group, settings in config.grid.items():
        for name, values in settings.items() if isinstance(settings, Mapping) else [("", None)]:
            if (key := f"grid.{group}.{name}".rstrip(".")) not in known:
                advice = "A run's grid takes the system's floats only; a sweep's takes any key."
                raise UsageError(f"{unknown('key', key, known)} {advice}")
            grid[name] = _floats(config, name, values)
            require_distinct(key, grid[name])
    count = len(seeds_of(config)) * math.prod(map(len, grid.values()))
    if count > MAX_MEMBERS:
        raise UsageError(f"a run has at most {MAX_MEMBERS:,} members, not {count:,}.")
    return dataclasses.replace(config, grid={"system": dict(sorted(grid.items()))} if grid else {})


def _floats(config: RunConfig, name: str, values: Any) -> list[float]:
    if not (values := values if isinstance(values, list | tuple) else [values]):
        raise UsageError(f"grid.system.{name} has no values.")
    return [converted(config, f"system.{name}", x) for x in values]
