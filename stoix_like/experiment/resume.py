"""Finds where a run stands: its newest whole checkpoint, which the other files are held against."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from etils.epath import Path

from stoix_like.core.errors import Unreadable
from stoix_like.core.types import LearnerState
from stoix_like.experiment.build import Experiment
from stoix_like.experiment.status import PopulationStatus
from stoix_like.platform import hosts
from stoix_like.storage import checkpoints, files, metrics
from stoix_like.storage.checkpoints import Scores
from stoix_like.storage.metrics import Line, Tally
from stoix_like.storage.progress import Progress, read_progress
from stoix_like.storage.run_directory import RunDirectory


class ResumePoint(NamedTuple):
    """What the host needs in order to go on with a run."""

    status: PopulationStatus
    scores: Scores  # Of the checkpoints.
    step: int = 0
    wall_s: float = 0.0
    learning_from: int = 0  # The first iteration that learns, if the replay is being refilled.
    lacks_replay: bool = False
    evaluated: bool = False  # Whether metrics.jsonl has an evaluation at `step`.
    latest_return: float | None = None
    warnings: Sequence[str] = ()
    stopping_lines: Sequence[Line] = ()  # The evaluation at `step`, if a callback stopped there.


class _Log(NamedTuple):
    """What metrics.jsonl says, up to a checkpoint."""

    tally: Tally  # Of as many lines as the checkpoint has counted.
    lines: list[Line]  # Those at the steps of checkpoints.
    latest_return: float | None


def find_resume_point(
    experiment: Experiment, directory: RunDirectory, info: dict[str, Any]
) -> tuple[ResumePoint, LearnerState | None]:
    """Where to go on from, and the restored learner state unless the run is new. Collective.

    `info` is run.json. Damaged checkpoints are set aside, but only once all else has been read.
    """
    fresh, folder = PopulationStatus.fresh(len(experiment.members)), directory.checkpoints
    if not (steps := checkpoints.saved_steps(folder)):
        directory.require_nothing_lost(info)
        return ResumePoint(fresh, Scores({}, set())), None
    try:
        read = functools.partial(_read, experiment)
        restored, faults = checkpoints.newest_readable(folder, read, to_resume=True)
    except Unreadable as error:
        advice = "Nothing was changed. To start again from step 0, choose another run_dir."
        raise Unreadable(f"{error}\n{advice}") from error
    start, state, progress = restored
    later = {step for step in steps if step > start.step}
    steps = [step for step in steps if step not in later]
    log = _read_log(directory.metrics, progress, set(steps))
    scores, gap = _scores(experiment, directory, steps, progress, log)
    warnings = [*start.warnings, *filter(None, [gap])]
    for step, fault in faults.items():
        place = hosts.from_leader(functools.partial(checkpoints.set_aside, folder / str(step)))
        warnings.append(f"{fault}. It is kept as {place}, and step {start.step} is used.")
    for step in sorted(later - set(faults)) if faults else ():  # One may be the best of the run.
        hosts.from_leader(functools.partial(checkpoints.set_aside, folder / str(step)))
    if info.get("status") in ("finished", "interrupted") and info.get("step") not in (
        start.step,
        *faults,
    ):
        warnings.append(
            f"run.json has step {info.get('step')}, but the newest checkpoint has {start.step}. The"
            " run goes on from there."
        )

    now = [line for line in log.lines if line["step"] == start.step]
    if any("train/return" in line for line in now):
        start = start._replace(status=PopulationStatus(fresh.accumulators, start.status.diverged))
    evaluated = any("eval/return" in line for line in now)
    if progress.get("asked_to_stop"):
        start = start._replace(stopping_lines=[line for line in now if "eval/return" in line])
    start = start._replace(scores=scores, evaluated=evaluated, latest_return=log.latest_return)
    return start._replace(warnings=warnings), state


def lines_until(path: Path, step: int) -> Iterator[Line]:
    """The lines of a metrics file that a resume keeps. The others are about to be written again."""
    return (line for line in metrics.iter_lines(path) if line["step"] <= step) if step else iter(())


def _read(experiment: Experiment, checkpoint: Path) -> tuple[ResumePoint, LearnerState, Progress]:
    progress, runtime = read_progress(checkpoint), experiment.runtime
    with files.reraise_as(f"{checkpoint} cannot be read: its progress is damaged", Unreadable):
        facts = {key: progress[key] for key in ("step", "wall_s", "learning_from")}
        start = ResumePoint(PopulationStatus.from_json(progress), Scores({}, set()), **facts)
    template = runtime.abstract_state
    if experiment.loader:
        experiment.loader.require_same(progress["dataset"])
    if template.buffer_state is not None and not progress["has_replay"]:
        template, size = template._replace(buffer_state=None), runtime.steps_per_iteration
        asked = math.ceil(experiment.config.checkpoint.refill_steps / size) - 1
        idle = max(runtime.system.warmup_rollouts, asked)
        warning = (
            f"{checkpoint} has no replay. {(idle + 1) * size:,} steps refill it before learning"
            " goes on, so this run will differ from an unbroken one."
        )
        refilled = start.step // size + idle
        start = start._replace(learning_from=refilled, lacks_replay=True, warnings=[warning])
    return start, checkpoints.restore(checkpoint, template), progress


def _read_log(path: Path, progress: Progress, steps: set[int]) -> _Log:
    counted, tally, lines, latest = Tally(*progress.get("log", ())), Tally(), [], list[Line]()
    for line in lines_until(path, progress["step"]):
        tally = tally.after(line) if tally.lines < counted.lines else tally
        if line["step"] in steps:
            lines.append(line)
        if "eval/return" in line:
            latest = [*latest, line] if latest and latest[0]["step"] == line["step"] else [line]
    return _Log(tally, lines, next(iter(metrics.evaluation_returns(latest).values()), None))


def _scores(
    experiment: Experiment, directory: RunDirectory, steps: list[int], newest: Progress, log: _Log
) -> tuple[Scores, str | None]:
    """The checkpoints' scores, and a warning if the log is not what the newest has seen.

    Only the log has the scores of release 0.1.0, and of an evaluation that came after its save.
    """
    returns, unknown = metrics.returns_of_members(log.lines), set(newest.get("unscored", ()))
    counted, due = Tally(*newest.get("log", ())), set()
    for step in steps:
        unknown.add(step)
        with contextlib.suppress(Unreadable, LookupError, TypeError):
            progress = read_progress(directory.checkpoints / str(step))
            returns |= checkpoints.recorded_returns(progress)
            every, total = (
                progress["config"]["eval"]["every_steps"],
                progress["config"]["total_steps"],
            )
            if step >= total or (every and step % every < experiment.runtime.steps_per_iteration):
                due.add(step)
            unknown -= {step} - set(newest.get("unscored", ()))

    silent = due - {line["step"] for line in log.lines}
    fault = None
    if log.tally.lines < counted.lines:
        missing = counted.lines - log.tally.lines
        fault = f"has a hole: it lacks {missing:,} of its {counted.lines:,} lines"
    elif log.tally != counted:
        fault = "has been changed"
    elif "log" not in newest and (silent or due - set(returns) - {newest["step"]}):
        fault = "has a hole: it lacks some of its lines"
    scores = Scores(
        {x: returns[x] for x in steps if x in returns}, unknown | (due if fault else set())
    )
    warning = f"{directory.metrics} {fault} up to step {newest['step']:,}."
    return scores, fault and f"{warning} No checkpoint is pruned because of that."
