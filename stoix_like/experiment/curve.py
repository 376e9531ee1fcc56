"""The picture of a run: its returns against its steps."""

import io

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from stoix_like.storage.metrics import Line


def draw(lines: list[Line], title: str) -> bytes:
    """As a PNG."""

    def column(name: str, where: str) -> list[float]:
        return [line[name] for line in lines if line.get(where) is not None]

    training, evaluation = "training", "evaluation"
    if searched := column("eval/search", "eval/search"):
        training += " with search"
        evaluation += " with search" if searched[-1] else " of the bare network"

    figure = Figure(figsize=(7, 4.2), dpi=120)
    figure.subplots_adjust(left=0.12, right=0.97, bottom=0.12, top=0.92)
    axes = figure.subplots()
    if steps := column("step", "train/return"):
        returns = column("train/return", "train/return")
        axes.plot(steps, returns, ".-", color="0.55", linewidth=1, markersize=3, label=training)
    if steps := column("step", "eval/return"):
        mean, low, high = (column(f"eval/return{x}", "eval/return") for x in ("", "_min", "_max"))
        axes.plot(steps, mean, "o-", color="C0", markersize=3.5, label=f"{evaluation}, mean")
        axes.fill_between(steps, low, high, color="C0", alpha=0.15, lw=0, label="worst to best")
    axes.set_title(title, parse_math=False)
    axes.set(xlabel="environment steps", ylabel="episode return", xlim=(0, None))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)
    if axes.lines:
        axes.legend(frameon=False)
    figure.savefig(file := io.BytesIO(), format="png")
    return file.getvalue()
