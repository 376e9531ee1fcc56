"""Draws the manual's pictures from the results.

python -m benchmarks.plots
"""

import math
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from benchmarks.control import XQC
from benchmarks.measure import CLASSIC, ROOT, THRESHOLDS, load, matching, median_seconds
from benchmarks.search import COMPARED, ITC
from benchmarks.versus_rejax import CACHES
from benchmarks.versus_stoix import MODULES
from stoix_like.report.figures import COLOURS, DASHES, STYLE

Runs = list[dict[str, Any]]

NAMES = {"mpo": "MPO", "vmpo": "V-MPO", "spo": "SPO", "ppo": "PPO"}
TASKS = dict(zip(CLASSIC, ("CartPole", "Acrobot", "Pendulum"), strict=True))
OURS, PEER = COLOURS[0], "0.65"
PUZZLES = dict(zip(COMPARED, ("Rubik's Cube", "Snake", "2048", "Breakout"), strict=True))


def speed() -> Figure:
    figure = Figure(figsize=(9.9, 3.9))
    left, right = figure.subplots(1, 2)
    runs, pairs = load("versus_rejax_seldom"), {}
    for env, task in TASKS.items():
        for cache in CACHES:
            ppo, sac, ours = (
                matching(runs, env=env, cache=cache, system=name)
                for name in ("Rejax PPO", "Rejax SAC", "V-MPO")
            )
            pairs[f"{task}, {cache} cache"] = (min(ppo, sac, key=median_seconds), ours)
    _race(left, pairs, "Rejax, the faster of PPO and SAC", "Our V-MPO")
    runs = load("versus_stoix")
    pairs = {
        f"{NAMES[system]}, {task}": (
            matching(runs, env=env, system=system, by="Stoix"),
            matching(runs, env=env, system=system, by="ours"),
        )
        for system in MODULES
        for env, task in TASKS.items()
    }
    _race(right, pairs, "Stoix", "Ours, both with cold caches")
    figure.supxlabel("seconds from launch to a good policy, on two CPU cores", fontsize="medium")
    return figure


def _race(axes: Axes, pairs: dict[str, tuple[Runs, Runs]], *labels: str) -> None:
    """Medians. Where that is a miss, the bar ends where the runs were stopped."""
    for side, (label, colour) in enumerate(zip(labels, (PEER, OURS), strict=True)):
        lengths, texts = [], []
        for runs in (pair[side] for pair in pairs.values()):
            missed = math.isinf(seconds := median_seconds(runs))
            lengths.append(max(run["seconds"] for run in runs) if missed else seconds)
            texts.append(f"not in {lengths[-1]:.0f}" if missed else f"{seconds:.1f}")
        places = np.arange(len(pairs)) + 0.42 * side - 0.21
        bars = axes.barh(places, lengths, 0.42, color=colour, label=label)
        axes.bar_label(bars, texts, padding=2, fontsize=7.5)
    axes.set_yticks(range(len(pairs)), pairs)
    axes.set_ylim(len(pairs) - 0.5, -0.5)
    axes.margins(x=0.2)
    axes.grid(False, axis="y")
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, columnspacing=1, handlelength=1)


def curves() -> Figure:
    figure = Figure(figsize=(9.9, 3.2))
    runs = load("scores_classic")
    for axes, (env, task) in zip(figure.subplots(1, 3), TASKS.items(), strict=True):
        own = [run for run in runs if task.lower() in run["env"].lower()]
        for colour, dash, (system, name) in zip(COLOURS, DASHES, NAMES.items(), strict=False):
            if seeds := matching(own, system=system):
                steps, returns = seeds[0]["steps"], np.array([run["returns"] for run in seeds])
                axes.plot(steps, np.median(returns, 0), dash, color=colour, label=name)
                axes.fill_between(
                    steps, returns.min(0), returns.max(0), color=colour, alpha=0.12, linewidth=0
                )
        axes.axhline(THRESHOLDS[env], color="0.3", linewidth=0.7, label="threshold")
        axes.set(title=task, xscale="log")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=5)
    figure.supxlabel("environment steps", fontsize="medium")
    figure.supylabel("return: median and range of the seeds", fontsize="medium")
    return figure


def budgets() -> Figure:
    figure = Figure(figsize=(9.9, 2.9))
    for axes, (env, title) in zip(figure.subplots(1, 4), PUZZLES.items(), strict=True):
        runs = matching(load("search_budgets"), env=env)
        means, margins = ([run[key] for run in runs] for key in ("mean", "margin"))
        labels = ["bare", *(f"{run['budget']}x" for run in runs[1:])]
        axes.bar(labels, means, yerr=margins, color=[PEER, *[OURS] * 3], capsize=3)
        axes.set(title=title)
        axes.grid(False, axis="x")
    figure.supxlabel("simulator calls a move, in multiples of those in training", fontsize="medium")
    figure.supylabel("return, with its 95% interval", fontsize="medium")
    return figure


def minatar() -> Figure:
    figure = Figure(figsize=(9.9, 2.9))
    for axes, (env, published) in zip(figure.subplots(1, 4), ITC.items(), strict=True):
        for run in matching(load("search_minatar"), env=env):
            steps, _, returns = zip(*run["curve"], strict=True)
            (ours,) = axes.plot(steps, returns, color=OURS, linewidth=1)
        (theirs,) = axes.plot(steps[-1], published, "D", color="0.2", clip_on=False)
        axes.set(title=env.partition("/")[2].removesuffix("-MinAtar"), xlim=0, ylim=0)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    labels = ["SPO's bare network, each seed", "ITC's published mean"]
    figure.legend([ours, theirs], labels, loc="outside upper center", ncols=2)
    figure.supxlabel("environment steps", fontsize="medium")
    figure.supylabel("return", fontsize="medium")
    return figure


def brax() -> Figure:
    figure = Figure(figsize=(9.9, 3.1))
    entrants = {
        "vmpo": ("Our V-MPO, each seed, greedy", OURS, "-"),
        "rejax_ppo": ("Rejax's PPO, sampling", "0.3", "--"),
        "rejax_sac": ("Rejax's SAC, sampling", PEER, "-."),
    }
    handles = {}
    for axes, task in zip(figure.subplots(1, 2), ("hopper", "ant"), strict=True):
        for name, (label, colour, dash) in entrants.items():
            for run in load(f"ten_minutes_{task}_{name}"):
                _, seconds, returns = zip(*run["curve"], strict=True)
                (handles[label],) = axes.plot(seconds, returns, dash, color=colour)
        axes.set(title=f"Brax {task}", xlabel="seconds on one core", ylabel="return", xlim=0)
    figure.legend(handles.values(), handles, loc="outside upper center", ncols=3)
    return figure


def control() -> Figure:
    figure = Figure(figsize=(9.9, 4.4))
    runs, grid = load("control_mujoco") + load("control_dmc"), figure.subplots(2, 5).flat
    for axes, (env, published) in zip(grid, XQC.items(), strict=False):
        for run in matching(runs, env=env):
            steps, _, returns = zip(*run["curve"], strict=True)
            (ours,) = axes.plot(steps, returns, color=OURS, linewidth=1)
        (theirs,) = axes.plot(steps[-1], published, "D", color="0.2", clip_on=False)
        axes.set(title=env.partition("/")[2], xlim=0, ylim=0)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    grid[-1].set_axis_off()
    grid[-1].legend([ours, theirs], ["Our MPO, each seed", "XQC's published mean"], loc="center")
    figure.supxlabel("decisions", fontsize="medium")
    figure.supylabel("return over 10 greedy episodes", fontsize="medium")
    return figure


def long_runs() -> Figure:
    figure = Figure(figsize=(9.9, 2.8))
    for axes, run in zip(figure.subplots(1, 2), load("control_long"), strict=True):
        steps, _, returns = zip(*run["curve"], strict=True)
        axes.plot(steps, returns, color=OURS)
        axes.set(title=run["env"].partition("/")[2], xlabel="decisions", xlim=0, ylim=0)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    figure.supylabel("return over 10 greedy episodes", fontsize="medium")
    return figure


def games() -> Figure:
    figure, runs = Figure(figsize=(9.9, 3.1)), load("games_learning")
    craftax, pong = figure.subplots(1, 2)
    for colour, dash, (system, name) in zip(COLOURS, DASHES, NAMES.items(), strict=False):
        for axes, run in zip((craftax, pong), matching(runs, system=system), strict=False):
            steps, seconds, returns = np.array(run["curve"]).T
            places = seconds / 60 if axes is pong else steps
            axes.plot(places, returns, dash, color=colour, label=name, marker=".")
    random = matching(load("games_random"), env="atari/Pong", protocol="default")[0]["mean"]
    floor = pong.axhline(random, color="0.3", linewidth=0.7, label="random play")
    pong.set(title="Pong", xlabel="minutes on one core", ylabel="raw score", xlim=0)
    craftax.set(title="Craftax-Classic", xlabel="environment steps", xlim=0, ylim=0)
    craftax.set_ylabel("return, of at most 22")
    craftax.xaxis.set_major_formatter(EngFormatter(sep=""))
    figure.legend(handles=[*craftax.lines, floor], loc="outside upper center", ncols=4)
    return figure


def main() -> None:
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        for draw in (speed, curves, budgets, minatar, brax, control, long_runs, games):
            draw().savefig(ROOT / f"docs/pictures/{draw.__name__}.png", dpi=110)


if __name__ == "__main__":
    main()
