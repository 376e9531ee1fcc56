"""Selects the best settings of each system on each task, judged by all their seeds together."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from etils.epath import Path

from stoix_like.report import statistics
from stoix_like.report.results import Result, by_settings, grouped
from stoix_like.storage import files

CRITERION = (
    "The interquartile mean over seeds of the final return. Settings with which a smaller share of"
    " the seeds finished rank lower, whatever those seeds scored."
)


@dataclass(frozen=True)
class Candidate:
    """The seeds of one system, with one choice of settings, on one task."""

    results: list[Result]

    @property
    def first(self) -> Result:
        """Any one result, for what they all share: the system, task and settings."""
        return self.results[0]

    @property
    def scores(self) -> np.ndarray:
        """The final returns of the seeds that finished, [seeds]."""
        return np.array([x.score for x in self.results if x.score is not None])

    @property
    def score(self) -> float | None:
        """The interquartile mean of `scores`, or None if no seed finished."""
        return float(statistics.iqm([self.scores])) if len(self.scores) else None

    @property
    def merit(self) -> tuple[float, float]:
        """The sort key: first the share of seeds that finished, then the score."""
        return len(self.scores) / len(self.results), -math.inf if self.score is None else self.score


Ranking = dict[tuple[str, str], list[Candidate]]  # By system and task, the best first.


def ranked(results: Sequence[Result]) -> Ranking:
    """Groups results into candidates, and orders those of each system and task by `CRITERION`."""
    candidates = [Candidate(seeds) for seeds in by_settings(results)]
    candidates.sort(key=lambda x: x.merit, reverse=True)
    return dict(sorted(grouped(candidates, lambda x: (x.first.system, x.first.env)).items()))


def to_json(results: Sequence[Result], root: Path, spellings: Mapping[str, str]) -> dict[str, Any]:
    """The content of selection.json for the sweep in `root`.

    `spellings` maps a task's id to its name in the sweep file, which is what `env` reports.
    """

    def described(candidate: Candidate) -> dict[str, Any]:
        scored = [x for x in candidate.results if x.score is not None]
        by_run = grouped(scored or candidate.results, lambda x: x.run.relative_to(root).as_posix())
        runs = [
            {"run": run, "members": [x.member for x in own if x.score is not None]}
            for run, own in by_run.items()
        ]
        return {
            "settings": candidate.first.settings,
            "score": candidate.score,
            **runs[0],
            **({"runs": runs} if runs[1:] else {}),
            "seeds": [x.seed for x in scored],
            "scores": [x.score for x in scored],
            "seeds_without_score": [x.seed for x in candidate.results if x.score is None],
        }

    selected, missing = [], []
    for (system, env), (best, *others) in ranked(results).items():
        env_id = best.first.env_id
        identity: dict[str, Any] = {
            "system": system,
            "env": spellings.get(env_id, env_id),
            "env_id": env_id,
        }
        identity |= {"variant_of": best.first.variant_of} if best.first.variant_of else {}
        identity |= {"env_kwargs": best.first.arguments} if env != env_id else {}
        if best.score is None:
            missing.append(identity | {"cause": best.first.cause})
        else:
            selected.append(identity | described(best) | {"others": list(map(described, others))})
    facts = {"format_version": files.FORMAT_VERSION, "criterion": CRITERION}
    return facts | {"selected": selected, "missing": missing}
