"""Draws a report's figures. A system has the same colour and line style in all of them."""

import io
import math
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from stoix_like.report.analysis import Analysis, learning_curve
from stoix_like.report.statistics import Estimate

# Okabe and Ito's colours, which the colour-blind can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
DASHES = ("-", "--", "-.", ":")
LEGEND: Any = "outside upper center"
WIDTH = 7.4  # Inches. Scaled to the 5.5 of a narrow page, text is still about 7 points.
MAX_PANELS = 60
LETTERS_PER_INCH = 13
LABEL_LETTERS = 36  # A longer name takes several lines.
RIVALS = "settings not selected"
MAX_RIVALS = 12  # How many settings that were not selected are drawn, faintly, for a system.
STYLE = {
    "text.parse_math": False,
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "pdf.fonttype": 42,  # Journals refuse the default, Type 3.
}


class Picture(NamedTuple):
    """One figure, as the contents of a PNG file and of a PDF file."""

    png: bytes
    pdf: bytes


def draw(analysis: Analysis) -> dict[str, Picture]:
    """Every figure for which there is data, by the name of its files."""
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        return {name: _rendered(figure) for name, figure in _figures(analysis)}


def _figures(analysis: Analysis) -> Iterator[tuple[str, Figure]]:
    if analysis.scores:
        yield "aggregates", _aggregates(analysis)
        yield "profiles", _profiles(analysis)
    if analysis.improvements:
        yield "improvement", _improvement(analysis)
    if analysis.envs:
        offline = any(result.config.get("dataset.offline") for result in analysis.results)
        unit = "steps (offline: updates)" if offline else "environment steps"
        yield "curves_steps", _curves(analysis, "step", unit)
        yield "curves_time", _curves(analysis, "wall_s", "seconds")


def _curves(analysis: Analysis, against: str, unit: str) -> Figure:
    """A panel of learning curves for each task, with the metric `against` on the x axis."""
    envs = analysis.envs[:MAX_PANELS]
    columns = 2 if len(envs) == 4 else min(len(envs), 3)
    rows = math.ceil(len(envs) / columns)
    width, row_height = min(3.9 * columns + 0.3, WIDTH), 2.0 if columns > 2 else 2.5
    figure = Figure(figsize=(width, row_height * rows + 0.5))
    handles, rivals = {}, {}
    for number, env in enumerate(envs, 1):
        title = textwrap.fill(analysis.names[env], int(10 * width / columns))
        axes = figure.add_subplot(rows, columns, number, title=title, xlabel=unit)
        for system in analysis.systems:
            style = _style(analysis, system)
            candidates = analysis.ranking.get((system, env), [])
            for rank, candidate in enumerate(candidates[: MAX_RIVALS + 1]):
                if (curve := learning_curve(candidate, against)) and rank:
                    axes.plot(curve[0], curve[1].value, **style, linewidth=0.6, alpha=0.35)
                    rivals = {RIVALS: Line2D([], [], color="0.2", linewidth=0.6, alpha=0.35)}
                elif curve:
                    handles[system] = _band(axes, *curve, style)
                elif system in analysis.baselines and candidate.score is not None:
                    line = axes.axhline(candidate.score, **style, linewidth=1.2)
                    handles.setdefault(system, line)
        if not axes.lines:
            axes.text(0.5, 0.5, "no evaluations", ha="center", c="0.4", transform=axes.transAxes)
        axes.set(xlim=(0, None), ylabel="return" if (number - 1) % columns == 0 else None)
        axes.xaxis.set(
            major_formatter=EngFormatter(sep=""),
            major_locator=MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]),
        )
    _legend(figure, {x: handles[x] for x in analysis.systems if x in handles} | rivals)
    return figure


def _aggregates(analysis: Analysis) -> Figure:
    figure = Figure(figsize=(WIDTH, 1.0 + _row_height(analysis.scores) * len(analysis.scores)))
    panels = figure.subplots(1, len(analysis.aggregates), sharey=True)
    for axes, (name, estimates) in zip(panels, analysis.aggregates.items(), strict=True):
        _intervals(axes, estimates, [_style(analysis, system)["color"] for system in estimates])
        axes.set(title=name, xlabel="normalised score")
    return figure


def _profiles(analysis: Analysis) -> Figure:
    figure, (thresholds, profiles) = Figure(figsize=(5.5, 3.4)), analysis.profiles
    axes = figure.add_subplot(xlabel="normalised score", ylabel="share of runs above it")
    lines = {
        name: _band(axes, thresholds, x, _style(analysis, name)) for name, x in profiles.items()
    }
    axes.set(xlim=thresholds[[0, -1]], ylim=(-0.02, 1.02))
    _legend(figure, lines)
    return figure


def _improvement(analysis: Analysis) -> Figure:
    pairs = analysis.improvements
    gap = "\n" if max(len(f"{x} over {y}") for x, y in pairs) > LABEL_LETTERS else " "
    estimates = {f"{x}{gap}over {y}": estimate for (x, y), estimate in pairs.items()}
    labels = min(max(map(len, estimates)), LABEL_LETTERS) / LETTERS_PER_INCH
    figure = Figure(figsize=(max(5.5, 3.5 + labels), 0.9 + _row_height(estimates) * len(pairs)))
    axes = figure.add_subplot(xlabel="probability of improvement", xlim=(-0.02, 1.02))
    _intervals(axes, estimates, [_style(analysis, first)["color"] for first, _ in pairs])
    axes.axvline(0.5, color="0.4", linewidth=0.8, linestyle=":")
    return figure


def _legend(figure: Figure, lines: Mapping[str, Any]) -> None:
    """Puts a legend above the panels, in as many columns as fit, and makes room for its rows."""
    if not lines:
        return
    (width, height), labels = figure.get_size_inches(), list(map(_wrapped, lines))
    for columns in range(min(len(lines), 6), 0, -1):
        legend = figure.legend(lines.values(), [""] * len(lines), loc=LEGEND, ncols=columns)
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set_text(label)  # Matplotlib may drop an entry whose label starts with `_`.
        box = legend.get_window_extent()
        if columns == 1 or box.width <= 0.98 * width * figure.dpi:
            break
        legend.remove()
    figure.set_figheight(height + max(0, box.height / figure.dpi - 0.3))


def _wrapped(name: str) -> str:
    lines = name.split("\n")
    return "\n".join(textwrap.fill(x, LABEL_LETTERS, break_on_hyphens=False) for x in lines)


def _row_height(names: Iterable[str]) -> float:
    return 0.26 + 0.14 * max(_wrapped(name).count("\n") for name in names)


def _band(axes: Axes, xs: Any, estimate: Estimate, style: dict[str, Any]) -> Any:
    """Draws a line with its confidence band, and returns the line for the legend."""
    axes.fill_between(xs, estimate.low, estimate.high, color=style["color"], alpha=0.15, lw=0)
    marker = "o" if len(xs) < 4 else None
    return axes.plot(xs, estimate.value, **style, linewidth=1.6, marker=marker, markersize=4)[0]


def _intervals(axes: Axes, estimates: Mapping[str, Estimate], colours: list[str]) -> None:
    """Draws a labelled row for each estimate: a bar for its interval and a tick for its value."""
    for row, (x, colour) in enumerate(zip(estimates.values(), colours, strict=True)):
        ends = [x.low, x.high]
        axes.plot(ends, [row, row], color=colour, linewidth=9, alpha=0.45, solid_capstyle="butt")
        axes.plot([x.value], [row], "|", color=colour, markersize=13, markeredgewidth=2.5)
    axes.set_yticks(range(len(estimates)), list(map(_wrapped, estimates)))
    axes.set_ylim(len(estimates) - 0.5, -0.5)
    axes.grid(axis="y", visible=False)


def _style(analysis: Analysis, system: str) -> dict[str, Any]:
    number = analysis.systems.index(system)
    return {"color": COLOURS[number % len(COLOURS)], "linestyle": DASHES[number % len(DASHES)]}


def _rendered(figure: Figure) -> Picture:
    figure.savefig(png := io.BytesIO(), format="png", dpi=160)
    figure.savefig(pdf := io.BytesIO(), format="pdf", metadata={"CreationDate": None})
    return Picture(png.getvalue(), pdf.getvalue())
