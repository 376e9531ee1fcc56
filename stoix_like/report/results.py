"""Gathers a result for each seed of each run, including those that failed or never started."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

from etils.epath import Path

from stoix_like.config import catalogue, layers, population
from stoix_like.core import user_code
from stoix_like.core.errors import RunError, UsageError
from stoix_like.core.settings import flatten_keys, format_value
from stoix_like.core.task_metrics import TAKEN
from stoix_like.policies.readers.settings import saved_settings
from stoix_like.report import layout
from stoix_like.storage import files, metrics
from stoix_like.storage.metrics import Line
from stoix_like.storage.run_directory import RunDirectory

T = TypeVar("T")
Status = Literal["finished", "diverged", "failed", "unfinished", "missing"]

MAX_DEPTH = 3  # How many levels of subfolders are searched for runs and sweeps.
MAX_LISTED = 5  # Names in a note.
ARGUMENTS = "env.kwargs."  # The keys that, with its id, make a task.


@dataclass(frozen=True)
class Result:
    """How one member of a run ended: one seed of one system on one task."""

    system: str  # Its column: the name of a system, a variant or a baseline.
    env: str  # The task: its id, with the arguments that set it apart from others with that id.
    settings: dict[str, Any]  # Those that set it apart from others of its system on its task.
    seed: int
    member: int
    run: Path
    status: Status
    cause: str = ""  # The reason for any status other than `finished`.
    step: int = 0
    score: float | None = None  # The mean final return, which only a finished run has.
    episodes: int = 0
    fresh: bool = False  # Whether the score is from a sweep's final evaluation on a fresh seed.
    config: dict[str, Any] = field(default_factory=dict, repr=False)  # By dotted key.
    lines: list[Line] = field(default_factory=list, repr=False)  # A `metrics.sample`.
    arguments: dict[str, Any] = field(default_factory=dict)  # The task's `env.kwargs`.
    env_id: str = ""
    notes: tuple[str, ...] = ()  # Where the run's files disagree.
    metrics: dict[str, float | None] = field(default_factory=dict)  # The task's own, with `score`.
    variant_of: str = ""  # The system, if the column is a sweep's variant.
    imported: bool = False  # Whether it is a baseline's, in which case `run` is the file.
    place: int = 0  # Orders the columns of variants, and those of baselines.
    code: tuple[dict[str, str], ...] = ()  # Each set of `user_code.versions` that it ran with.
    unrecorded: frozenset[str] = frozenset()  # The user's modules whose version is not known.

    @property
    def label(self) -> str:
        """The distinguishing settings, as they would be typed on the command line."""
        return in_words(self.settings)

    def curve(self, against: str = "step") -> tuple[list[float], list[float]]:
        """Each evaluation's value of `against`, which is `step` or `wall_s`, and its return."""
        evaluations = [line for line in self.lines if "eval/return" in line and against in line]
        return [x[against] for x in evaluations], [x["eval/return"] for x in evaluations]


def in_words(settings: Mapping[str, Any]) -> str:
    """Formats settings as `KEY=VALUE` words."""
    return " ".join(f"{key}={format_value(value)}" for key, value in settings.items())


def abridged(names: Sequence[str]) -> str:
    """The first few names, for a note."""
    more = f" and {len(names) - MAX_LISTED:,} more" if names[MAX_LISTED:] else ""
    return ", ".join(names[:MAX_LISTED]) + more


def grouped(items: Iterable[T], key: Callable[[T], Any]) -> dict[Any, list[T]]:
    """The items that share each key, in their original order."""
    groups: dict[Any, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def by_settings(results: Iterable[Result]) -> Iterable[list[Result]]:
    """Groups the results that have the same system, task and distinguishing settings."""
    return grouped(results, lambda x: (x.system, x.env, x.label)).values()


def collect(folders: Sequence[Path]) -> list[Result]:
    """The results in these folders, each a run, a sweep or a folder that contains some."""
    found: dict[tuple[str, int], list[Result]] = {}  # Variants may share a member.
    for folder in folders:
        if not folder.exists():
            raise UsageError(f"{folder} does not exist.")
        if not (results := list(_search(folder, MAX_DEPTH))):
            raise UsageError(f"{folder} has no run and no sweep.")
        found = grouped(results, lambda x: (str(files.absolute(x.run)), x.member)) | found
    return [x for same in found.values() for x in {x.system: x for x in same}.values()]


def of_run(run: RunDirectory) -> list[Result]:
    """The result of each member of a run, in the members' order."""
    with files.reraise_as(f"{run.path} cannot be read", UsageError):
        info, (values, _, notes) = run.read_info() or {}, saved_settings(run)
        saved, final = values or {}, run.read_evaluation()
        lines = metrics.by_member(metrics.sample(metrics.iter_lines(run.metrics)))
        results = []
        for index, member in enumerate(population.members_in(saved)):
            identity = (saved["system"]["name"], saved["env"]["name"], member.settings, member.seed)
            config = {key: x for key, x in flatten_keys(saved) if x != {}} | member.settings
            config |= _as_run(info, saved)
            facts: dict[str, Any] = {"config": config, "arguments": _arguments(config)}
            notes = tuple(_relative_to(run.path, note) for note in notes)
            result = Result(*identity, index, run.path, "finished", **facts, notes=notes)
            own = run.member(index).read_info() if run.member(0).path.exists() else info
            code = tuple(map(dict, (own or {}).get("code", ())))
            unrecorded = frozenset(modules_of(saved, info)).difference(*code)
            result = replace(result, lines=lines.get(index, []), code=code, unrecorded=unrecorded)
            results.append(_with_outcome(result, info, own or {}, final))
        return results


def modules_of(saved: Mapping[str, Any], info: Mapping[str, Any]) -> set[str]:
    """The user's modules that a run names in its config.yaml and its run.json."""
    env, torso = catalogue.code_of(saved["env"]["name"]), saved["network"].get("module")
    return user_code.modules_in([info.get("system"), env, torso])


def as_planned(plan: Mapping[str, Any]) -> list[Result]:
    """The results of a sweep before any of it has run."""
    return list(_of_plan(plan, Path(), lambda job: ([], "")))


def _as_run(info: dict, saved: dict) -> dict[str, Any]:
    """What the settings leave open: the hidden keys, and a subclass that kept its base's name."""
    name = saved["system"]["name"]
    is_subclass = name in catalogue.SYSTEMS and info.get("system", name) != name
    hidden = {"env.critic_only": info.get("env", {}).get("critic_only", [])}
    return hidden | ({"system.class": info["system"]} if is_subclass else {})


def _arguments(values: Mapping[str, Any]) -> dict[str, Any]:
    return {k.removeprefix(ARGUMENTS): x for k, x in values.items() if k.startswith(ARGUMENTS)}


def _with_outcome(result: Result, info: dict, own: dict, final: dict) -> Result:
    """Fills in a member's status, step and score.

    Args:
        result: The member, with its config and its metric lines.
        info: The run's run.json.
        own: The member's own run.json if it trained separately, and otherwise the run's.
        final: The run's evaluation.json, or an empty dict.
    """
    last = next((x for x in reversed(result.lines) if "eval/return" in x), None)
    step = result.lines[-1]["step"] if result.lines else 0
    for x in (x for x in info["diverged"] if x["member"] == result.member):
        return replace(result, status="diverged", cause=x["cause"], step=x["step"])
    # A member can have finished although its run is marked `failed` because of another member.
    total = result.config["total_steps"]
    if not (last and own.get("status") in ("finished", "failed") and _ended(result, last, own)):
        status: Status = "failed" if own.get("status") == "failed" else "unfinished"
        cause = f"{own.get('status', 'not started')} at step {step:,} of {total:,}"
        return replace(result, status=status, cause=cause, step=step)
    for x in final.get("members", ()):
        if (x["member"], x["step"]) == (result.member, step):
            score, episodes = x["mean_return"], final["episodes"]
            code = (*result.code, *map(dict, final.get("code", ())))
            result = replace(result, metrics=x.get("metrics", {}), code=code)
            return replace(result, step=step, score=score, episodes=episodes, fresh=True)
    logged = {key.removeprefix("eval/"): x for key, x in last.items() if key.startswith("eval/")}
    result = replace(result, metrics={name: x for name, x in logged.items() if name not in TAKEN})
    return replace(result, step=step, score=logged["return"], episodes=logged["episodes"])


def _ended(result: Result, last: Line, info: dict) -> bool:
    """Whether a member's `last` evaluation was at its end, which may come before `total_steps`."""
    config, step = result.config, result.lines[-1]["step"]
    goal, seconds = config["stop_at_return"], config.get("max_seconds")
    if step >= config["total_steps"] or (goal is not None and last["eval/return"] >= goal):
        return True
    out_of_time = bool(seconds and info["diverged"] and last["wall_s"] >= seconds)
    return last["step"] == step and (info["status"] == "finished" or out_of_time)


def _search(folder: Path, depth: int) -> Iterator[Result]:
    if (folder / "plan.json").exists():
        yield from _of_sweep(folder)
    elif (folder / "run.json").exists():
        try:
            yield from of_run(RunDirectory(folder))
        except (UsageError, RunError) as error:  # One unreadable run must not stop the report.
            yield Result("?", "?", {}, 0, 0, folder, "failed", _relative_to(folder, str(error)))
    elif depth:
        for child in files.children(folder):
            yield from _search(child, depth - 1) if child.is_dir() else ()


def _of_sweep(folder: Path) -> Iterator[Result]:
    """A result for every member that the sweep's plan lists, whether or not it has run."""
    plan = files.read_document(folder / "plan.json")
    files.require_version(plan, folder / "plan.json", "schema_version")
    with files.reraise_as(f"{folder / 'plan.json'} is not a sweep's plan", UsageError):
        yield from _of_plan(plan, folder, lambda job: _of_job(folder, job))


def _of_plan(
    plan: Mapping[str, Any], folder: Path, read: Callable[[dict], tuple[list[Result], str]]
) -> Iterator[Result]:
    """Puts members in their columns. `read` gives a training job's results and its error."""
    parts, jobs = layout.parts_of(plan), layout.trainings(plan)
    variants = layout.presentation(plan).get("variants", [])
    # An argument that a variant sets is a part of its method, and does not make another task.
    of_variants = {name for part in parts for name in part.arguments}
    of_variants -= {key.removeprefix(ARGUMENTS) for part in parts for key in part.tried}
    for part in parts:
        planned, (results, error) = jobs[part.run]["settings"], read(jobs[part.run])
        env, members = planned["env"], layout.members_of(planned)
        preset = dict(flatten_keys(layers.preset_env(env).kwargs))
        for index in part.members:
            overrides, seed = members[index]
            result = Result(
                "", env, {}, seed, index, folder / part.run, "missing", "it has not started"
            )
            result = replace(result, arguments=preset | _arguments(dict(flatten_keys(overrides))))
            result = results[index] if index < len(results) else result
            if error and result.status != "diverged":
                result = replace(result, status="failed", cause=error, score=None)
            if part.column in variants:
                notes = (*result.notes, *_other_task(part, overrides, of_variants))
                place = 1 + variants.index(part.column)
                result = replace(result, variant_of=planned["system"], place=place, notes=notes)
            settings = {key.removesuffix(".name"): overrides[key] for key in part.tried}
            arguments = {k: x for k, x in result.arguments.items() if k not in of_variants}
            yield replace(result, system=part.column, settings=settings, arguments=arguments)


def _other_task(part: layout.Part, overrides: Mapping[str, Any], among: set[str]) -> Iterator[str]:
    for name in part.arguments:
        if name in among and f"eval.env_kwargs.{name}" not in overrides:
            yield (
                f"{part.column} sets {ARGUMENTS}{name}, and is scored with it. To score all columns"
                f" alike, set eval.env_kwargs.{name}."
            )


def _of_job(folder: Path, job: dict[str, Any]) -> tuple[list[Result], str]:
    """The results of one training job, and any error in it or in its evaluation."""
    run, ids = (
        RunDirectory(folder / job["settings"]["run"]),
        (job["id"], f"evaluate{job['id'][5:]}"),
    )
    errors = (folder / "ledger" / x / "error.txt" for x in ids)
    error = next((_relative_to(folder, x.read_text().strip()) for x in errors if x.exists()), "")
    try:
        return of_run(run) if run.config.exists() else [], error
    except UsageError as fault:
        return [], error or _relative_to(folder, str(fault))


def _relative_to(folder: Path, message: str) -> str:
    """Shortens the folder's path in a message, so that a report names no absolute path."""
    return message.replace(str(files.absolute(folder)), files.absolute(folder).name)
