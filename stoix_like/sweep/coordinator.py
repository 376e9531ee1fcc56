"""Runs or resumes a sweep in its folder."""

import collections
import contextlib
import hashlib
import importlib
import json
from collections.abc import Callable
from typing import Any

import jax

from stoix_like.core.errors import UsageError, require_extra
from stoix_like.platform.signals import Interrupts
from stoix_like.report import baselines, distinctions, layout, names, results, spreadsheet
from stoix_like.storage import files
from stoix_like.storage.run_directory import RunDirectory
from stoix_like.sweep import code_changes, planning, reuse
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
    ledger = Ledger(directory.path) if directory else None
    trained = reuse.earlier_trainings(ledger, _job_ids(earlier)) if ledger else []
    graph = planning.plan(config, preset, options.allow, trained)
    sheet = spreadsheet.read(files.path_of(config.baselines)) if config.baselines else None
    graph, notes = _presented(graph, config, sheet)
    changes = code_changes.find(graph.jobs, ledger) if ledger else []
    if changes and config.changed_code == "warn":  # The report must say so too.
        graph = graph.with_report({"code": {k: x for y in changes for k, x in y.modules.items()}})
    written = graph.to_json({}, {})  # A hash for each file will about double it.
    files.require_readable(files.path_of("plan.json"), written, 2 * len(json.dumps(written)))
    if options.dry_run:
        return written | {"changed": list(map(str, changes)), "notes": notes}
    directory = directory or RunDirectory.fresh("sweep")
    trainings = sum(job.kind == "train" for job in graph.jobs)
    engine.open(Ledger(directory.path), trainings)
    scheduler = Scheduler(graph, engine, options.allow, say)
    with Interrupts().handled() as interrupts, interrupts.deferred(), directory.claimed():
        sizes = f"{trainings:,} population{'s' * (trainings > 1)} in {len(graph.jobs):,} jobs"
        pace = f"{engine.caps['accelerator']} at a time"
        say(f"{sizes}, {pace}, with the {preset} presets, in {directory.path}")
        if sheet:
            copy = baselines.kept_copy(directory.path, graph.jobs[-1].settings["baselines"])
            files.write_atomic(files.make_folder(copy.parent) / copy.name, sheet.content)
        if config.changed_code == "retrain":
            while changes:
                code_changes.start_again(changes.pop(), scheduler.ledger)
        for note in code_changes.notes(changes):
            say(f"warning: {note}")
        _write_plan(graph, scheduler)
        try:
            scheduler.run(interrupts.check)
        finally:
            engine.close()
            _write_plan(graph, scheduler)
            if interrupts.received:
                say(f"Stopped. The same command with run_dir={directory.path} goes on.")
    changes = code_changes.find(graph.jobs, scheduler.ledger)  # With edits made while it ran.
    notes += code_changes.notes(changes) + code_changes.unrecorded(graph.jobs, scheduler.ledger)
    return _outcome(graph, scheduler) | {"changed": list(map(str, changes)), "notes": notes}


def _presented(
    graph: Graph, config: SweepConfig, sheet: spreadsheet.Sheet | None
) -> tuple[Graph, list[str]]:
    """Gives the report its names and baselines, which are checked now and not after training."""
    if not (config.names or config.variants or sheet):
        return graph, []
    planned, notes = distinctions.distinguished(results.as_planned(graph.to_json({}, {})))
    shown = names.checked(config.names, planned)
    planned, tasks = names.applied(shown, planned)
    graph = graph.with_report({"names": shown})
    if not sheet:
        return graph, notes
    file = {"name": sheet.path.name, "sha256": hashlib.sha256(sheet.content).hexdigest()}
    notes += baselines.imported(sheet, planned, tasks)[1]
    return graph.with_report({"baselines": file}), notes


def _job_ids(plan: dict[str, Any]) -> set[str]:
    with contextlib.suppress(KeyError, TypeError):  # A damaged plan is rewritten.
        return {job["id"] for job in plan["jobs"]}
    return set()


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
    parts = layout.parts_of(graph.to_json({}, {}))
    wanted = {(part.run, member) for part in parts for member in part.members}
    findings: collections.Counter = collections.Counter()
    for job in (
        x for x in graph.jobs if x.kind == "diagnose" and scheduler.hashes.get(x.outputs[0])
    ):
        found = files.read_document(ledger.root / job.outputs[0])["findings"]
        found = [x for x in found if (job.settings["run"], x["member"]) in wanted]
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
