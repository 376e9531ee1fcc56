"""Turns a sweep's settings into its graph of jobs.

The systems, tasks and grid are expanded into populations. Each population is trained, evaluated and
diagnosed. One job then selects the best settings among them all, and a last one writes the report.
"""

import dataclasses
import functools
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
from stoix_like.storage.run_directory import MAX_RETURNS
from stoix_like.sweep.graph import Graph, Job, Kind, Resource, digest
from stoix_like.sweep.settings import MAX_JOBS, Rule, SweepConfig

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


def plan(config: SweepConfig, preset: str, allowed: Sequence[str] = ()) -> Graph:
    """Checks a sweep's settings and makes its graph. Nothing is written.

    Args:
        config: The sweep's settings.
        preset: Which presets the runs use, `cpu` or `accelerator`.
        allowed: The user's modules that the sweep file may cause to be imported.
    """
    expansion = Expansion(config, preset, allowed)
    jobs = [job for x in expansion.populations() for job in _jobs_of(x, config)]
    diagnoses = [job.id for job in jobs if job.kind == "diagnose"]
    bounds = analysis.checked_bounds(config.bounds, list(expansion.spellings))
    results = [path for job in jobs for path in job.outputs if path.endswith((".json", ".jsonl"))]
    summary = functools.partial(Job, seed=0, budget={"runs": len(diagnoses)})
    select = summary("select", "select", "cpu", settings={}, outputs=["selection.json"])
    report = summary("report", "report", "io", settings={"bounds": bounds}, outputs=["report"])
    jobs.append(dataclasses.replace(select, depends_on=diagnoses, inputs=results, needs_all=False))
    jobs.append(dataclasses.replace(report, depends_on=["select"], inputs=results + select.outputs))
    return Graph(jobs, preset, dict(sorted(expansion.spellings.items())))


def _jobs_of(population: Population, config: SweepConfig) -> list[Job]:
    """The jobs that train, evaluate and diagnose a population.

    The run's folder is named by a hash of everything that decides its result, so changing a setting
    never overwrites an earlier run.
    """
    seeds = sorted(config.seeds)
    settings: dict[str, Any] = {"system": population.system, "env": population.env, "seeds": seeds}
    settings |= {"overrides": population.fixed, "point": population.point, "grid": population.grid}
    label = re.sub(r"[^a-z0-9_]+", "-", f"{population.system}-{population.env}".lower())[:80]
    name = f"{label}-{digest(settings)[:10]}"
    run, members = f"runs/{name}", len(seeds) * math.prod(map(len, population.grid.values()))
    if members * config.evaluation.episodes > MAX_RETURNS:
        raise UsageError(
            f"{members:,} members with evaluation.episodes={config.evaluation.episodes} are more"
            f" than the {MAX_RETURNS:,} returns that a run can record. Lower that, or max_members."
        )
    final = {"system": population.system, **dataclasses.asdict(config.evaluation)}
    final["search"] &= population.searches
    documents = [f"{run}/{x}" for x in ("config.yaml", "run.json", "metrics.jsonl")]
    trained, scores = [*documents, f"{run}/checkpoints", f"{run}/members"], f"{run}/evaluation.json"
    jobs: list[Job] = []

    def add(kind: Kind, budget: dict, settings: dict, inputs: list, outputs: list) -> None:
        """Appends a job that depends on the one before it."""
        resource: Resource = "cpu" if kind == "diagnose" else "accelerator"
        budget, settings = budget | {"members": members}, {"run": run} | settings
        job = Job(f"{kind}-{name}", kind, resource, seeds[0], budget, settings, outputs)
        jobs.append(dataclasses.replace(job, depends_on=[x.id for x in jobs[-1:]], inputs=inputs))

    add("train", {"steps": population.total_steps}, settings, inputs=[], outputs=trained)
    add("evaluate", {"episodes": final["episodes"]}, final, inputs=trained, outputs=[scores])
    add("diagnose", {}, {}, inputs=[*documents, scores], outputs=[f"{run}/failure_report.json"])
    return jobs


class Expansion:
    """Expands a sweep's systems, tasks, grid and rules into populations, checking each."""

    def __init__(self, config: SweepConfig, preset: str, allowed: Sequence[str]) -> None:
        self.config, self.preset, self.allowed = config, preset, allowed
        self.spellings: dict[str, str] = {}
        self._make_task = catalogue.task_cache()
        self._jobs = 2  # Select and report.

    def populations(self) -> list[Population]:
        """Every population, sorted by system and task. This also fills in `spellings`."""
        config = self.config
        names = [x.strip() if ":" in x else x.strip().lower() for x in config.systems]
        envs = [env.strip() for env in config.envs]
        require_distinct("systems", names)
        require_distinct("seeds", config.seeds)
        if len(config.seeds) > config.max_members:
            raise UsageError(f"there are more seeds than max_members={config.max_members}.")
        self._count_jobs(len(names) * len(envs), commit=False)
        self._require_allowed([*names, *map(catalogue.code_of, envs)])
        systems = {name: catalogue.find_system(name) for name in sorted(names)}
        for env in envs:
            catalogue.suite_of(env)
        for number, rule in enumerate(config.rules, 1):
            if not any(_applies(rule, name, env) for name in names for env in envs):
                raise UsageError(f"rule {number} applies to none of the systems and envs.")
        pairs = itertools.product(systems, envs)
        found = [x for name, env in pairs for x in self._for_pair(name, systems[name], env)]
        if not found:
            raise UsageError("the rules skip everything.")
        return sorted(found, key=lambda x: (x.system, x.env))

    def _for_pair(self, name: str, system: type[System], env: str) -> Iterator[Population]:
        """The populations of one system on one task, after the rules that apply to them."""
        rules = [rule for rule in self.config.rules if _applies(rule, name, env)]
        if any(rule.skip for rule in rules):
            return
        for_all = Rule(overrides=self.config.overrides, grid=self.config.grid)
        try:
            fixed, grid = _merge_rules([for_all, *rules])
            yield from self._split_grid(name, system, env, {"preset": self.preset} | fixed, grid)
        except UsageError as error:
            raise UsageError(f"{name} on {env}: {error}") from error

    def _split_grid(
        self, name: str, system: type[System], env: str, fixed: dict, grid: dict[str, list]
    ) -> Iterator[Population]:
        """Divides a grid into populations.

        A system's float settings vary within a population, as far as `max_members` allows. Every
        combination of the other keys' values is a population of its own.
        """
        self._require_allowed([fixed.get("network.module"), *grid.get("network.module", ())])
        first = fixed | {key: values[0] for key, values in grid.items()}
        overrides = nest_keys(first | {"env.name": env})
        base = layers.resolve_settings(system, overrides, make_task=self._make_task)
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
            yield Population(name, task.spec.id, fixed, point, varied, steps, system.searches)

    def _task(self, base: RunConfig, spelling: str) -> catalogue.Task:
        """Makes each task only once, and refuses one that `envs` lists twice."""
        task = self._make_task(base.env)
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


def _applies(rule: Rule, system: str, env: str) -> bool:
    """Whether a rule covers this system and task. An empty list in a rule matches everything."""

    def lower_suite(task: str) -> str:
        suite, _, name = task.partition("/")
        return f"{suite.lower()}/{name}"

    def matches(pattern: str) -> bool:
        same = same_task(pattern, lower_suite(env)) or same_task(env, lower_suite(pattern))
        return same or fnmatchcase(env.lower(), pattern.lower())

    systems = [name.lower() for name in rule.systems]
    return system.lower() in (systems or [system.lower()]) and any(map(matches, rule.envs or "*"))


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
