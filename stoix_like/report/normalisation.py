"""The returns that count as 0 and as 1 on each task, so that tasks can be pooled."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from stoix_like.core.errors import UsageError, unknown
from stoix_like.core.names import same_task
from stoix_like.report.results import Result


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
