"""What each kind of job does. Imports are local, so that a job loads only what it needs."""

from collections.abc import Sequence

from stoix_like.core.errors import Diverged, UsageError
from stoix_like.storage import files, metrics
from stoix_like.storage.run_directory import RunDirectory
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

        files.write_json(run.evaluation, final_evaluation.evaluate(run, job.settings, allowed))
    elif job.kind == "diagnose":
        from stoix_like.report import diagnosis, results

        files.write_json(run.failure_report, diagnosis.failure_report(results.of_run(run)))
    elif job.kind == "select":
        from stoix_like.report import results, selection

        spellings = files.read_document(ledger.root / "plan.json")["spellings"]
        chosen = selection.to_json(results.collect([ledger.root]), ledger.root, spellings)
        files.write_json(ledger.root / "selection.json", chosen)
    else:
        from stoix_like.report import writing

        writing.write([ledger.root], ledger.root / "report", job.settings["bounds"])


def _train(
    job: Job, ledger: Ledger, run: RunDirectory, recorded: Hashes | None, allowed: Sequence[str]
) -> None:
    """Trains or resumes a run. One that its checkpoints cannot repair is set aside and redone."""
    from stoix_like.config import catalogue
    from stoix_like.core.settings import nest_keys
    from stoix_like.experiment.run import train
    from stoix_like.storage.trees import Unreadable

    settings = job.settings
    job_keys = {"env.name": settings["env"], "seeds": settings["seeds"], "run_dir": str(run.path)}
    job_keys |= {"allow": list(allowed), "cluster.detect": False}
    grid = {f"grid.{key}": values for key, values in settings["grid"].items()}
    overrides = nest_keys(settings["overrides"] | settings["point"] | grid | job_keys)
    if damage := _damage(job, ledger, run, recorded):
        print(f"{damage} The run is kept as {ledger.set_aside(run.path)}, and starts again.")
    ledger.forget(job)
    try:
        train(catalogue.find_system(settings["system"]), overrides, owns_process=True)
    except Diverged as error:  # Divergence is a result, which the diagnosis job reports.
        print(error)
    except Unreadable as error:
        print(f"{error}\nThe run is kept as {ledger.set_aside(run.path)}, and starts again.")
        _train(job, ledger, run, None, allowed)


def _damage(job: Job, ledger: Ledger, run: RunDirectory, recorded: Hashes | None) -> str | None:
    """Why the run cannot be resumed, or None. Resuming deals with damaged checkpoints itself."""
    if not run.path.exists():
        return None
    now = ledger.hashes(job.outputs) if recorded else {}
    for path in (x for x in now if now[x] != (recorded or {}).get(x)):
        if not path.endswith("/checkpoints"):
            return f"{path} has changed since it was written."
    try:
        run.read_config()
        metrics.read_lines(run.metrics)
    except UsageError as error:
        return str(error)
    return None
