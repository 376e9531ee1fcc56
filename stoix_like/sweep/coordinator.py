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


def sweep(config: SweepConfig, options: Invocation, say: Callable[[str], None]) -> dict[str, Any]:
    """Plans a sweep, and runs those of its jobs that are not already done.

    Args:
        config: The sweep file, with the command line's overrides.
        options: The folder, whether this is a dry run, and the modules that may be imported.
        say: Prints one line of progress.

    Returns:
        The plan in a dry run, and otherwise a summary of how the jobs ended.
    """
    jax.config.update("jax_platforms", "cpu")  # Checking a task must not occupy an accelerator.
    directory = RunDirectory.at(options.run_dir) if options.run_dir else None
    earlier = _earlier_plan(directory) if directory else {}
    engine = _engine(config)
    # A sweep keeps its presets when it moves to another kind of machine.
    preset = str(config.overrides.get("preset") or earlier.get("preset") or "").lower()
    preset = preset or ("accelerator" if engine.accelerated() else "cpu")
    graph = planning.plan(config, preset, options.allow)
    written = graph.to_json({}, {})  # A hash for each file will about double it.
    files.require_readable(files.path_of("plan.json"), written, 2 * len(json.dumps(written)))
    if options.dry_run:
        return written
    directory = directory or RunDirectory.fresh("sweep")
    trainings = sum(job.kind == "train" for job in graph.jobs)
    engine.open(Ledger(directory.path), trainings)
    scheduler = Scheduler(graph, engine, options.allow, say)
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
    """The plan.json that an earlier invocation left in the folder, or else an empty dict."""
    if (directory.path / "run.json").exists():
        raise UsageError(f"run_dir={directory.path} is a run. A sweep needs a folder of its own.")
    if not (file := directory.path / "plan.json").exists():
        others = [x for x in ("selection.json", "report") if (directory.path / x).exists()]
        if others and not (directory.path / "ledger").exists():
            raise UsageError(
                f"run_dir={directory.path} has {others[0]}, which a sweep would replace. A sweep"
                " needs a folder of its own."
            )
        return {}
    try:
        plan = files.read_document(file)
    except UsageError:
        if (directory.path / "ledger").exists():  # A sweep wrote it, so it can be rewritten.
            return {}
        raise
    files.require_version(plan, file, "schema_version")
    return plan


def _write_plan(graph: Graph, scheduler: Scheduler) -> None:
    """Writes plan.json with the jobs' current statuses, one job on each line."""
    plan = graph.to_json(scheduler.hashes, scheduler.statuses)
    for job in plan["jobs"]:
        job["status"] = job["status"].replace("reused", "done")
    jobs = ",\n".join(map(json.dumps, plan.pop("jobs")))
    text = f'{json.dumps(plan)[:-1]}, "jobs": [\n{jobs}\n]}}\n'
    files.write_atomic(scheduler.ledger.root / "plan.json", text)


def _outcome(graph: Graph, scheduler: Scheduler) -> dict[str, Any]:
    """The command's result: job counts, failures, diagnoses and the selected settings."""
    ledger, counts = scheduler.ledger, collections.Counter(scheduler.statuses.values())
    reports = [x for job in graph.jobs if job.kind == "diagnose" for x in job.outputs]
    findings: collections.Counter = collections.Counter()
    for path in filter(scheduler.hashes.get, reports):
        found = files.read_document(ledger.root / path)["findings"]
        findings.update(kind for _, kind in {(x["member"], x["kind"]) for x in found})
    selected, trained = [], [job.id for job in graph.jobs if job.kind == "train"]
    if scheduler.hashes.get("selection.json"):
        selected = files.read_document(ledger.root / "selection.json")["selected"]
    return {
        "run_dir": str(ledger.root),
        "hash": graph.hash,
        "counts": {status: counts[status] for status in ("done", "reused", "failed", "skipped")},
        "failed": [
            {"id": job_id, "error": error, "log": str(ledger.log(job_id))}
            for job_id, error in sorted(scheduler.errors.items())
        ],
        "retrained": list(filter(None, map(ledger.take_notice, trained))),
        "findings": dict(sorted(findings.items())),
        "selected": selected,
        "report": scheduler.hashes.get("report") and str(ledger.root / "report/report.html"),
    }
