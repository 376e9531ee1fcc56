"""Expands a sweep's systems, variants, tasks, grid and rules into populations."""

import dataclasses
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from stoix_like.config import catalogue, layers, presets
from stoix_like.config.schema import RunConfig
from stoix_like.core import user_code
from stoix_like.core.errors import UsageError, require_distinct, unknown
from stoix_like.core.settings import (
    converted,
    flatten_keys,
    float_settings,
    iter_settings,
    nest_keys,
)
from stoix_like.core.suite import same_task
from stoix_like.core.system import SystemConfig
from stoix_like.report.results import ARGUMENTS
from stoix_like.sweep.settings import MAX_JOBS, Rule, SweepConfig, Variant, variants_of

JOBS_PER_POPULATION = 3  # Train, evaluate, diagnose.


@dataclass(frozen=True)
class Population:
    """The seeds and grid points of one system on one task that train together, as one run."""

    system: str
    env: str  # The task's id.
    fixed: dict[str, Any]  # The overrides, by dotted key like the next two.
    point: dict[str, Any]  # The value of each grid key on which all the members agree.
    grid: dict[str, list[float]]  # The values of each grid key that varies between the members.
    total_steps: int
    searches: bool
    seeds: list[int]
    column: str  # The variant's name, or else the system's. It has no effect on the run.
    arguments: list[str]  # The task's arguments that the variant sets.
    inherited: dict[str, Any] = field(default_factory=dict)  # See `inheritance`.

    @property
    def settings(self) -> dict[str, Any]:
        """All that decides the run's result."""
        whose = {"system": self.system, "env": self.env, "seeds": self.seeds}
        values = {"overrides": self.fixed, "point": self.point, "grid": self.grid}
        return whose | values | ({"inherited": self.inherited} if self.inherited else {})

    @property
    def members(self) -> int:
        """How many agents it trains."""
        return len(self.seeds) * math.prod(map(len, self.grid.values()))


class Expansion:
    """Expands a sweep's settings into populations, checking each."""

    def __init__(self, config: SweepConfig, preset: str, allowed: Sequence[str]) -> None:
        self.config, self.preset, self.allowed = config, preset, allowed
        self.spellings: dict[str, str] = {}
        self._columns = variants_of(config)
        self.variants = list(self._columns)  # Their names, in the file's order.
        self.make_task = catalogue.task_cache()
        self._jobs = 2  # Select and report.

    def populations(self) -> list[Population]:
        """Every population, sorted by system and task. This also fills in `spellings`."""
        config = self.config
        names = list(map(_system_name, config.systems))
        envs = [env.strip() for env in config.envs]
        require_distinct("systems", names)
        require_distinct("seeds", config.seeds)
        for name in (name for name in names if name in self._columns):
            raise UsageError(f"{name} is among the systems, so a variant cannot have that name.")
        columns = {name: Variant(name) for name in sorted(names)} | {
            name: dataclasses.replace(x, system=_system_name(x.system))
            for name, x in self._columns.items()
        }
        if len(config.seeds) > config.max_members:
            raise UsageError(f"there are more seeds than max_members={config.max_members}.")
        self._count_jobs(len(columns) * len(envs), commit=False)
        self._require_allowed(
            [*(x.system for x in columns.values()), *map(catalogue.code_of, envs)]
        )
        for variant in columns.values():
            catalogue.find_system(variant.system)
        for env in envs:
            catalogue.suite_of(env)
        pairs = [(name, variant, env) for name, variant in columns.items() for env in envs]
        for number, rule in enumerate(config.rules, 1):
            for name in (name for name in rule.variants if name not in self.variants):
                raise unknown(f"variant in rule {number}:", name, self.variants)
            if not any(_applies(rule, *pair) for pair in pairs):
                raise UsageError(f"rule {number} applies to none of the systems and envs.")
        found = [population for pair in pairs for population in self._for_pair(*pair)]
        if not found:
            raise UsageError("the rules skip everything.")
        return sorted(found, key=lambda x: (x.system, x.env))

    def _for_pair(self, name: str, variant: Variant, env: str) -> Iterator[Population]:
        """The populations of one column on one task, after the rules that apply to them.

        A variant overrides the rules that do not name it, or they could undo an ablation.
        """
        rules = [rule for rule in self.config.rules if _applies(rule, name, variant, env)]
        if any(rule.skip for rule in rules):
            return
        shared = [Rule(overrides=self.config.overrides, grid=self.config.grid)]
        shared += [rule for rule in rules if not rule.variants]
        own = [Rule(overrides=variant.overrides, grid=variant.grid)]
        own += [rule for rule in rules if rule.variants]
        try:
            fixed, grid = _merge_rules(shared + own)
            keys = sorted(key for key in _merge_rules(own)[0] if key.startswith(ARGUMENTS))
            column = name, [key.removeprefix(ARGUMENTS) for key in keys]
            yield from self._split_grid(
                variant.system, env, {"preset": self.preset} | fixed, grid, column
            )
        except UsageError as error:
            raise UsageError(f"{name} on {env}: {error}") from error

    def _split_grid(
        self, name: str, env: str, fixed: dict, grid: dict[str, list], column: tuple[str, list[str]]
    ) -> Iterator[Population]:
        """Divides a grid into populations.

        A system's float settings vary within a population, as far as `max_members` allows. Every
        combination of the other keys' values is a population of its own.
        """
        self._require_allowed([fixed.get("network.module"), *grid.get("network.module", ())])
        system, seeds = catalogue.find_system(name), sorted(self.config.seeds)
        first = fixed | {key: values[0] for key, values in grid.items()}
        overrides = nest_keys(first | {"env.name": env})
        base = layers.resolve_settings(system, overrides, make_task=self.make_task)
        fixed = {k: _canonical(base, k, x) for k, x in sorted(fixed.items()) if k not in grid}
        grid = {key: _canonical_values(base, key, values) for key, values in sorted(grid.items())}
        floats = {f"system.{name}" for name in float_settings(base.system)}
        varied = {key: grid.pop(key) for key in list(grid) if key in floats}
        most_points = self.config.max_members // len(self.config.seeds)
        while math.prod(map(len, varied.values())) > most_points:
            shortest = min(varied, key=lambda key: len(varied[key]))
            grid[shortest] = varied.pop(shortest)
        self._count_jobs(math.prod(map(len, grid.values())))
        task = self._task(base, env)
        rule = f"rules: [{{systems: {name}, envs: {env}, skip: true}}]"
        system.require_task(task, f"Leave it out with {rule}")
        for values in itertools.product(*grid.values()):
            point = dict(zip(grid, values, strict=True))
            own = {k.partition(".")[2]: x for k, x in point.items() if k.startswith("system.")}
            dataclasses.replace(base.system, **own)  # Refuses values that do not go together.
            steps = point.get("total_steps", base.total_steps)
            facts = (steps, system.searches, seeds)
            yield Population(name, task.spec.id, fixed, point, varied, *facts, *column)

    def _task(self, base: RunConfig, spelling: str) -> catalogue.Task:
        """Makes each task only once, and refuses one that `envs` lists twice."""
        task = self.make_task(base.env)
        first_spelling = self.spellings.setdefault(task.spec.id, spelling)
        if first_spelling != spelling or self.config.envs.count(spelling) > 1:
            raise UsageError(f"envs has {task.spec.id} twice.")
        return task

    def _count_jobs(self, populations: int, commit: bool = True) -> None:
        """Refuses too many jobs. With `commit`, these populations are added to the total."""
        if (jobs := self._jobs + JOBS_PER_POPULATION * populations) > MAX_JOBS:
            raise UsageError(f"a sweep has at most {MAX_JOBS:,} jobs, not {jobs:,} or more.")
        self._jobs = jobs if commit else self._jobs

    def _require_allowed(self, names: Sequence[Any]) -> None:
        user_code.require_allowed([x and str(x) for x in names], self.allowed, "the sweep file")


def _system_name(typed: str) -> str:
    return typed.strip() if ":" in typed else typed.strip().lower()


def _applies(rule: Rule, column: str, variant: Variant, env: str) -> bool:
    """Whether a rule covers this column and task. An empty list in a rule matches everything."""

    def lower_suite(task: str) -> str:
        suite, _, name = task.partition("/")
        return f"{suite.lower()}/{name}"

    def matches(pattern: str) -> bool:
        same = same_task(pattern, lower_suite(env)) or same_task(env, lower_suite(pattern))
        return same or fnmatchcase(env.lower(), pattern.lower())

    of_system = not rule.systems or variant.system.lower() in map(str.lower, rule.systems)
    return (
        of_system and column in (rule.variants or [column]) and any(map(matches, rule.envs or "*"))
    )


def _merge_rules(rules: Sequence[Rule]) -> tuple[dict[str, Any], dict[str, list]]:
    """The overrides and the grid of all the rules. A key is where the last rule put it."""
    fixed: dict[str, Any] = {}
    grid: dict[str, list] = {}
    owners = {key: x.sweep_key for key, _, x in iter_settings(RunConfig(system=SystemConfig()))}
    for rule in rules:
        overrides, tried = dict(flatten_keys(rule.overrides)), dict(flatten_keys(rule.grid))
        for key in overrides | tried:
            if owner := owners.get(key) or owners.get(key.partition(".")[0]):
                raise UsageError(f"{key.removesuffix('.name')} cannot be set here. Use {owner}.")
            if key in overrides and key in tried:
                raise UsageError(f"{key} is in both overrides and grid.")
            if tried.get(key) == []:
                raise UsageError(f"grid.{key} has no values.")
        fixed = {key: x for key, x in fixed.items() if key not in tried} | overrides
        grid = {key: x for key, x in grid.items() if key not in overrides}
        grid |= {key: x if isinstance(x, list) else [x] for key, x in tried.items()}
    return fixed, grid


def _canonical(base: RunConfig, key: str, value: Any) -> Any:
    """A value in one form however it was written, so that spelling cannot change a plan's hash."""
    value = converted(base, key, value)
    if key == "network.name":
        return presets.network_layer(value)["network"]["name"]
    return list(value) if isinstance(value, tuple) else value


def _canonical_values(base: RunConfig, key: str, values: list) -> list:
    """A grid key's values in canonical form and order. Duplicates are refused."""
    canonical = [_canonical(base, key, value) for value in values]
    require_distinct(f"grid.{key}", [json.dumps(value) for value in canonical])
    return sorted(canonical, key=lambda x: (x if isinstance(x, int | float) else 0, json.dumps(x)))
