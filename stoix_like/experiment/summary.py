"""What a person is shown when a run ends."""

import importlib
import shlex
import statistics
from collections.abc import Sequence

from stoix_like.core import user_code
from stoix_like.experiment.console import score
from stoix_like.experiment.plan import MAX_NAMED, Plan
from stoix_like.runtime import hosts
from stoix_like.runtime.interrupts import in_background
from stoix_like.storage import checkpoints, files, metrics
from stoix_like.storage.metrics import Line
from stoix_like.storage.run_directory import RunDirectory


@hosts.leader_only
def prepare_to_draw() -> None:
    """Matplotlib is slow to import, so that is done while the run waits for its devices."""
    in_background(lambda: importlib.import_module("stoix_like.experiment.curve"))


def draw(plan: Plan, directory: RunDirectory, lines: list[Line]) -> None:
    from stoix_like.experiment import curve

    picture = curve.draw(lines, plan.title, plan.config.step_unit, _points(plan))
    files.write_whole(directory.curve, picture)


def rows(
    plan: Plan, directory: RunDirectory, command: Sequence[str], status: str, lines: list[Line]
) -> dict[str, str]:
    evaluations, path = [line for line in lines if "eval/return" in line], str(directory.path)
    table = {}
    if evaluations:
        table["return"] = (_of_members if plan.members[1:] else _of_one)(plan, evaluations)
    if steps := checkpoints.saved_steps(directory.checkpoints):
        table["checkpoint"] = str(directory.checkpoints / str(steps[-1]))
    if directory.curve.exists():
        table["curve"] = str(directory.curve)
    if status == "interrupted" and command:
        kept = [word for word in command if not word.startswith("run_dir=")]
        table["resume"] = shlex.join([*kept, f"run_dir={path}"])
    elif (steps or plan.one_by_one) and command:
        table["next"] = _evaluation(plan, command[0], path)
    return table


def _evaluation(plan: Plan, python: str, path: str) -> str:
    words = [python, "-m", "stoix_like", "evaluate", path]
    if plan.members[1:]:
        words.append("member=0")
    if plan.user_modules:
        words.append(f"allow={','.join(plan.user_modules)}")
    folders = user_code.search_path(plan.user_modules)
    return (folders and f"PYTHONPATH={shlex.quote(folders)} ") + shlex.join(words)


def _of_one(plan: Plan, evaluations: list[Line]) -> str:
    returns = metrics.evaluation_returns(evaluations)
    last, best = max(returns), checkpoints.best_first(list(returns), returns)[0]
    text = (
        f"{score(returns[last])} over {evaluations[-1]['eval/episodes']} episodes{plan.evaluated}"
    )
    return text if best == last else f"{text} (best: {score(returns[best])} at step {best:,})"


def _of_members(plan: Plan, evaluations: list[Line]) -> str:
    """A line for each of the best points of the grid."""
    latest = {i: own[-1] for i, own in metrics.by_member(evaluations).items()}
    end = 0 if plan.one_by_one else evaluations[-1]["step"]  # Which diverged members did not reach.
    results = []
    for label, members in _points(plan).items():
        ends = [latest[i] for i in members if i in latest and latest[i]["step"] >= end]
        if returns := [line["eval/return"] for line in ends]:
            mean = statistics.fmean(returns)
            spread = f"{score(min(returns))} to {score(max(returns))}"
            seeds = f"{len(returns)} seeds, from {spread}" if returns[1:] else "1 seed"
            results.append((mean, f"{score(mean)} over {seeds}{label and ' with '}{label}"))
    texts = [text for _, text in sorted(results, reverse=True)]
    return "\n".join(texts[:MAX_NAMED] + ["..."] * (len(texts) > MAX_NAMED))


def _points(plan: Plan) -> dict[str, list[int]]:
    """The members at each point of the grid."""
    points: dict[str, list[int]] = {}
    for index, member in enumerate(plan.members):
        label = ", ".join(f"{name}={value:g}" for name, value in member.floats.items())
        points.setdefault(label, []).append(index)
    return points
