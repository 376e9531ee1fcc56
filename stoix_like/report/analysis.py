"""All the numbers of a report."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from stoix_like.core.errors import UsageError, unknown
from stoix_like.core.suite import same_task
from stoix_like.report import selection, statistics
from stoix_like.report.results import Result
from stoix_like.report.selection import Candidate
from stoix_like.report.statistics import Estimate

AGGREGATES = {"IQM": statistics.iqm, "Median": statistics.median, "Mean": statistics.mean}


class Analysis:
    """Across tasks each system is represented by its selected settings on each."""

    def __init__(self, results: Sequence[Result], bounds: Mapping[str, Sequence[float]]) -> None:
        self.results = results
        self.ranking = selection.ranked([x for x in results if x.system != "?"])
        self.systems = sorted({system for system, _ in self.ranking})
        self.envs = sorted({env for _, env in self.ranking})
        self.scales = {
            env: scale_of([x for x in results if x.env == env], bounds.get(env))
            for env in self.envs
        }
        normalised = {key: self._normalised(best) for key, (best, *_) in self.ranking.items()}
        present = {key for key, scores in normalised.items() if len(scores)}
        compared = sorted({system for system, _ in present})
        # Systems are compared only on the tasks that all of them have results for.
        self.shared = [env for env in self.envs if all((x, env) in present for x in compared)]
        self.scores = {
            x: [normalised[x, env] for env in self.shared] for x in compared if self.shared
        }

    def is_selected(self, result: Result) -> bool:
        best = self.ranking.get((result.system, result.env), [None])[0]
        return best is not None and best.score is not None and best.first.label == result.label

    @functools.cached_property
    def aggregates(self) -> dict[str, dict[str, Estimate]]:
        return {
            name: {system: statistics.estimate(statistic, x) for system, x in self.scores.items()}
            for name, statistic in AGGREGATES.items()
        }

    @functools.cached_property
    def profiles(self) -> tuple[np.ndarray, dict[str, Estimate]]:
        every = np.concatenate([task for x in self.scores.values() for task in x])
        thresholds = np.linspace(min(0, every.min()), max(1, every.max()), 201)
        profile = functools.partial(statistics.profile, thresholds=thresholds)
        return thresholds, {
            system: statistics.estimate(profile, x) for system, x in self.scores.items()
        }

    @functools.cached_property
    def improvements(self) -> dict[tuple[str, str], Estimate]:
        """For each pair, with the system that has the higher IQM first."""
        order = sorted(self.scores, key=lambda system: -statistics.iqm(self.scores[system]))
        return {
            (x, y): statistics.estimate(statistics.improvement, self.scores[x], self.scores[y])
            for x, y in itertools.combinations(order, 2)
        }

    def _normalised(self, candidate: Candidate) -> np.ndarray:
        values = [self.scales[x.env](x) for x in candidate.results]
        return np.array([value for value in values if value is not None])


def final_return(candidate: Candidate) -> Estimate | None:
    return (
        statistics.estimate(statistics.iqm, [candidate.scores]) if len(candidate.scores) else None
    )


def learning_curve(candidate: Candidate, against: str) -> tuple[np.ndarray, Estimate] | None:
    """The IQM over the seeds that finished, or if none did over those that began.

    A seed that stopped early keeps its last return.
    """
    finished = [x for x in candidate.results if x.score is not None] or candidate.results
    if not (curves := [curve for x in finished if (curve := x.curve(against))[0]]):
        return None
    places = np.unique(np.concatenate([x for x, _ in curves]))
    places = places[places >= max(x[0] for x, _ in curves)]
    places = places[np.unique(np.linspace(0, len(places) - 1, 200).round().astype(int))]
    returns = np.stack([np.interp(places, *curve) for curve in curves], -1)
    return places, statistics.estimate(statistics.iqm, [returns])


class Scale(NamedTuple):
    low: float
    high: float
    given: bool  # Or else observed.

    def __call__(self, result: Result) -> float | None:
        """A seed that diverged counts as 0: to leave it out would flatter its system."""
        if result.score is None:
            return 0.0 if result.status == "diverged" else None
        return (result.score - self.low) / ((self.high - self.low) or 1)


def scale_of(results: Sequence[Result], bounds: Sequence[float] | None) -> Scale:
    """Without `bounds`: the lowest mean return that any run logged, and the best final score."""
    if bounds:
        return Scale(bounds[0], bounds[1], given=True)
    scored = [result for result in results if result.score is not None]
    scores = [x.score for x in scored if x.score is not None] or [0.0]
    names = ("train/return", "eval/return")
    logged = (line.get(name) for x in scored for line in x.lines for name in names)
    return Scale(min([*scores, *(x for x in logged if x is not None)]), max(scores), given=False)


def checked_bounds(given: Mapping[str, Any], envs: Sequence[str]) -> dict[str, list[float]]:
    """By the tasks' ids."""
    bounds: dict[str, list[float]] = {}
    for name, pair in given.items():
        if not (matches := [env for env in envs if same_task(str(name), env)]):
            raise unknown("task in the bounds:", str(name), envs)
        numbers = isinstance(pair, list) and all(type(x) in (int, float) for x in pair)
        if not (numbers and len(pair) == 2 and -math.inf < pair[0] < pair[1] < math.inf):
            raise UsageError(f"the bounds of {name} must be [LOW, HIGH], not {pair}.")
        bounds |= {env: [float(pair[0]), float(pair[1])] for env in matches}
    return dict(sorted(bounds.items()))
