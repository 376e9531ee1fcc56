"""Computes a report's numbers: normalised scores, their aggregates and learning curves."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from stoix_like.config import presets
from stoix_like.core.errors import UsageError, unknown
from stoix_like.core.suite import same_task
from stoix_like.report import selection, statistics
from stoix_like.report.results import Result, grouped
from stoix_like.report.selection import Candidate
from stoix_like.report.statistics import Estimate
from stoix_like.report.versions import Versions

AGGREGATES = {"IQM": statistics.iqm, "Median": statistics.median, "Mean": statistics.mean}


class Scale(NamedTuple):
    """The returns that a task's normalised scores take as 0 and 1."""

    low: float
    high: float
    source: str  # "given" by the user, "observed" in the runs, or what published bounds stand for.

    def __call__(self, result: Result) -> float | None:
        """The normalised score (return - low) / (high - low), or None without a score.

        A seed that diverged counts as 0, because leaving it out would flatter its system.
        """
        if result.score is None:
            return 0.0 if result.status == "diverged" else None
        return (result.score - self.low) / ((self.high - self.low) or 1)


def scale_of(results: Sequence[Result], bounds: Sequence[float] | None) -> Scale:
    """A task's scale: `bounds`, the published ones, or from the lowest return to the best score."""
    if bounds:
        return Scale(bounds[0], bounds[1], "given")
    for source, by_task in presets.published_bounds().items():
        if pair := by_task.get(results[0].env_id or results[0].env):
            return Scale(pair[0], pair[1], source)
    scored = [result for result in results if result.score is not None]
    scores = [x.score for x in scored if x.score is not None] or [0.0]
    names = ("train/return", "eval/return")
    logged = (line.get(name) for x in scored for line in x.lines for name in names)
    return Scale(min([*scores, *(x for x in logged if x is not None)]), max(scores), "observed")


def checked_bounds(given: Mapping[str, Any], envs: Sequence[str]) -> dict[str, list[float]]:
    """Validates the user's `TASK: [LOW, HIGH]` pairs, and keys them by the task ids in `envs`."""
    bounds: dict[str, list[float]] = {}
    for name, pair in given.items():
        if not (matches := [env for env in envs if name == env or same_task(str(name), env)]):
            raise unknown("task in the bounds:", str(name), envs)
        numbers = isinstance(pair, list) and all(type(x) in (int, float) for x in pair)
        if not (numbers and len(pair) == 2 and -math.inf < pair[0] < pair[1] < math.inf):
            raise UsageError(f"the bounds of {name} must be [LOW, HIGH], not {pair}.")
        bounds |= {env: [float(pair[0]), float(pair[1])] for env in matches}
    return dict(sorted(bounds.items()))


class Analysis:
    """Compares systems across tasks, each with the settings selected for it on each task.

    `scores` has each system's normalised scores: an array [seeds] for each task in `shared`. A
    system here is any column, be it a variant or a baseline. `names` has what to call each task.
    """

    def __init__(
        self,
        results: Sequence[Result],
        bounds: Mapping[str, Sequence[float]],
        names: Mapping[str, str],
    ) -> None:
        self.results, self.names, self.versions = results, names, Versions(results)
        self.ranking = selection.ranked([x for x in results if x.system != "?"])
        columns = sorted({(x.imported, x.place, x.system) for x in results if x.system != "?"})
        self.systems = list(dict.fromkeys(system for *_, system in columns))
        self.baselines = [system for imported, _, system in columns if imported]
        self.envs = sorted({env for _, env in self.ranking}, key=names.__getitem__)
        by_env = grouped(results, lambda result: result.env)
        given = {x.env: bounds.get(x.env) or bounds.get(x.env_id) for x in results}
        self.scales = {env: scale_of(by_env[env], given[env]) for env in self.envs}
        normalised = {key: self._normalised(best) for key, (best, *_) in self.ranking.items()}
        present = {key for key, scores in normalised.items() if len(scores)}
        compared = [x for x in self.systems if any((x, env) in present for env in self.envs)]
        # Systems are compared only on the tasks that all of them have results for.
        self.shared = [env for env in self.envs if all((x, env) in present for x in compared)]
        self.shared.sort()  # By id, or a task's name would change the bootstrap's draws.
        compared = compared if self.shared else []
        self.scores = {x: [normalised[x, env] for env in self.shared] for x in compared}

    def is_selected(self, result: Result) -> bool:
        """Whether this seed ran with the best settings of its system on its task."""
        best = self.ranking.get((result.system, result.env), [None])[0]
        return best is not None and best.score is not None and best.first.label == result.label

    def best_of(self, system: str, envs: Sequence[str]) -> int:
        """The most settings among which the system's were selected, on any of these tasks."""
        return max((len(self.ranking.get((system, env), ())) for env in envs), default=0)

    @functools.cached_property
    def aggregates(self) -> dict[str, dict[str, Estimate]]:
        """The IQM, median and mean of the normalised scores, by name and then by system."""
        return {name: self._estimates(statistic) for name, statistic in AGGREGATES.items()}

    @functools.cached_property
    def profiles(self) -> tuple[np.ndarray, dict[str, Estimate]]:
        """The thresholds [N], and each system's share of runs above each of them."""
        every = np.concatenate([task for x in self.scores.values() for task in x])
        thresholds = np.linspace(min(0, every.min()), max(1, every.max()), 201)
        profile = functools.partial(statistics.profile, thresholds=thresholds)
        return thresholds, self._estimates(profile)

    @functools.cached_property
    def improvements(self) -> dict[tuple[str, str], Estimate]:
        """The probability of improvement for each pair but two baselines, the higher IQM first."""
        order = sorted(self.scores, key=lambda system: -statistics.iqm(self.scores[system]))
        return {
            (x, y): statistics.estimate(statistics.improvement, self.scores[x], self.scores[y])
            for x, y in itertools.combinations(order, 2)
            if not (x in self.baselines and y in self.baselines)
        }

    def _estimates(self, statistic: Callable[..., np.ndarray]) -> dict[str, Estimate]:
        return {system: statistics.estimate(statistic, x) for system, x in self.scores.items()}

    def _normalised(self, candidate: Candidate) -> np.ndarray:
        values = [self.scales[x.env](x) for x in candidate.results]
        return np.array([value for value in values if value is not None])


def learning_curve(candidate: Candidate, against: str) -> tuple[np.ndarray, Estimate] | None:
    """The IQM of the evaluation return over the seeds that finished, or else over all seeds.

    A seed that stopped early keeps its last return. `against` is `step` or `wall_s`.

    Returns:
        At most 200 points on that axis [N] and the estimate there [N], or None without evaluations.
    """
    finished = [x for x in candidate.results if x.score is not None] or candidate.results
    if not (curves := [curve for x in finished if (curve := x.curve(against))[0]]):
        return None
    grid = np.unique(np.concatenate([x for x, _ in curves]))
    grid = grid[grid >= max(x[0] for x, _ in curves)]
    grid = grid[np.unique(np.linspace(0, len(grid) - 1, 200).round().astype(int))]
    returns = np.stack([np.interp(grid, *curve) for curve in curves], -1)
    return grid, statistics.estimate(statistics.iqm, [returns])
