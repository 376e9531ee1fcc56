"""Aggregates scores across tasks and seeds, with bootstrap confidence intervals.

The methods are those of Agarwal et al. 2021, "Deep Reinforcement Learning at the Edge of the
Statistical Precipice". `TaskScores` has an array [..., seeds] for each task, and tasks may have
different numbers of seeds. Every statistic keeps the leading axes.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

TaskScores = Sequence[np.ndarray]

RESAMPLES = 2000
CONFIDENCE = 0.95


class Estimate(NamedTuple):
    """A statistic and the two ends of its confidence interval, all of one shape."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


def iqm(scores: TaskScores) -> np.ndarray:
    """The interquartile mean [...]: of all n runs, the best and worst n // 4 are left out."""
    ranked = np.sort(np.concatenate(scores, -1))
    cut = ranked.shape[-1] // 4
    return ranked[..., cut : ranked.shape[-1] - cut].mean(-1)


def mean(scores: TaskScores) -> np.ndarray:
    """The mean over tasks of each task's mean over seeds, [...]."""
    return np.mean([task.mean(-1) for task in scores], 0)


def median(scores: TaskScores) -> np.ndarray:
    """The median over tasks of each task's mean over seeds, [...]."""
    return np.median([task.mean(-1) for task in scores], 0)


def profile(scores: TaskScores, thresholds: np.ndarray) -> np.ndarray:
    """Performance profile: F(t) = mean over tasks of P(score > t), [..., N] for N thresholds."""
    return np.mean([(task[..., None] > thresholds).mean(-2) for task in scores], 0)


def improvement(first: TaskScores, second: TaskScores) -> np.ndarray:
    """The probability of improvement, the mean over tasks of P(X > Y) + P(X = Y) / 2, [...].

    X and Y are the scores of a random seed of `first` and of `second` on that task.
    """

    def on_task(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        gaps = x[..., :, None] - y[..., None, :]
        return ((gaps > 0) + 0.5 * (gaps == 0)).mean((-2, -1))

    return np.mean([on_task(x, y) for x, y in zip(first, second, strict=True)], 0)


def estimate(statistic: Callable[..., np.ndarray], *systems: TaskScores) -> Estimate:
    """A statistic with its percentile interval from the stratified bootstrap.

    Seeds are resampled with replacement within each task, and always by the same random numbers.

    Args:
        statistic: A function such as `iqm`, which keeps a leading axis of resamples.
        systems: Its arguments, the scores of one system each.
    """
    random, batch = np.random.default_rng(0), RESAMPLES // 20  # In batches, to bound the memory.

    def drawn(task: np.ndarray) -> np.ndarray:
        seeds = task.shape[-1]
        return np.moveaxis(task[..., random.integers(seeds, size=(batch, seeds))], -2, 0)

    values = [statistic(*([*map(drawn, x)] for x in systems)) for _ in range(RESAMPLES // batch)]
    tails = [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]
    return Estimate(statistic(*systems), *np.quantile(np.concatenate(values), tails, axis=0))
