"""The learning curve: a picture of a run's returns against its steps."""

import importlib
import io
from dataclasses import dataclass
from typing import TYPE_CHECKING

from stoix_like.experiment.callbacks.base import Callback, Ending, RunContext
from stoix_like.platform.signals import in_background
from stoix_like.storage import files, metrics
from stoix_like.storage.metrics import Line

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_LABELS = 10


@dataclass
class CurveCallback(Callback):
    """Draws learning_curve.png when a launch ends."""

    context: RunContext

    def on_compiling(self) -> None:
        """Imports Matplotlib, which is slow, while there is nothing else to do."""
        in_background(lambda: importlib.import_module("matplotlib.figure"))

    def on_end(self, ending: Ending) -> None:
        """Draws all of the run's lines, from every launch."""
        if ending.lines and not ending.brief:
            run = self.context.experiment
            picture = draw(ending.lines, run.title, run.config.step_unit, run.grid_points)
            files.write_atomic(self.context.directory.curve, picture)


def draw(lines: list[Line], title: str, unit: str, points: dict[str, list[int]]) -> bytes:
    """The curve as a PNG. `points` has the numbers of the members at each point of a grid."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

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


def _draw_one(axes: "Axes", lines: list[Line]) -> None:
    def column(name: str, where: str) -> list[float]:
        return [
            line[name if name in line else where] for line in lines if line.get(where) is not None
        ]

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


def _draw_members(axes: "Axes", lines: dict[int, list[Line]], points: dict[str, list[int]]) -> None:
    """A thin line for each member's evaluations, and a thick one for each point's mean."""
    for number, (label, members) in enumerate(points.items()):
        groups = [lines.get(member, []) for member in members]
        for own in map(metrics.evaluation_returns, groups):
            axes.plot(list(own), list(own.values()), color=f"C{number}", linewidth=0.6, alpha=0.3)
        mean = dict(sorted(metrics.evaluation_returns([x for own in groups for x in own]).items()))
        name = (label or "evaluation, mean of the seeds") if len(points) <= MAX_LABELS else None
        axes.plot(list(mean), list(mean.values()), ".-", color=f"C{number}", label=name)
