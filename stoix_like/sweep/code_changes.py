"""Finds a sweep's jobs that ran with another version of the user's code than there is now."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from stoix_like.config import catalogue
from stoix_like.core import user_code
from stoix_like.core.errors import UsageError
from stoix_like.report.results import abridged
from stoix_like.storage import files
from stoix_like.storage.run_directory import RunDirectory
from stoix_like.sweep.graph import Job
from stoix_like.sweep.ledger import Ledger


class Change(NamedTuple):
    """A training or evaluation job, and the present versions of its modules that have changed."""

    job: Job
    modules: dict[str, str | None]  # None for one that is gone.

    def __str__(self) -> str:
        return f"{abridged(list(self.modules))} changed since {self.job.id} ran."


def find(jobs: Sequence[Job], ledger: Ledger) -> list[Change]:
    """The jobs whose code has changed, finished or not. A run is named once, by its first."""
    present = functools.cache(lambda module: user_code.versions([module]).get(module))
    changes: dict[str, Change] = {}
    for job in _with_user_code(jobs):
        if (run := job.settings["run"]) in changes:
            continue
        with contextlib.suppress(UsageError):  # Its job deals with a damaged run.
            recorded = _recorded(job, RunDirectory(ledger.root / run))
            modules = {x for code in recorded for x in code if code[x] != present(x)}
            if modules:
                changes[run] = Change(job, {x: present(x) for x in sorted(modules)})
    return list(changes.values())


def notes(changes: Sequence[Change]) -> list[str]:
    """What to say of changes that are left as they are."""
    modules = abridged(sorted({name for change in changes for name in change.modules}))
    return [
        f"The code of {modules} has changed since {len(changes):,} of the jobs ran. Their results"
        " are kept, and the report says so. To do them again, add changed_code=retrain"
    ] * bool(changes)


def unrecorded(jobs: Sequence[Job], ledger: Ledger) -> list[str]:
    """A note on runs of the user's code that have no version of it, as those of release 0.1.0."""
    runs = []
    for job in (job for job in _with_user_code(jobs) if job.kind == "train"):
        with contextlib.suppress(UsageError):
            info = (run := RunDirectory(ledger.root / job.settings["run"])).read_info()
            runs += [run.path.name] if info and "code" not in info else []
    problem = "These runs do not record the version of your code, so a change cannot be told"
    return [f"{problem}: {abridged(runs)}."] * bool(runs)


def start_again(change: Change, ledger: Ledger) -> None:
    """Makes the scheduler do the job again. A run is moved to `outdated/`, and never deleted."""
    if change.job.kind == "train":
        run = RunDirectory(ledger.root / change.job.settings["run"])
        with run.claimed():  # Refuses a run that a process of an earlier launch still trains.
            ledger.forget(change.job)
        ledger.set_aside(change.job, run.path, str(change), "outdated")
    else:
        ledger.forget(change.job)


def _with_user_code(jobs: Sequence[Job]) -> list[Job]:
    """The training and evaluation jobs of a system, task or torso of the user's."""
    runs = set()
    for planned in (job.settings for job in jobs if job.kind == "train"):
        torso = (planned["overrides"] | planned["point"]).get("network.module")
        if user_code.modules_in([planned["system"], catalogue.code_of(planned["env"]), torso]):
            runs.add(planned["run"])
    return [x for x in jobs if x.kind in ("train", "evaluate") and x.settings["run"] in runs]


def _recorded(job: Job, run: RunDirectory) -> list[Mapping[str, str]]:
    """The versions with which the job has done any work."""
    if job.kind == "evaluate":
        return run.read_evaluation().get("code", [])
    members = (RunDirectory(folder) for folder in files.children(run.member(0).path.parent))
    infos = [x.read_info() or {} for x in [*members] or [run]]
    return [code for x in infos if x.get("step") or x.get("diverged") for code in x.get("code", [])]
