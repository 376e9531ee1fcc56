"""Scores across tasks and seeds, as Agarwal et al. 2021 advise ("Deep Reinforcement Learning at
the Edge of the Statistical Precipice").

`Scores` has an array for each task, with the seeds on its last axis. Tasks may differ in seeds.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

Scores = Sequence[np.ndarray]

RESAMPLES = 2000
CONFIDENCE = 0.95


class Estimate(NamedTuple):
    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


def iqm(scores: Scores) -> np.ndarray:
    """The mean of all runs but the best and the worst quarter, each rounded down."""
    ranked = np.sort(np.concatenate(scores, -1))
    cut = ranked.shape[-1] // 4
    return ranked[..., cut : ranked.shape[-1] - cut].mean(-1)


def mean(scores: Scores) -> np.ndarray:
    return np.mean([task.mean(-1) for task in scores], 0)


def median(scores: Scores) -> np.ndarray:
    """Of the tasks' means."""
    return np.median([task.mean(-1) for task in scores], 0)


def profile(scores: Scores, thresholds: np.ndarray) -> np.ndarray:
    """For each threshold the share of runs above it. Every task counts the same."""
    return np.mean([(task[..., None] > thresholds).mean(-2) for task in scores], 0)


def improvement(first: Scores, second: Scores) -> np.ndarray:
    """The probability that a run of the first beats one of the second. A tie counts half."""

    def on_task(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        gaps = x[..., :, None] - y[..., None, :]
        return ((gaps > 0) + 0.5 * (gaps == 0)).mean((-2, -1))

    return np.mean([on_task(x, y) for x, y in zip(first, second, strict=True)], 0)


def estimate(statistic: Callable[..., np.ndarray], *systems: Scores) -> Estimate:
    """With a percentile interval from the stratified bootstrap: seeds are drawn task by task."""
    random, batch = np.random.default_rng(0), RESAMPLES // 20  # In batches, to bound the memory.

    def drawn(task: np.ndarray) -> np.ndarray:
        seeds = task.shape[-1]
        return np.moveaxis(task[..., random.integers(seeds, size=(batch, seeds))], -2, 0)

    values = [statistic(*([*map(drawn, x)] for x in systems)) for _ in range(RESAMPLES // batch)]
    tails = [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]
    return Estimate(statistic(*systems), *np.quantile(np.concatenate(values), tails, axis=0))
