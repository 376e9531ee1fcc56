"""scores.csv, and the table of final returns for the page and for LaTeX."""

import csv
import io
import re
from typing import NamedTuple

from stoix_like.report.analysis import Analysis, final_return
from stoix_like.report.results import Result
from stoix_like.report.statistics import Estimate

COLUMNS = (
    *("system", "env", "settings", "seed", "status", "step", "score", "normalised_score"),
    *("selected", "episodes", "evaluation", "run", "member", "wall_s"),
)
_TEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_TEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}"}


class Cell(NamedTuple):
    value: str
    interval: str = ""
    best: bool = False
    seeds: str = ""  # Only if some have no score.


def number(value: float) -> str:
    decimals = (abs(value) < 1000) + (abs(value) < 10)
    return f"{value:,.{decimals}f}"


def cell(estimate: Estimate | None, best: bool = False, seeds: str = "") -> Cell:
    if estimate is None:
        return Cell("none", seeds=seeds)
    value, low, high = (number(float(x)) for x in estimate)
    return Cell(value, f"[{low}, {high}]", best, seeds)


def final_returns(analysis: Analysis) -> dict[str, list[Cell]]:
    """A row for each task and one for all, with a cell for each system."""
    rows = {}
    for env in analysis.envs:
        chosen = [analysis.ranking.get((system, env), [None])[0] for system in analysis.systems]
        top = max((x.score for x in chosen if x and x.score is not None), default=None)
        rows[env] = [
            cell(final_return(x), x.score == top, _seeds(len(x.scores), len(x.results)))
            if x
            else Cell("")
            for x in chosen
        ]
    if overall := analysis.aggregates["IQM"]:
        top = max(float(x.value) for x in overall.values())
        estimates = [overall.get(system) for system in analysis.systems]
        rows["Normalised IQM"] = [cell(x, x is not None and x.value == top) for x in estimates]
    return rows


def as_tex(analysis: Analysis, rows: dict[str, list[Cell]]) -> str:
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
    return "\n".join(["% IQM over seeds [95% interval]. Needs the package booktabs.", *lines, ""])


def as_csv(analysis: Analysis) -> str:
    writer = csv.writer(file := io.StringIO(), lineterminator="\n")
    writer.writerow(COLUMNS)
    writer.writerows(map(_as_data, _row(analysis, result)) for result in analysis.results)
    return file.getvalue()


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
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(value, float):
        return f"{value:.8g}"
    return f"'{value}" if isinstance(value, str) and re.match(r"[-=+@\t\r]", value) else value


def _seeds(scored: int, every: int) -> str:
    return f"({scored} of {every} seeds)" if scored < every else ""
