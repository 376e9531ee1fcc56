"""Formats scores.csv, and the table of final returns that the page and LaTeX show."""

import csv
import io
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from stoix_like.report.analysis import Analysis
from stoix_like.report.names import OVERALL
from stoix_like.report.results import Result, abridged
from stoix_like.report.selection import Candidate
from stoix_like.report.statistics import Estimate, estimate, iqm, mean

COLUMNS = (
    *("system", "env", "settings", "seed", "status", "step", "score", "normalised_score"),
    *("selected", "episodes", "evaluation", "run", "member", "wall_s"),
)
TEX_COMMENT = "% IQM over seeds [95% interval]. Needs the package booktabs."
TUNED, SUSPECT = "†", "‡"


class Cell(NamedTuple):
    """A formatted number in a table. The best of a row is shown in bold."""

    value: str
    interval: str = ""
    best: bool = False
    seeds: str = ""  # How many seeds have a score, given only if some have none.
    best_of: int = 1  # How many settings it was selected from.
    suspect: bool = False  # Whether its version of the user's code may differ from the others'.

    @property
    def marks(self) -> str:
        """The signs that refer to the `remarks` under its table."""
        return TUNED * (self.best_of > 1) + SUSPECT * self.suspect


Rows = dict[str, list[Cell]]  # By the row's name, a cell for each system.


def number(value: float) -> str:
    """Formats a score with two decimals below 10, one below 1,000, and otherwise none."""
    decimals = (abs(value) < 1000) + (abs(value) < 10)
    return f"{value:,.{decimals}f}"


def final_returns(analysis: Analysis) -> Rows:
    """The IQM of the final return, with a row for each task and a cell for each system.

    A last row has the IQM of the normalised scores over the shared tasks.
    """
    rows = {}
    for env in analysis.envs:
        chosen = [analysis.ranking.get((system, env), [None])[0] for system in analysis.systems]
        top = max((x.score for x in chosen if x and x.score is not None), default=None)
        cells = [_task_cell(x, x.score == top) if x else Cell("") for x in chosen]
        rows[analysis.names[env]] = _marked(analysis, cells, [env])
    if overall := analysis.aggregates["IQM"]:
        top = max(float(x.value) for x in overall.values())
        estimates = [overall.get(system) for system in analysis.systems]
        cells = [_cell(x, x is not None and x.value == top) for x in estimates]
        rows[OVERALL] = _marked(analysis, cells, analysis.shared)
    return rows


def task_metrics(analysis: Analysis) -> Iterator[tuple[str, str, list[Cell]]]:
    """Each task and each of its own metrics, with every system's mean over its seeds."""
    for env in analysis.envs:
        chosen = [analysis.ranking.get((system, env), [None])[0] for system in analysis.systems]
        seeds = [[result.metrics for result in x.results] if x else [] for x in chosen]
        for name in sorted({name for each in seeds for metrics in each for name in metrics}):
            known = ([v for x in each if (v := x.get(name)) is not None] for each in seeds)
            yield (
                analysis.names[env],
                name,
                [_cell(estimate(mean, [np.array(x)]) if x else None, False) for x in known],
            )


def remarks(analysis: Analysis, rows: Rows) -> Iterator[tuple[str, str]]:
    """What must be said under the table that `final_returns` gives, each with its mark if any."""
    cells = [cell for row in rows.values() for cell in row]
    if counts := sorted({x.best_of for x in cells if x.best_of > 1}):
        span = f"{counts[0]:,} to {counts[-1]:,}" if counts[1:] else f"{counts[0]:,}"
        yield TUNED, f"The best of {span} settings, chosen on the same seeds."
    if any(x.suspect for x in cells):
        yield SUSPECT, f"The runs used different versions of {abridged(analysis.versions.mixed)}."
    if analysis.scores and (shared := len(analysis.shared)) < len(analysis.envs):
        yield "", f"The last row pools the {shared} of {len(analysis.envs)} tasks that all have."


def as_csv(analysis: Analysis) -> str:
    """The content of scores.csv, which has a row for every seed of every run."""
    writer = csv.writer(file := io.StringIO(), lineterminator="\n")
    own = sorted({name for result in analysis.results for name in result.metrics})
    rows = [(result, _extras(analysis, result)) for result in analysis.results]
    more = sorted({name for _, extras in rows for name in extras if extras[name]})
    writer.writerow([*COLUMNS, *(f"eval/{name}" for name in own), *more])
    for result, extras in rows:
        values = [*_row(analysis, result), *map(result.metrics.get, own), *map(extras.get, more)]
        writer.writerow(map(_as_data, values))
    return file.getvalue()


def _extras(analysis: Analysis, x: Result) -> dict[str, str]:
    """The columns that scores.csv has only if some row needs them."""
    code = sorted({f"{name}@{version}" for each in x.code for name, version in each.items()})
    name = analysis.names[x.env] * (analysis.names[x.env] != x.env)
    return {"env_name": name, "variant_of": x.variant_of, "code": " ".join(code)}


def _marked(analysis: Analysis, cells: list[Cell], envs: list[str]) -> list[Cell]:
    """A row's cells, each with what qualifies its system's score on these tasks."""
    marked = []
    for system, cell in zip(analysis.systems, cells, strict=True):
        tried = [x for env in envs for x in analysis.ranking.get((system, env), ())]
        if system in analysis.baselines and all(len(x.results) == 1 for x in tried):
            cell = cell._replace(interval="")  # A published mean, whose spread is unknown.
        suspect = any(analysis.versions.is_suspect(seed) for x in tried for seed in x.results)
        best_of = analysis.best_of(system, envs)
        marked.append(cell._replace(best_of=best_of, suspect=suspect) if cell.interval else cell)
    return marked


def _task_cell(candidate: Candidate, best: bool) -> Cell:
    scored, total = len(candidate.scores), len(candidate.results)
    seeds = f"({scored} of {total} seeds)" if scored < total else ""
    return _cell(estimate(iqm, [candidate.scores]) if scored else None, best, seeds)


def _cell(score: Estimate | None, best: bool, seeds: str = "") -> Cell:
    if score is None:
        return Cell("none", seeds=seeds)
    value, low, high = (number(float(x)) for x in score)
    return Cell(value, f"[{low}, {high}]", best, seeds)


def _row(analysis: Analysis, x: Result) -> tuple:
    scale, scored = analysis.scales.get(x.env), x.score is not None
    step = None if x.imported and not x.lines else x.step
    source = "imported" if x.imported else "fresh seed" if x.fresh else "last in training"
    return (
        *(x.system, x.env, x.label, x.seed, x.status, step, x.score, scale(x) if scale else None),
        str(analysis.is_selected(x)).lower(),
        x.episodes if scored and not x.imported else None,
        source if scored else None,
        *(
            x.run.name,
            None if x.imported else x.member,
            x.lines[-1].get("wall_s") if x.lines else None,
        ),
    )


def _as_data(value: object) -> object:
    """Shortens a float, and escapes text that a spreadsheet would run as a formula."""
    if isinstance(value, float):
        return f"{value:.8g}"
    return f"'{value}" if isinstance(value, str) and re.match(r"[-=+@\t\r]", value) else value
