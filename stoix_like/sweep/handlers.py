"""What each kind of job does. Imports are local, so that a job loads only what it needs."""

import collections
from collections.abc import Sequence

from stoix_like.core.errors import CheckpointsLost, Diverged, Unreadable, UsageError
from stoix_like.storage import files, metrics
from stoix_like.storage.run_directory import MAX_EVALUATION_BYTES, RunDirectory
from stoix_like.sweep.graph import Hashes, Job
from stoix_like.sweep.ledger import Ledger


def perform(job: Job, ledger: Ledger, inputs: Hashes, allowed: Sequence[str]) -> None:
    """Does a job in this process, and writes its outputs in the sweep's folder.

    `inputs` has the hashes of its input files, and `allowed` names the user's modules that may be
    imported.
    """
    run = RunDirectory(ledger.root / job.settings.get("run", ""))
    if job.kind == "train":
        _train(job, ledger, run, ledger.recorded(job, inputs), allowed)
    elif job.kind == "evaluate":
        from stoix_like.sweep import final_evaluation

        scores = final_evaluation.evaluate(run, job.settings, allowed)
        files.write_json(run.evaluation, scores, MAX_EVALUATION_BYTES)
    elif job.kind == "diagnose":
        from stoix_like.report import diagnosis, results

        files.write_json(run.failure_report, diagnosis.failure_report(results.of_run(run)))
    elif job.kind == "select":
        from stoix_like.report import distinctions, results, selection

        spellings = files.read_document(ledger.root / "plan.json")["spellings"]
        found, _ = distinctions.distinguished(results.collect([ledger.root]))
        chosen = selection.to_json(found, ledger.root, spellings)
        files.write_json(ledger.root / "selection.json", chosen)
    else:
        from stoix_like.report import writing

        writing.write([ledger.root], ledger.root / "report", job.settings["bounds"], owned=True)


def _train(
    job: Job, ledger: Ledger, run: RunDirectory, recorded: Hashes | None, allowed: Sequence[str]
) -> None:
    """Trains or resumes a run. One that its checkpoints cannot repair is set aside and redone."""
    from stoix_like.config import catalogue
    from stoix_like.core.settings import nest_keys
    from stoix_like.experiment.run import train

    settings = job.settings
    job_keys = {"env.name": settings["env"], "seeds": settings["seeds"], "run_dir": str(run.path)}
    job_keys |= {"allow": list(allowed), "cluster.detect": False}
    grid = {f"grid.{key}": values for key, values in settings["grid"].items()}
    given = settings.get("inherited", {}) | settings["overrides"] | settings["point"]
    overrides = nest_keys(given | grid | job_keys)
    if damage := _damage(job, ledger, run, recorded):
        print(ledger.set_aside(job, run.path, damage))
    ledger.forget(job)
    try:
        train(catalogue.find_system(settings["system"]), overrides, owns_process=True)
    except Diverged as error:  # Divergence is a result, which the diagnosis job reports.
        print(error)
    except (Unreadable, CheckpointsLost) as error:
        print(ledger.set_aside(job, run.path, str(error).partition("Nothing was")[0].strip()))
        _train(job, ledger, run, None, allowed)


def _damage(job: Job, ledger: Ledger, run: RunDirectory, recorded: Hashes | None) -> str | None:
    """Why the run cannot be resumed, or None. Resuming deals with damaged checkpoints itself."""
    from stoix_like.policies.readers.settings import saved_settings

    if not run.path.exists():
        return None
    now = ledger.hashes(job.outputs) if recorded else {}
    for path in (x for x in now if now[x] != (recorded or {}).get(x)):
        if not path.endswith("/checkpoints"):
            return f"{path} has changed since it was written."
    try:
        saved_settings(run)
        collections.deque(metrics.iter_lines(run.metrics), maxlen=0)
    except UsageError as error:
        return str(error)
    return None
