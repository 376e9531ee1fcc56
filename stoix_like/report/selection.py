"""The best settings of each system on each task, judged by all seeds together."""

import collections
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from etils.epath import Path

from stoix_like.report import statistics
from stoix_like.report.results import Result
from stoix_like.storage import files

CRITERION = (
    "The interquartile mean over seeds of the final return. Settings with which a smaller share of"
    " the seeds finished rank lower, whatever those seeds scored."
)


@dataclass(frozen=True)
class Candidate:
    """A system with one set of settings on one task."""

    results: list[Result]

    @property
    def first(self) -> Result:
        return self.results[0]

    @property
    def scores(self) -> np.ndarray:
        return np.array([x.score for x in self.results if x.score is not None])

    @property
    def score(self) -> float | None:
        return float(statistics.iqm([self.scores])) if len(self.scores) else None

    @property
    def merit(self) -> tuple[float, float]:
        return len(self.scores) / len(self.results), -math.inf if self.score is None else self.score


Ranking = dict[tuple[str, str], list[Candidate]]  # By system and task, the best first.


def ranked(results: Sequence[Result]) -> Ranking:
    groups = collections.defaultdict(list)
    for result in results:
        groups[result.system, result.env, result.label].append(result)
    ranking = collections.defaultdict(list)
    for (system, env, _), group in groups.items():
        ranking[system, env].append(Candidate(group))
    return {k: sorted(x, key=lambda x: x.merit, reverse=True) for k, x in sorted(ranking.items())}


def to_json(results: Sequence[Result], root: Path, spellings: Mapping[str, str]) -> dict[str, Any]:
    """The content of selection.json. `env` is as the sweep file has it."""

    def described(candidate: Candidate) -> dict[str, Any]:
        scored = [x for x in candidate.results if x.score is not None]
        return {
            "settings": candidate.first.settings,
            "score": candidate.score,
            "run": candidate.first.run.relative_to(root).as_posix(),
            "members": [x.member for x in scored],
            "seeds": [x.seed for x in scored],
            "scores": [x.score for x in scored],
            "seeds_without_score": [x.seed for x in candidate.results if x.score is None],
        }

    selected, missing = [], []
    for (system, env), (best, *others) in ranked(results).items():
        who = {"system": system, "env": spellings.get(env, env), "env_id": env}
        if best.score is None:
            missing.append(who | {"cause": best.first.cause})
        else:
            selected.append(who | described(best) | {"others": list(map(described, others))})
    facts = {"format_version": files.FORMAT_VERSION, "criterion": CRITERION}
    return facts | {"selected": selected, "missing": missing}
