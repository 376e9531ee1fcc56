"""From a sweep's settings to its graph: train, evaluate and diagnose each population, then select
among them, then report."""

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any

from stoix_like.report import normalisation
from stoix_like.sweep.graph import Graph, Job, digest
from stoix_like.sweep.populations import Expansion, Population
from stoix_like.sweep.settings import SweepConfig


def plan(config: SweepConfig, preset: str, allowed: Sequence[str] = ()) -> Graph:
    expansion = Expansion(config, preset, allowed)
    jobs = [job for x in expansion.populations() for job in _jobs_of(x, config)]
    verdicts = [job for job in jobs if job.kind == "diagnose"]
    bounds = normalisation.checked_bounds(config.bounds, list(expansion.spellings))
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
