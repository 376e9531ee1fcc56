"""Turns a sweep's settings into its graph of jobs.

Each population is trained, evaluated and diagnosed. One job then selects the best settings among
them all, and a last one writes the report.
"""

import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import Any

from stoix_like.core.errors import UsageError
from stoix_like.report import analysis, layout
from stoix_like.report.results import grouped
from stoix_like.storage.run_directory import MAX_RETURNS
from stoix_like.sweep.expansion import Expansion, Population
from stoix_like.sweep.graph import Graph, Job, Kind, Resource, digest
from stoix_like.sweep.reuse import Earlier, Stock
from stoix_like.sweep.settings import SweepConfig


def plan(
    config: SweepConfig, preset: str, allowed: Sequence[str] = (), earlier: Sequence[Earlier] = ()
) -> Graph:
    """Checks a sweep's settings and makes its graph. Nothing is written.

    Args:
        config: The sweep's settings.
        preset: Which presets the runs use, `cpu` or `accelerator`.
        allowed: The user's modules that the sweep file may cause to be imported.
        earlier: The training jobs that the sweep's folder has, whose members are not trained again.
    """
    expansion = Expansion(config, preset, allowed)
    stock = Stock(earlier, config.max_members, expansion.make_task)
    by_run: dict[str, list[Job]] = {}
    parts = []
    for wanted in grouped(expansion.populations(), lambda x: (x.column, x.env)).values():
        first = wanted[0]
        tried = sorted(first.point | first.grid)
        for population, members in stock.cover(wanted):
            jobs = _jobs_of(population, config)
            by_run.setdefault(run := jobs[0].settings["run"], jobs)
            parts.append(layout.Part(first.column, run, members, tried, first.arguments))
    jobs = [job for own_jobs in by_run.values() for job in own_jobs]
    columns: dict[str, Any] = {}
    if config.variants or parts != [layout.whole(x[0].settings) for x in by_run.values()]:
        columns = {"parts": [part._asdict() for part in parts], "variants": expansion.variants}
    diagnoses = [job.id for job in jobs if job.kind == "diagnose"]
    shown = {"bounds": analysis.checked_bounds(config.bounds, list(expansion.spellings))} | columns
    results = [path for job in jobs for path in job.outputs if path.endswith((".json", ".jsonl"))]
    summary = functools.partial(Job, seed=0, budget={"runs": len(diagnoses)})
    select = summary("select", "select", "cpu", settings=columns, outputs=["selection.json"])
    report = summary("report", "report", "io", settings=shown, outputs=["report"])
    jobs.append(dataclasses.replace(select, depends_on=diagnoses, inputs=results, needs_all=False))
    jobs.append(dataclasses.replace(report, depends_on=["select"], inputs=results + select.outputs))
    return Graph(jobs, preset, dict(sorted(expansion.spellings.items())))


def _jobs_of(population: Population, config: SweepConfig) -> list[Job]:
    """The jobs that train, evaluate and diagnose a population.

    The run's folder is named by a hash of everything that decides its result, so changing a setting
    never overwrites an earlier run, and renaming a variant trains nothing.
    """
    settings, seeds, members = population.settings, population.seeds, population.members
    label = re.sub(r"[^a-z0-9_]+", "-", f"{population.system}-{population.env}".lower())[:80]
    name = f"{label}-{digest(settings)[:10]}"
    run = f"runs/{name}"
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
