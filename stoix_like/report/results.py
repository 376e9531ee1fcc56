"""Gathers a result for every seed of every run, including those that failed or never started."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from etils.epath import Path

from stoix_like.config import population
from stoix_like.config.schema import RunConfig
from stoix_like.core.errors import RunError, UsageError
from stoix_like.core.settings import flatten_keys, format_value, settings_with
from stoix_like.core.system import SystemConfig
from stoix_like.storage import files, metrics
from stoix_like.storage.metrics import Line
from stoix_like.storage.run_directory import RunDirectory

Status = Literal["finished", "diverged", "failed", "unfinished", "missing"]

MAX_DEPTH = 3  # At which runs and sweeps are looked for in a folder.


@dataclass(frozen=True)
class Result:
    """Of one member."""

    system: str
    env: str
    settings: dict[str, Any]  # Those that set it apart from others of its system on its task.
    seed: int
    member: int
    run: Path
    status: Status
    cause: str = ""  # Of any status but `finished`.
    step: int = 0
    score: float | None = None  # Only if finished.
    episodes: int = 0
    fresh: bool = False  # Whether the score is from a final evaluation, or else the run's own last.
    config: dict[str, Any] = field(default_factory=dict, repr=False)  # By dotted key.
    lines: list[Line] = field(default_factory=list, repr=False)

    @property
    def label(self) -> str:
        return in_words(self.settings)

    def curve(self, against: str = "step") -> tuple[list[float], list[float]]:
        evaluations = [line for line in self.lines if "eval/return" in line]
        return [x[against] for x in evaluations], [x["eval/return"] for x in evaluations]


def in_words(settings: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={format_value(value)}" for key, value in settings.items())


def collect(folders: Sequence[Path]) -> list[Result]:
    """Each folder is a run, a sweep, or has some of them inside."""
    found: dict[tuple[str, int], Result] = {}
    for folder in folders:
        if not folder.exists():
            raise UsageError(f"{folder} does not exist.")
        if not (results := list(_within(folder, MAX_DEPTH))):
            raise UsageError(f"{folder} has no run and no sweep.")
        found = {(str(files.absolute(x.run)), x.member): x for x in results} | found
    return sorted(_told_apart(list(found.values())), key=_order)


def of_run(run: RunDirectory) -> list[Result]:
    with files.failing_as(f"{run.path} cannot be read", UsageError):
        info, saved = run.read_info() or {}, run.read_config() or {}
        lines = metrics.by_member(metrics.read_lines(run.metrics))
        final = files.read_document(run.evaluation) if run.evaluation.exists() else {}
        results = []
        for index, member in enumerate(population.members_in(saved)):
            who = (saved["system"]["name"], saved["env"]["name"], member.settings, member.seed)
            config = dict(flatten_keys(saved)) | member.settings
            result = Result(*who, index, run.path, "finished", config=config)
            own = run.member(index).read_info() if run.member(0).path.exists() else info
            result = dataclasses.replace(result, lines=lines.get(index, []))
            results.append(_judged(result, info, own or {}, final))
        return results


def _judged(result: Result, info: dict, own: dict, final: dict) -> Result:
    """`own` is the run.json of the member's own run, where it has one."""
    last = next((x for x in reversed(result.lines) if "eval/return" in x), None)
    step = result.lines[-1]["step"] if result.lines else 0
    for x in (x for x in info["diverged"] if x["member"] == result.member):
        return dataclasses.replace(result, status="diverged", cause=x["cause"], step=x["step"])
    # A run whose status is `failed` only for other members' sake has reached its end.
    goal, total = result.config["stop_at_return"], result.config["total_steps"]
    ended = last and (step >= total or (goal is not None and last["eval/return"] >= goal))
    if not (last and ended and own.get("status") in ("finished", "failed")):
        status: Status = "failed" if own.get("status") == "failed" else "unfinished"
        cause = f"{own.get('status', 'not started')} at step {step:,} of {total:,}"
        return dataclasses.replace(result, status=status, cause=cause, step=step)
    for x in final.get("members", ()):
        if (x["member"], x["step"]) == (result.member, step):
            score = {"score": x["mean_return"], "episodes": final["episodes"], "fresh": True}
            return dataclasses.replace(result, step=step, **score)
    return dataclasses.replace(
        result, step=step, score=last["eval/return"], episodes=last["eval/episodes"]
    )


def _within(folder: Path, depth: int) -> Iterator[Result]:
    if (folder / "plan.json").exists():
        yield from _of_sweep(folder)
    elif (folder / "run.json").exists():
        try:
            yield from of_run(RunDirectory(folder))
        except (UsageError, RunError) as error:  # One bad run must not cost the report.
            yield Result("?", "?", {}, 0, 0, folder, "failed", _without(folder, str(error)))
    elif depth:
        for child in files.children(folder):
            yield from _within(child, depth - 1) if child.is_dir() else ()


def _of_sweep(folder: Path) -> Iterator[Result]:
    """The plan says what there should be."""
    plan = files.read_document(folder / "plan.json")
    files.require_version(plan, folder / "plan.json", "schema_version")
    with files.failing_as(f"{folder / 'plan.json'} is not a sweep's plan", UsageError):
        for job in (job for job in plan["jobs"] if job["kind"] == "train"):
            yield from _of_job(folder, job["id"], job["settings"])


def _of_job(folder: Path, job_id: str, asked: dict[str, Any]) -> Iterator[Result]:
    run, grid = RunDirectory(folder / asked["run"]), asked["grid"]
    errors = (folder / "ledger" / x / "error.txt" for x in (job_id, f"evaluate{job_id[5:]}"))
    error = next((_without(folder, x.read_text().strip()) for x in errors if x.exists()), "")
    try:
        results = of_run(run) if (run.path / "config.yaml").exists() else []
    except UsageError as fault:
        results, error = [], error or _without(folder, str(fault))
    for index, (*point, seed) in enumerate(itertools.product(*grid.values(), asked["seeds"])):
        tried = asked["point"] | dict(zip(grid, point, strict=True))
        settings = {key.removesuffix(".name"): value for key, value in sorted(tried.items())}
        absent = Result(
            "", asked["env"], {}, seed, index, run.path, "missing", "it has not started"
        )
        result = results[index] if index < len(results) else absent
        if error and result.status != "diverged":
            result = dataclasses.replace(result, status="failed", cause=error, score=None)
        yield dataclasses.replace(result, system=asked["system"], settings=settings)


def _told_apart(results: list[Result]) -> Iterator[Result]:
    """Runs that differ in more than their seeds get the settings in which they differ."""
    groups = collections.defaultdict(list)
    for result in results:
        groups[result.system, result.env, result.label].append(result)
    schema = RunConfig(system=SystemConfig())
    incidental = tuple(f"{key}." for key in settings_with(schema, "defines_method", False))
    for group in groups.values():
        configs = [result.config for result in group if result.config]
        keys = sorted({key for x in configs for key in x if not f"{key}.".startswith(incidental)})
        keys = [key for key in keys if any(x.get(key) != configs[0].get(key) for x in configs)]
        for result in group:
            own = {key: result.config[key] for key in keys if key in result.config}
            yield dataclasses.replace(result, settings=result.settings | own)


def _order(result: Result) -> tuple:
    values = [
        (k, x if isinstance(x, int | float) else 0, str(x)) for k, x in result.settings.items()
    ]
    return result.env, result.system, values, result.seed, result.run.name


def _without(folder: Path, message: str) -> str:
    """A report names no absolute path."""
    return message.replace(str(files.absolute(folder)), files.absolute(folder).name)
