"""From a sweep's settings to its graph: train, evaluate and diagnose each population, then select
among them, then report."""

import dataclasses
import itertools
import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from stoix_like.config import catalogue, layers, presets
from stoix_like.config.schema import RunConfig
from stoix_like.core import user_code
from stoix_like.core.errors import UsageError, require_distinct
from stoix_like.core.settings import (
    converted,
    flatten_keys,
    float_settings,
    iter_settings,
    nest_keys,
)
from stoix_like.core.suite import same_task
from stoix_like.core.system import System, SystemConfig
from stoix_like.report import analysis
from stoix_like.sweep.graph import Graph, Job, digest
from stoix_like.sweep.settings import MAX_JOBS, Rule, SweepConfig

JOBS_EACH = 3  # Train, evaluate, diagnose.


@dataclass(frozen=True)
class Population:
    system: str
    env: str  # Its id.
    fixed: dict[str, Any]  # By dotted key, like the next two.
    point: dict[str, Any]  # Its value of each grid key that does not vary within it.
    varied: dict[str, list[float]]
    total_steps: int
    searches: bool


def plan(config: SweepConfig, preset: str, allowed: Sequence[str] = ()) -> Graph:
    expansion = Expansion(config, preset, allowed)
    jobs = [job for x in expansion.populations() for job in _jobs_of(x, config)]
    verdicts = [job for job in jobs if job.kind == "diagnose"]
    bounds = analysis.checked_bounds(config.bounds, list(expansion.spellings))
    results = [path for job in jobs for path in job.outputs if path.endswith((".json", ".jsonl"))]
    select = Job(
        id="select",
        kind="select",
        resource="cpu",
        seed=0,
        budget={"runs": len(verdicts)},
        settings={},
        outputs=["selection.json"],
        depends_on=[job.id for job in verdicts],
        inputs=results,
        needs_all=False,
    )
    report = Job(
        id="report",
        kind="report",
        resource="io",
        seed=0,
        budget={"runs": len(verdicts)},
        settings={"bounds": bounds},
        outputs=["report"],
        depends_on=["select"],
        inputs=[*results, "selection.json"],
    )
    return Graph([*jobs, select, report], preset, dict(sorted(expansion.spellings.items())))


def _jobs_of(population: Population, config: SweepConfig) -> list[Job]:
    """A run's folder is named by all that decides its result, so a change never overwrites one."""
    seeds = sorted(config.seeds)
    settings: dict[str, Any] = {"system": population.system, "env": population.env, "seeds": seeds}
    settings |= {
        "overrides": population.fixed,
        "point": population.point,
        "grid": population.varied,
    }
    label = re.sub(r"[^a-z0-9_]+", "-", f"{population.system}-{population.env}".lower())[:80]
    name = f"{label}-{digest(settings)[:10]}"
    run, members = f"runs/{name}", len(seeds) * math.prod(map(len, population.varied.values()))
    final = dataclasses.asdict(config.evaluation)
    final["search"] &= population.searches
    described = [f"{run}/{x}" for x in ("config.yaml", "run.json", "metrics.jsonl")]
    weights, scores = [f"{run}/checkpoints", f"{run}/members"], f"{run}/evaluation.json"

    train = Job(
        id=f"train-{name}",
        kind="train",
        resource="accelerator",
        seed=seeds[0],
        budget={"steps": population.total_steps, "members": members},
        settings={"run": run, **settings},
        outputs=described + weights,
    )
    evaluate = Job(
        id=f"evaluate-{name}",
        kind="evaluate",
        resource="accelerator",
        seed=seeds[0],
        budget={"episodes": final["episodes"], "members": members},
        settings={"run": run, "system": population.system, **final},
        outputs=[scores],
        depends_on=[train.id],
        inputs=train.outputs,
    )
    diagnose = Job(
        id=f"diagnose-{name}",
        kind="diagnose",
        resource="cpu",
        seed=seeds[0],
        budget={"members": members},
        settings={"run": run},
        outputs=[f"{run}/failure_report.json"],
        depends_on=[evaluate.id],
        inputs=[*described, scores],
    )
    return [train, evaluate, diagnose]


class Expansion:
    def __init__(self, config: SweepConfig, preset: str, allowed: Sequence[str]) -> None:
        self.config, self.preset, self.allowed = config, preset, allowed
        self.spellings: dict[str, str] = {}
        self._tasks: dict[str, catalogue.Task] = {}
        self._jobs = 2  # Select and report.

    def populations(self) -> list[Population]:
        config = self.config
        names = [x.strip() if ":" in x else x.strip().lower() for x in config.systems]
        envs = [env.strip() for env in config.envs]
        require_distinct("systems", names)
        require_distinct("seeds", config.seeds)
        if len(config.seeds) > config.max_members:
            raise UsageError(f"there are more seeds than max_members={config.max_members}.")
        self._count(len(names) * len(envs), booked=False)
        self._require_allowed([*names, *map(catalogue.code_of, envs)])
        systems = {name: catalogue.find_system(name) for name in sorted(names)}
        for env in envs:
            catalogue.suite_of(env)
        for number, rule in enumerate(config.rules, 1):
            if not any(_applies(rule, name, env) for name in names for env in envs):
                raise UsageError(f"rule {number} applies to none of the systems and envs.")
        found = [x for name in systems for env in envs for x in self._of(name, systems[name], env)]
        if not found:
            raise UsageError("the rules skip everything.")
        return sorted(found, key=lambda x: (x.system, x.env))

    def _of(self, name: str, system: type[System], env: str) -> Iterator[Population]:
        rules = [rule for rule in self.config.rules if _applies(rule, name, env)]
        if any(rule.skip for rule in rules):
            return
        try:
            fixed, grid = _combined([Rule((), (), self.config.overrides, self.config.grid), *rules])
            yield from self._expanded(name, system, env, {"preset": self.preset} | fixed, grid)
        except UsageError as error:
            raise UsageError(f"{name} on {env}: {error}") from error

    def _expanded(
        self, name: str, system: type[System], env: str, fixed: dict, grid: dict[str, list]
    ) -> Iterator[Population]:
        self._require_allowed([fixed.get("network.module"), *grid.get("network.module", ())])
        first = fixed | {key: values[0] for key, values in grid.items()}
        base = layers.resolve_settings(system, nest_keys(first | {"env.name": env}))
        fixed = {key: _typed(base, key, x) for key, x in sorted(fixed.items()) if key not in grid}
        grid = {key: _typed_values(base, key, values) for key, values in sorted(grid.items())}
        floats = {f"system.{name}" for name in float_settings(base.system)}
        varied = {key: grid.pop(key) for key in list(grid) if key in floats}
        while (
            len(self.config.seeds) * math.prod(map(len, varied.values())) > self.config.max_members
        ):
            shortest = min(varied, key=lambda key: len(varied[key]))
            grid[shortest] = varied.pop(shortest)
        self._count(math.prod(map(len, grid.values())))
        task = self._task(base, env)
        rule = f"rules: [{{systems: {name}, envs: {env}, skip: true}}]"
        system.require_task(task, f"Leave it out with {rule}")
        for values in itertools.product(*grid.values()):
            point = dict(zip(grid, values, strict=True))
            own = {
                k.removeprefix("system."): x for k, x in point.items() if k.startswith("system.")
            }
            dataclasses.replace(base.system, **own)  # Refuses values that do not go together.
            steps = point.get("total_steps", base.total_steps)
            yield Population(name, task.spec.id, fixed, point, varied, steps, system.searches)

    def _task(self, base: RunConfig, spelling: str) -> catalogue.Task:
        if (key := repr(base.env)) not in self._tasks:
            self._tasks[key] = catalogue.make_task(base.env)
        task = self._tasks[key]
        if self.spellings.setdefault(task.spec.id, spelling) != spelling or (
            self.config.envs.count(spelling) > 1
        ):
            raise UsageError(f"envs has {task.spec.id} twice.")
        return task

    def _count(self, populations: int, booked: bool = True) -> None:
        if (jobs := self._jobs + JOBS_EACH * populations) > MAX_JOBS:
            raise UsageError(f"a sweep has at most {MAX_JOBS:,} jobs, not {jobs:,} or more.")
        self._jobs = jobs if booked else self._jobs

    def _require_allowed(self, names: Sequence[Any]) -> None:
        user_code.require_allowed([x and str(x) for x in names], self.allowed, "the sweep file")


def _applies(rule: Rule, system: str, env: str) -> bool:
    def names_it(pattern: str) -> bool:
        suite, _, name = env.partition("/")
        same = same_task(pattern, f"{suite.lower()}/{name}")
        suite, _, name = pattern.partition("/")
        same |= same_task(env, f"{suite.lower()}/{name}")
        return same or fnmatchcase(env.lower(), pattern.lower())

    systems = [name.lower() for name in rule.systems]
    return system.lower() in (systems or [system.lower()]) and any(map(names_it, rule.envs or "*"))


def _combined(rules: Sequence[Rule]) -> tuple[dict[str, Any], dict[str, list]]:
    """The overrides and the grid. A key belongs to whichever the last rule put it in."""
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


def _typed(base: RunConfig, key: str, value: Any) -> Any:
    """In one form however it was written, so that a plan's hash is of its meaning."""
    value = converted(base, key, value)
    if key == "network.name":
        return presets.network_layer(value)["network"]["name"]
    return list(value) if isinstance(value, tuple) else value


def _typed_values(base: RunConfig, key: str, values: list) -> list:
    typed = [_typed(base, key, value) for value in values]
    require_distinct(f"grid.{key}", [json.dumps(value) for value in typed])
    return sorted(typed, key=lambda x: (x if isinstance(x, int | float) else 0, json.dumps(x)))
