"""The picture of a run: its returns against its steps."""

import io

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from stoix_like.storage import metrics
from stoix_like.storage.metrics import Line

MAX_LABELS = 10


def draw(lines: list[Line], title: str, unit: str, points: dict[str, list[int]]) -> bytes:
    """As a PNG. `points` has the members at each point of a grid."""
    figure = Figure(figsize=(7, 4.2), dpi=120)
    figure.subplots_adjust(left=0.12, right=0.97, bottom=0.12, top=0.92)
    axes = figure.subplots()
    if "member" in lines[0]:
        _draw_members(axes, metrics.by_member(lines), points)
    else:
        _draw_one(axes, lines)
    axes.set_title(title, parse_math=False)
    axes.set(xlabel=unit, ylabel="episode return", xlim=(0, None))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(frameon=False, fontsize="small" if len(points) > 1 else None)
    figure.savefig(file := io.BytesIO(), format="png")
    return file.getvalue()


def _draw_one(axes: Axes, lines: list[Line]) -> None:
    def column(name: str, where: str) -> list[float]:
        return [line[name] for line in lines if line.get(where) is not None]

    training, evaluation = "training", "evaluation"
    if searched := column("eval/search", "eval/search"):
        training += " with search"
        evaluation += " with search" if searched[-1] else " of the bare network"
    if steps := column("step", "train/return"):
        returns = column("train/return", "train/return")
        axes.plot(steps, returns, ".-", color="0.55", linewidth=1, markersize=3, label=training)
    if steps := column("step", "eval/return"):
        mean, low, high = (column(f"eval/return{x}", "eval/return") for x in ("", "_min", "_max"))
        axes.plot(steps, mean, "o-", color="C0", markersize=3.5, label=f"{evaluation}, mean")
        axes.fill_between(steps, low, high, color="C0", alpha=0.15, lw=0, label="worst to best")


def _draw_members(axes: Axes, lines: dict[int, list[Line]], points: dict[str, list[int]]) -> None:
    """A thin line for each member's evaluations, and a thick one for each point's mean."""
    for number, (label, members) in enumerate(points.items()):
        groups = [lines.get(member, []) for member in members]
        for own in map(metrics.evaluation_returns, groups):
            axes.plot(list(own), list(own.values()), color=f"C{number}", linewidth=0.6, alpha=0.3)
        mean = dict(sorted(metrics.evaluation_returns([x for own in groups for x in own]).items()))
        name = (label or "evaluation, mean of the seeds") if len(points) <= MAX_LABELS else None
        axes.plot(list(mean), list(mean.values()), ".-", color=f"C{number}", label=name)
