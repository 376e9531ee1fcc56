"""Runs or resumes a sweep in its folder."""

import collections
import importlib
import json
from collections.abc import Callable
from typing import Any

import jax

from stoix_like.core.errors import UsageError, require_extra
from stoix_like.platform.signals import Interrupts
from stoix_like.storage import files
from stoix_like.storage.run_directory import RunDirectory
from stoix_like.sweep import planning
from stoix_like.sweep.engines.base import Engine
from stoix_like.sweep.graph import Graph
from stoix_like.sweep.ledger import Ledger
from stoix_like.sweep.scheduler import Scheduler
from stoix_like.sweep.settings import Invocation, SweepConfig

_PACKAGES = {"ray": "ray", "slurm": "submitit"}


def sweep(config: SweepConfig, asked: Invocation, say: Callable[[str], None]) -> dict[str, Any]:
    """The plan if that is all that was asked for, and otherwise how it went."""
    jax.config.update("jax_platforms", "cpu")  # Checking a task must not claim the jobs' chips.
    directory = RunDirectory.at(asked.run_dir) if asked.run_dir else None
    earlier = _earlier_plan(directory) if directory else {}
    engine = _engine(config)
    # A sweep keeps its sizes when it moves to another kind of machine.
    preset = str(config.overrides.get("preset") or earlier.get("preset") or "").lower()
    preset = preset or ("accelerator" if engine.accelerated() else "cpu")
    graph = planning.plan(config, preset, asked.allow)
    if asked.dry_run:
        return graph.to_json({}, {})
    directory = directory or RunDirectory.fresh("sweep")
    ledger, trainings = Ledger(directory.path), sum(job.kind == "train" for job in graph.jobs)
    engine.open(ledger, trainings)
    scheduler = Scheduler(graph, ledger, engine, config.retries, asked.allow, say)
    with Interrupts().handled() as interrupts, interrupts.deferred(), directory.claimed():
        sizes = f"{trainings:,} population{'s' * (trainings > 1)} in {len(graph.jobs):,} jobs"
        pace = f"{engine.caps['accelerator']} at a time"
        say(f"{sizes}, {pace}, with the {preset} presets, in {directory.path}")
        _write_plan(graph, scheduler)
        try:
            scheduler.run(interrupts.check)
        finally:
            engine.close()
            _write_plan(graph, scheduler)
            if interrupts.received:
                say(f"Stopped. The same command with run_dir={directory.path} goes on.")
    return _outcome(graph, scheduler)


def _engine(config: SweepConfig) -> Engine:
    if package := _PACKAGES.get(config.engine):
        require_extra(config.engine, package, f"engine={config.engine}")
    module = importlib.import_module(f"stoix_like.sweep.engines.{config.engine}")
    return getattr(module, config.engine.capitalize())(config)


def _earlier_plan(directory: RunDirectory) -> dict[str, Any]:
    if (directory.path / "run.json").exists():
        raise UsageError(f"run_dir={directory.path} is a run. A sweep needs a folder of its own.")
    if not (file := directory.path / "plan.json").exists():
        return {}
    try:
        plan = files.read_document(file)
    except UsageError:
        if (directory.path / "ledger").exists():  # Then it is ours, and can be made again.
            return {}
        raise
    files.require_version(plan, file, "schema_version")
    return plan


def _write_plan(graph: Graph, scheduler: Scheduler) -> None:
    """A job a line."""
    plan = graph.to_json(scheduler.hashes, scheduler.statuses)
    for job in plan["jobs"]:
        job["status"] = job["status"].replace("reused", "done")
    jobs = ",\n".join(map(json.dumps, plan.pop("jobs")))
    text = f'{json.dumps(plan)[:-1]}, "jobs": [\n{jobs}\n]}}\n'
    files.write_whole(scheduler.ledger.root / "plan.json", text)


def _outcome(graph: Graph, scheduler: Scheduler) -> dict[str, Any]:
    ledger, counts = scheduler.ledger, collections.Counter(scheduler.statuses.values())
    reports = [x for job in graph.jobs if job.kind == "diagnose" for x in job.outputs]
    findings: collections.Counter = collections.Counter()
    for path in filter(scheduler.hashes.get, reports):
        found = files.read_document(ledger.root / path)["findings"]
        findings.update(kind for _, kind in {(x["member"], x["kind"]) for x in found})
    chosen = scheduler.hashes.get("selection.json")
    return {
        "run_dir": str(ledger.root),
        "hash": graph.hash,
        "counts": {status: counts[status] for status in ("done", "reused", "failed", "skipped")},
        "failed": [
            {"id": job_id, "error": error, "log": str(ledger.log(job_id))}
            for job_id, error in sorted(scheduler.errors.items())
        ],
        "findings": dict(sorted(findings.items())),
        "selected": files.read_document(ledger.root / "selection.json")["selected"]
        if chosen
        else [],
        "report": scheduler.hashes.get("report") and str(ledger.root / "report/report.html"),
    }
