"""What each kind of job does. Each imports only what it needs."""

from collections.abc import Sequence

from stoix_like.core.errors import Diverged, UsageError
from stoix_like.storage import files, metrics
from stoix_like.storage.run_directory import RunDirectory
from stoix_like.sweep.graph import Hashes, Job
from stoix_like.sweep.ledger import Ledger


def perform(job: Job, ledger: Ledger, inputs: Hashes, allowed: Sequence[str]) -> None:
    run = RunDirectory(ledger.root / job.settings.get("run", ""))
    recorded = ledger.recorded(job, inputs)
    if job.kind == "train":
        _train(job, ledger, run, recorded, allowed)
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
    """A run that was damaged is mended from its checkpoints, or else set aside and done again."""
    from stoix_like.config import catalogue
    from stoix_like.core.settings import nest_keys
    from stoix_like.experiment.run import train
    from stoix_like.storage.trees import Unreadable

    asked = job.settings
    own = {"env.name": asked["env"], "seeds": asked["seeds"], "run_dir": str(run.path)}
    own |= {"allow": list(allowed), "cluster.detect": False}
    grid = {f"grid.{key}": values for key, values in asked["grid"].items()}
    overrides = nest_keys(asked["overrides"] | asked["point"] | grid | own)
    if fault := _fault(job, ledger, run, recorded):
        print(f"{fault} The run is kept as {ledger.set_aside(run.path)}, and starts again.")
    ledger.forget(job)
    try:
        train(catalogue.find_system(asked["system"]), overrides, owns_process=True)
    except Diverged as error:  # A result like any other, for the diagnosis to tell.
        print(error)
    except Unreadable as error:
        print(f"{error}\nThe run is kept as {ledger.set_aside(run.path)}, and starts again.")
        _train(job, ledger, run, None, allowed)


def _fault(job: Job, ledger: Ledger, run: RunDirectory, recorded: Hashes | None) -> str | None:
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
