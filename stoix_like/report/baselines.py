"""Turns other libraries' scores into results, on the tasks that a report has."""

from collections.abc import Iterator, Mapping, Sequence

from etils.epath import Path

from stoix_like.core.errors import UsageError
from stoix_like.report import names
from stoix_like.report.results import Result, abridged, grouped
from stoix_like.report.spreadsheet import Row, Sheet

MAX_METHODS = 32
MAX_SEEDS = 500  # Of one method on one task.
MAX_TASKS = 2000
STEP_TOLERANCE = 0.1  # Scores whose steps differ by more than this share get a note.


def kept_copy(sweep: Path, planned: Mapping[str, str]) -> Path:
    """Where a sweep keeps the file that its report's setting `baselines` describes."""
    return sweep / "ledger" / "baselines" / planned["sha256"][:16] / planned["name"]


def imported(
    sheet: Sheet, own: Sequence[Result], tasks: Mapping[str, str]
) -> tuple[list[Result], list[str]]:
    """A result for each seed in the sheet, and notes on what was left out.

    Args:
        sheet: The scores.
        own: The results beside which they will stand.
        tasks: The tasks that the sheet may name, with the names under which they are shown.
    """
    ids, columns = {x.env: x.env_id for x in own}, {x.system for x in own}
    envs: dict[str, str | None] = {}
    methods: dict[str, str] = {}  # By its lower case, the first spelling.
    rows = []
    for row in sheet.rows:
        if row.env not in envs:
            envs[row.env] = _task(sheet, row, tasks)
        if len(envs) > MAX_TASKS:
            raise sheet.error(row, f"a file has at most {MAX_TASKS:,} tasks.")
        if not (env := envs[row.env]):
            continue
        if (method := methods.setdefault(row.method.casefold(), row.method)) in columns:
            raise sheet.error(row, f"{method} is also a column of your own runs. Rename one.")
        if len(methods) > MAX_METHODS:
            raise sheet.error(row, f"a report takes at most {MAX_METHODS} methods from a file.")
        rows.append(row._replace(method=method, env=env))
    others = abridged([name for name, env in envs.items() if not env])
    if not rows:
        raise UsageError(
            f"{sheet.path} has no score on any of these tasks: {abridged(sorted(tasks))}. From row"
            f" {sheet.rows[0].number} on, it has {others}."
        )
    places, results = {name: x for x, name in enumerate(methods.values())}, []
    for (method, env), cell in grouped(rows, lambda x: (x.method, x.env)).items():
        for member, seed in enumerate(grouped(cell, lambda x: x.seed).values()):
            if member >= MAX_SEEDS:
                raise sheet.error(seed[0], f"a method has at most {MAX_SEEDS} seeds on a task.")
            results.append(_result(sheet, seed, member, ids[env], places[method]))
    left_out = f"{sheet.path.name} has tasks that were not run, which are left out: {others}."
    return results, [left_out] * bool(others)


def unequal_steps(results: Sequence[Result], tasks: Mapping[str, str]) -> Iterator[str]:
    """A note for each baseline that was scored after more or fewer steps than the runs were."""
    scored = [x for x in results if x.score is not None and x.step]
    ours = grouped((x for x in scored if not x.imported), lambda x: x.env)
    for method, seeds in grouped((x for x in scored if x.imported), lambda x: x.system).items():
        gaps = []
        for env, cell in grouped((x for x in seeds if x.env in ours), lambda x: x.env).items():
            theirs, own = (max(x.step for x in each) for each in (cell, ours[env]))
            if abs(theirs - own) > STEP_TOLERANCE * own:
                gaps.append(f"{theirs:,} against {own:,} on {tasks[env]}")
        if gaps:
            yield f"{method} was scored at other steps than the runs: {abridged(gaps)}."


def _task(sheet: Sheet, row: Row, tasks: Mapping[str, str]) -> str | None:
    """The task that a row names: by its id, its shown name, or its id without suite and module."""

    def without_suite(env: str) -> bool:
        env_id = env.partition(" ")[0]
        start = env_id.rfind(":") + 1 or env_id.find("/") + 1
        return names.is_task(env_id[:start] + row.env, env)

    matches = [env for env, name in tasks.items() if row.env in (env, name)]
    matches = matches or [env for env in tasks if names.is_task(row.env, env)]
    matches = matches or [env for env, x in tasks.items() if x.casefold() == row.env.casefold()]
    matches = matches or list(filter(without_suite, tasks))
    if matches[1:]:
        raise sheet.error(row, f"the env {row.env} could be {' or '.join(sorted(matches))}.")
    return next(iter(matches), None)


def _result(sheet: Sheet, rows: list[Row], member: int, env_id: str, place: int) -> Result:
    """One seed. Its score is in its row without a step, or else in that with the last step."""
    by_step: dict[int | None, Row] = {}
    for row in rows:
        if (first := by_step.setdefault(row.step, row)) is not row:
            when = "" if row.step is None else f" at step {row.step:,}"
            raise sheet.error(
                row,
                f"seed {row.seed} of {row.method} on {row.env} already has a score{when}, in row"
                f" {first.number}.",
            )
    steps = sorted(step for step in by_step if step is not None)
    last = by_step.get(None) or by_step[steps[-1]]
    return Result(
        *(last.method, last.env, {}, last.seed, member, sheet.path, "finished"),
        step=max(steps, default=0),
        score=last.score,
        lines=[{"step": step, "eval/return": by_step[step].score} for step in steps],
        env_id=env_id,
        imported=True,
        place=place,
    )
