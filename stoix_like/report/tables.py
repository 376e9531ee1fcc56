"""Formats scores.csv, and the table of final returns for the page and for LaTeX."""

import csv
import io
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from stoix_like.report.analysis import Analysis
from stoix_like.report.results import Result
from stoix_like.report.selection import Candidate
from stoix_like.report.statistics import Estimate, estimate, iqm, mean

COLUMNS = (
    *("system", "env", "settings", "seed", "status", "step", "score", "normalised_score"),
    *("selected", "episodes", "evaluation", "run", "member", "wall_s"),
)
TEX_COMMENT = "% IQM over seeds [95% interval]. Needs the package booktabs."
_TEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_TEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}"}


class Cell(NamedTuple):
    """A formatted number in a table. The best of a row is shown in bold."""

    value: str
    interval: str = ""
    best: bool = False
    seeds: str = ""  # How many seeds have a score, given only if some have none.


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
        rows[env] = [_task_cell(x, x.score == top) if x else Cell("") for x in chosen]
    if overall := analysis.aggregates["IQM"]:
        top = max(float(x.value) for x in overall.values())
        estimates = [overall.get(system) for system in analysis.systems]
        rows["Normalised IQM"] = [_cell(x, x is not None and x.value == top) for x in estimates]
    return rows


def task_metrics(analysis: Analysis) -> Iterator[tuple[str, str, list[Cell]]]:
    """Each task and each of its own metrics, with every system's mean over its seeds."""
    for env in analysis.envs:
        chosen = [analysis.ranking.get((system, env), [None])[0] for system in analysis.systems]
        seeds = [[result.metrics for result in x.results] if x else [] for x in chosen]
        for name in sorted({name for each in seeds for metrics in each for name in metrics}):
            known = ([v for x in each if (v := x.get(name)) is not None] for each in seeds)
            yield (
                env,
                name,
                [_cell(estimate(mean, [np.array(x)]) if x else None, False) for x in known],
            )


def as_tex(analysis: Analysis, rows: Rows) -> str:
    """The content of table.tex, from the rows that `final_returns` gives."""

    def text(words: str) -> str:
        return re.sub(r"[\\~^<>|[&%$#_{}]", lambda m: _TEX.get(m[0], f"\\{m[0]}"), words)

    def entry(x: Cell) -> str:
        value, notes = x.value.replace("-", "$-$"), f"{x.interval} {x.seeds}".strip()
        small = rf" {{\scriptsize {notes.replace('-', '$-$')}}}" if notes else ""
        return (rf"\textbf{{{value}}}" if x.best else value) + small

    body = [" & ".join([text(name), *map(entry, row)]) + r" \\" for name, row in rows.items()]
    if analysis.scores:
        body.insert(-1, r"\midrule")
    head = " & ".join(map(text, ["Task", *analysis.systems])) + r" \\"
    begin = rf"\begin{{tabular}}{{l{'r' * len(analysis.systems)}}}"
    lines = [begin, r"\toprule", head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
    return "\n".join([TEX_COMMENT, *lines, ""])


def as_csv(analysis: Analysis) -> str:
    """The content of scores.csv, which has a row for every seed of every run."""
    writer = csv.writer(file := io.StringIO(), lineterminator="\n")
    own = sorted({name for result in analysis.results for name in result.metrics})
    writer.writerow([*COLUMNS, *(f"eval/{name}" for name in own)])
    for result in analysis.results:
        writer.writerow(map(_as_data, [*_row(analysis, result), *map(result.metrics.get, own)]))
    return file.getvalue()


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
    return (
        *(x.system, x.env, x.label, x.seed, x.status, x.step, x.score, scale(x) if scale else None),
        str(analysis.is_selected(x)).lower(),
        x.episodes if scored else None,
        ("fresh seed" if x.fresh else "last in training") if scored else None,
        *(x.run.name, x.member, x.lines[-1]["wall_s"] if x.lines else None),
    )


def _as_data(value: object) -> object:
    """Shortens a float, and escapes text that a spreadsheet would run as a formula."""
    if isinstance(value, float):
        return f"{value:.8g}"
    return f"'{value}" if isinstance(value, str) and re.match(r"[-=+@\t\r]", value) else value
