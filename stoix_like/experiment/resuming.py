"""Finds where a run stands: its newest whole checkpoint, and the lines that lead up to it."""

import math
from dataclasses import dataclass, field
from typing import Any

from etils.epath import Path

from stoix_like.core.records import LearnerState
from stoix_like.experiment.plan import Plan
from stoix_like.experiment.standings import Standings
from stoix_like.runtime import hosts
from stoix_like.storage import checkpoints, metrics
from stoix_like.storage.metrics import Line
from stoix_like.storage.run_directory import RunDirectory
from stoix_like.storage.trees import Unreadable


@dataclass
class Start:
    standings: Standings
    step: int = 0
    state: LearnerState | None = None
    lacks_replay: bool = False
    learning_from: int = 0  # The first iteration that learns, if the replay is being refilled.
    wall_s: float = 0.0
    lines: list[Line] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def find_start(plan: Plan, directory: RunDirectory) -> Start:
    """Collective. Damaged checkpoints are set aside, but only once an older one has been read."""
    if not checkpoints.saved_steps(directory.checkpoints):
        return Start(Standings.fresh(len(plan.members)))
    lines = metrics.read_lines(directory.metrics)
    try:
        start, faults = checkpoints.newest_whole(directory.checkpoints, lambda x: _read(plan, x))
    except Unreadable as error:
        advice = "Nothing was changed. To start again from step 0, move that folder away."
        raise Unreadable(f"{error}\n{advice}") from error
    for step, fault in faults.items():
        damaged = directory.checkpoints / str(step)
        place = hosts.from_leader(lambda x=damaged: str(checkpoints.set_aside(x)))  # type: ignore[misc]
        start.warnings.append(f"{fault}. It is kept as {place}, and step {start.step} is used.")
    # The lines after the checkpoint are about to be written again.
    start.lines = [line for line in lines if line["step"] <= start.step]
    if any(line["step"] == start.step and "train/return" in line for line in start.lines):
        start.standings.tallies = Standings.fresh(len(plan.members)).tallies
    return start


def _read(plan: Plan, checkpoint: Path) -> Start:
    progress: dict[str, Any] = checkpoints.read_progress(checkpoint)
    runtime, template = plan.runtime, plan.runtime.abstract_state
    start = Start(Standings.from_json(progress), progress["step"], wall_s=progress["wall_s"])
    if plan.loader:
        plan.loader.require_same(progress["dataset"])
    start.learning_from = progress["learning_from"]
    start.lacks_replay = template.buffer_state is not None and not progress["has_replay"]
    if start.lacks_replay:
        template, size = template._replace(buffer_state=None), runtime.steps_per_iteration
        asked = math.ceil(plan.config.checkpoint.refill_steps / size) - 1
        idle = max(runtime.system.warmup_rollouts, asked)
        start.learning_from = start.step // size + idle
        start.warnings.append(
            f"{checkpoint} has no replay. {(idle + 1) * size:,} steps refill it before learning"
            " goes on, so this run will differ from an unbroken one."
        )
    start.state = checkpoints.restore(checkpoint, template)
    return start
