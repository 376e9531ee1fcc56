"""Finds where a run stands: its newest whole checkpoint, and the lines that lead up to it."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from etils.epath import Path

from stoix_like.core.types import LearnerState
from stoix_like.experiment.build import Experiment
from stoix_like.experiment.status import PopulationStatus
from stoix_like.platform import hosts
from stoix_like.storage import checkpoints, metrics
from stoix_like.storage.metrics import Line
from stoix_like.storage.run_directory import RunDirectory
from stoix_like.storage.trees import Unreadable


class ResumePoint(NamedTuple):
    """What the host needs in order to go on with a run."""

    status: PopulationStatus
    lines: list[Line]  # Of metrics.jsonl, up to `step`.
    step: int = 0
    wall_s: float = 0.0
    learning_from: int = 0  # The first iteration that learns, if the replay is being refilled.
    lacks_replay: bool = False
    warnings: Sequence[str] = ()


def find_resume_point(
    experiment: Experiment, directory: RunDirectory
) -> tuple[ResumePoint, LearnerState | None]:
    """Where to go on from, and the restored learner state unless the run is new. Collective.

    Damaged checkpoints are set aside, but only once an older one has been read.
    """
    fresh, folder = PopulationStatus.fresh(len(experiment.members)), directory.checkpoints
    if not checkpoints.saved_steps(folder):
        return ResumePoint(fresh, []), None
    lines = metrics.read_lines(directory.metrics)
    try:
        (start, state), faults = checkpoints.newest_readable(folder, lambda x: _read(experiment, x))
    except Unreadable as error:
        advice = "Nothing was changed. To start again from step 0, move that folder away."
        raise Unreadable(f"{error}\n{advice}") from error
    warnings = list(start.warnings)
    for step, fault in faults.items():
        place = hosts.from_leader(functools.partial(checkpoints.set_aside, folder / str(step)))
        warnings.append(f"{fault}. It is kept as {place}, and step {start.step} is used.")

    # The lines after the checkpoint are about to be written again.
    lines = [line for line in lines if line["step"] <= start.step]
    if any(line["step"] == start.step and "train/return" in line for line in lines):
        start = start._replace(status=PopulationStatus(fresh.accumulators, start.status.diverged))
    return start._replace(lines=lines, warnings=warnings), state


def _read(experiment: Experiment, checkpoint: Path) -> tuple[ResumePoint, LearnerState]:
    progress, runtime = checkpoints.read_progress(checkpoint), experiment.runtime
    facts = {key: progress[key] for key in ("step", "wall_s", "learning_from")}
    start = ResumePoint(PopulationStatus.from_json(progress), [], **facts)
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
    return start, checkpoints.restore(checkpoint, template)
