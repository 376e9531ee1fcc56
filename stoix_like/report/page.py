"""Renders report.html, a single file that has no scripts and fetches nothing."""

import base64
import collections
import html
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from stoix_like.report import diagnosis, figures, selection, statistics, tables
from stoix_like.report.analysis import Analysis
from stoix_like.report.figures import Picture
from stoix_like.report.results import grouped, in_words
from stoix_like.report.tables import Cell, Rows

MAX_ROWS = 500  # The most rows in a table of the page. scores.csv has them all.
MAX_NOTES = 20  # The command prints them all.
_CSS = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2128; background: #fff; margin: 0 }
main { max-width: 62rem; margin: 0 auto; padding: 1rem 1.25rem 4rem }
h2 { margin: 2.2rem 0 0.3rem; font-size: 1.2rem }
p { margin: 0.3rem 0 0.8rem; max-width: 48rem; color: #444c56 }
p.warning { color: #7d2a00; background: #fff1e5; padding: 0.5rem 0.8rem; border-radius: 4px }
img { max-width: 100%; height: auto; display: block }
.scroll { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: 0.3rem 1.2rem 0.3rem 0; text-align: left; vertical-align: top }
th { border-bottom: 1.5px solid #1c2128 } td { border-bottom: 1px solid #d8dee4 }
td.number { white-space: nowrap } small { color: #57606a }
"""
PICTURES = {
    "aggregates": ("Across tasks", "Normalised final scores of all seeds on the shared tasks."),
    "profiles": ("Performance profiles", "A curve that lies above another is better throughout."),
    "improvement": (
        "Probability of improvement",
        "That a run of one system beats a run of the other, on a shared task drawn at random.",
    ),
    "curves_steps": (
        "Learning curves, by steps",
        "The IQM over seeds of the evaluations during training. Faint lines are settings that were"
        " not selected. A baseline without a curve is a level line.",
    ),
    "curves_time": (
        "Learning curves, by wall time",
        "With compilation and evaluation. Members of a population share their program's clock, so"
        " compare populations of one size, on one kind of machine.",
    ),
}


def render(
    analysis: Analysis, returns: Rows, pictures: Mapping[str, Picture], notes: Sequence[str] = ()
) -> str:
    """The whole page, from `tables.final_returns` and `figures.draw` of this analysis."""
    body = [
        *_opening(analysis),
        *(_paragraph(note, True) for note in notes[:MAX_NOTES]),
        *_section("Final returns", _about_returns(analysis)),
        _table(["Task", *analysis.systems], ([name, *row] for name, row in returns.items())),
        *(_paragraph(f"{mark} {text}".strip()) for mark, text in tables.remarks(analysis, returns)),
        *(part for name in pictures for part in _figure(name, pictures[name])),
        *_task_metrics(analysis),
        *_settings(analysis),
        *_absent(analysis),
        *_findings(analysis),
        *_normalisation(analysis),
    ]
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>Benchmark report</title><style>{_CSS}</style></head>\n<body><main>\n"
        + "\n".join(body)
        + "\n</main></body></html>\n"
    )


def _opening(analysis: Analysis) -> Iterator[str]:
    """The title, what the report covers, and warnings about what it leaves out."""
    counts = collections.Counter(result.status for result in analysis.results)
    sizes = {"system": len(analysis.systems), "task": len(analysis.envs), "run": counts.total()}
    yield "<h1>Benchmark report</h1>"
    yield _paragraph(
        ", ".join(f"{count:,} {name}{'s' * (count != 1)}" for name, count in sizes.items())
        + f". A run is one seed. Brackets and bands are {statistics.CONFIDENCE:.0%} intervals from"
        f" {statistics.RESAMPLES:,} bootstrap samples of the seeds within each task. With few seeds"
        " they are too narrow."
    )
    if absent := [f"{n:,} {status}" for status, n in counts.items() if status != "finished"]:
        yield _paragraph(f"Runs without a score: {', '.join(absent)}. They are listed below.", True)
    if left_out := [analysis.names[env] for env in analysis.envs if env not in analysis.shared]:
        text = f"Not pooled, as some system has no result there: {', '.join(left_out)}."
        yield _paragraph(text, True)
    if len(analysis.envs) > figures.MAX_PANELS:
        yield _paragraph(f"Curves are drawn for the first {figures.MAX_PANELS} tasks.", True)


def _about_returns(analysis: Analysis) -> str:
    scored = [x for x in analysis.results if x.score is not None and not x.imported]
    kinds = {True: "a final evaluation on a fresh seed", False: "its last evaluation in training"}
    sources = sorted({f"{kinds[x.fresh]} ({x.episodes:,} episodes)" for x in scored})
    source = f" A run's score is the mean return in {', or '.join(sources)}." if scored else ""
    if early := sorted(x.step for x in scored if x.step < x.config["total_steps"]):
        span = f"{early[0]:,} to {early[-1]:,}" if early[0] < early[-1] else f"{early[0]:,}"
        source += f" {len(early):,} of the runs ended before total_steps, at step {span}."
    imported = grouped((x for x in analysis.results if x.imported), lambda x: x.run.name)
    for file, seeds in imported.items():
        source += f" Imported from {file}: {', '.join(dict.fromkeys(x.system for x in seeds))}."
    return "The interquartile mean (IQM) over the seeds that finished." + source


def _task_metrics(analysis: Analysis) -> Iterator[str]:
    if rows := [[env, name, *cells] for env, name, cells in tables.task_metrics(analysis)]:
        about = "Means over the episodes of each final evaluation, and then over the seeds."
        yield from _section("The tasks' own metrics", about)
        yield _table(["Task", "Metric", *analysis.systems], rows)


def _settings(analysis: Analysis) -> Iterator[str]:
    """The section that ranks the settings tried, if any runs differ in them."""
    if not any(result.settings for result in analysis.results):
        return
    bias = "The seeds that choose the settings also score them, which flatters a large grid."
    yield from _section("Settings", f"Best first. {selection.CRITERION} {bias}")
    rows = []
    for system, env in sorted(analysis.ranking, key=lambda pair: pair[::-1]):
        for rank, x in enumerate(analysis.ranking[system, env]):
            score = Cell("none" if x.score is None else tables.number(x.score), best=not rank)
            seeds = f"{len(x.scores)} of {len(x.results)}"
            rows.append([analysis.names[env], system, x.first.label, score, seeds])
    yield _table(["Task", "System", "Settings", "IQM", "Seeds"], rows)


def _absent(analysis: Analysis) -> Iterator[str]:
    """The section on runs without a score, if there are any."""
    seeds = collections.defaultdict(list)
    for x in (x for x in analysis.results if x.score is None):
        cause = f"{x.cause} at step {x.step:,}" if x.status == "diverged" else x.cause
        seeds[analysis.names[x.env], x.system, x.label, x.status, cause].append(str(x.seed))
    if seeds:
        about = "A seed that diverged counts as 0 in normalised scores. The others are left out."
        yield from _section("Failed and missing runs", about)
        yield _seed_table(seeds, "Status", "Cause")


def _findings(analysis: Analysis) -> Iterator[str]:
    seeds = collections.defaultdict(dict)  # type: ignore[var-annotated]
    for x in analysis.results:
        for found in diagnosis.diagnose(x):
            sign = found.kind.replace("_", " ").replace("kl", "KL")
            key = (analysis.names[x.env], x.system, x.label, sign, in_words(found.advice))
            seeds[key][str(x.seed)] = None
    if seeds:
        yield from _section("Diagnosis", "Signs of trouble, by rules of thumb.")
        yield _seed_table(seeds, "Sign", "Try")


def _seed_table(seeds: Mapping[tuple, Iterable[str]], *columns: str) -> str:
    """Lists the seeds under each key, which is (task, system, settings, *columns)."""
    rows = ([*key[:3], ", ".join(each), *key[3:]] for key, each in seeds.items())
    return _table(["Task", "System", "Settings", "Seeds", *columns], rows)


def _normalisation(analysis: Analysis) -> Iterator[str]:
    yield from _section(
        "Normalisation",
        "A normalised score is (return - low) / (high - low). Observed bounds are the lowest mean"
        " return that a finished run logged at any time, and the best final score. They depend on"
        " the runs in this report: give bounds to compare between reports.",
    )
    rows = []
    for env, (low, high, source) in analysis.scales.items():
        bounds = [Cell(tables.number(low)), Cell(tables.number(high))]
        rows.append([analysis.names[env], *bounds, source])
    yield _table(["Task", "Low", "High", "Source"], rows)


def _figure(name: str, picture: Picture) -> Iterator[str]:
    title, about = PICTURES[name]
    width = int.from_bytes(picture.png[16:20]) * 100 // 160  # The PNG's header has its pixels.
    yield from _section(title, about)
    source = f"data:image/png;base64,{base64.b64encode(picture.png).decode()}"
    yield f'<img alt="{title}" width="{width}" src="{source}">'


def _section(title: str, about: str) -> list[str]:
    return [f"<h2>{title}</h2>", _paragraph(about)]


def _paragraph(text: str, warning: bool = False) -> str:
    return ('<p class="warning">' if warning else "<p>") + html.escape(text) + "</p>"


def _table(names: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """An HTML table, without the columns that are empty in every row."""
    every = list(rows)
    used = [i for i in range(len(names)) if any(row[i] for row in every)]
    head = "".join(f"<th>{html.escape(names[i])}</th>" for i in used)
    body = "".join(f"<tr>{''.join(_cell(row[i]) for i in used)}</tr>\n" for row in every[:MAX_ROWS])
    more = _paragraph(f"And {len(every) - MAX_ROWS:,} more rows.") if every[MAX_ROWS:] else ""
    return f'<div class="scroll"><table><tr>{head}</tr>\n{body}</table></div>{more}'


def _cell(x: str | Cell) -> str:
    if isinstance(x, str):
        return f"<td>{html.escape(x)}</td>"
    value, seeds = f"<b>{x.value}</b>" if x.best else x.value, x.seeds and f"<br>{x.seeds}"
    return f'<td class="number">{value}{x.marks} <small>{x.interval}{seeds}</small></td>'
