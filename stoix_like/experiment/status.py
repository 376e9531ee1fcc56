"""How each member of a run is doing: the sums behind its next training line, or why it diverged.

An agent that trains alone is member 0.
"""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from stoix_like.core.types import Tree
from stoix_like.runtime.base import MetricHistory
from stoix_like.runtime.evaluator import EpisodeScores
from stoix_like.runtime.metrics import OWN_COUNT, OWN_SUM, ROLLOUT_METRICS
from stoix_like.storage import trees
from stoix_like.storage.metrics import Line


@dataclass
class MetricAccumulator:
    """Sums over the iterations since the last training line."""

    sums: dict[str, float] = field(default_factory=dict)
    iterations: int = 0
    learning_iterations: int = 0
    seconds: float = 0.0

    def add(self, names: list[str], rows: np.ndarray, learning: bool, seconds: float) -> None:
        """Adds `rows` [iterations, names], which took `seconds` of `learning` or of warm-up."""
        # Strictly in order, so that the sums do not depend on how the rows were grouped.
        sums = np.vstack([[self.sums.get(name, 0.0) for name in names], rows]).cumsum(0)[-1]
        self.sums = dict(zip(names, sums.tolist(), strict=True))
        self.iterations += len(rows)
        self.learning_iterations += len(rows) if learning else 0
        self.seconds += seconds

    def line(self, steps_per_iteration: int) -> Line:
        """The training line of metrics.jsonl: the means of what has been added."""
        steps, ends = self.iterations * steps_per_iteration, self.sums["episodes"]
        timings = {name: round(x, 3) for name, x in self.sums.items() if name.startswith("time/")}
        own = {
            k.removeprefix(OWN_COUNT): x for k, x in self.sums.items() if k.startswith(OWN_COUNT)
        }
        of_acting = [prefix + name for prefix in (OWN_SUM, OWN_COUNT) for name in own]
        learnt = [x for x in self.sums if x not in (*ROLLOUT_METRICS, *of_acting, *timings)]
        learning = self.learning_iterations
        unstable = round(self.sums.get("unstable", 0) * steps_per_iteration)
        judged = {"train/success_rate": self.sums["successes"]} if self.sums["judged"] else {}
        return {
            "train/return": _short(self.sums["episode_return"] / ends) if ends else None,
            "train/length": _short(self.sums["episode_length"] / ends) if ends else None,
            "train/episodes": round(ends * steps_per_iteration),
            **{name: _short(successes / ends) for name, successes in judged.items()},
            **({"train/unstable_episodes": unstable} if unstable else {}),
            **{
                f"train/{name}": _short(self.sums[OWN_SUM + name] / count) if count else None
                for name, count in own.items()
            },
            "train/steps_per_s": round(steps / self.seconds, 1),
            **timings,
            **{name: _short(self.sums[name] / learning) for name in learnt if learning},
        }


class Divergence(NamedTuple):
    """When a member's numbers stopped being finite, and which was the first."""

    step: int
    cause: str

    def __str__(self) -> str:
        return f"{self.cause} at step {self.step}."


def diverged_to_json(diverged: dict[int, Divergence]) -> list[dict[str, Any]]:
    """The diverged members as run.json and checkpoints list them."""
    return [{"member": i, **x._asdict()} for i, x in sorted(diverged.items())]


def diverged_from_json(listed: list[dict[str, Any]]) -> dict[int, Divergence]:
    """Reads what `diverged_to_json` wrote."""
    return {x["member"]: Divergence(x["step"], x["cause"]) for x in listed}


@dataclass
class PopulationStatus:
    """The status of every member, which each checkpoint saves. One that diverged gets no lines."""

    accumulators: list[MetricAccumulator]
    diverged: dict[int, Divergence] = field(default_factory=dict)

    @classmethod
    def fresh(cls, members: int) -> Self:
        """The status of this many members at the start."""
        return cls([MetricAccumulator() for _ in range(members)])

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        """Reads what `to_json` wrote."""
        diverged = diverged_from_json(saved["diverged"])
        return cls([MetricAccumulator(**accumulator) for accumulator in saved["tallies"]], diverged)

    def to_json(self) -> dict[str, Any]:
        """The status as plain data, for a checkpoint's `progress`."""
        return {
            "tallies": [dataclasses.asdict(accumulator) for accumulator in self.accumulators],
            "diverged": diverged_to_json(self.diverged),
        }

    @property
    def living(self) -> list[int]:
        """The numbers of the members that have not diverged."""
        return [index for index in range(len(self.accumulators)) if index not in self.diverged]

    def add(
        self, rows: MetricHistory, step: int, steps_per_row: int, learning: bool, seconds: float
    ) -> None:
        """Takes in the metrics of some iterations that began at `step`.

        A divergence is blamed on the first quantity that is not finite, as causes are listed before
        their effects.
        """
        names = list(rows)
        table = np.stack(list(rows.values()), -1).reshape(len(self.accumulators), -1, len(names))
        for index in self.living:
            if len(bad := np.argwhere(~np.isfinite(table[index]))):
                row, column = bad[0].tolist()
                cause = f"{names[column]} is {table[index, row, column]}"
                self.diverged[index] = Divergence(step + (row + 1) * steps_per_row, cause)
            else:
                self.accumulators[index].add(names, table[index], learning, seconds)

    def check(self, params: Tree, step: int) -> None:
        """Notes the members whose parameters are not all finite."""
        for path, leaf in trees.by_path({"params": params}).items():
            finite = np.isfinite(np.asarray(leaf)).reshape(len(self.accumulators), -1).all(1)
            for index in np.flatnonzero(~finite).tolist():
                self.diverged.setdefault(index, Divergence(step, f"{path} is not finite"))

    def training_lines(self, steps_per_iteration: int) -> dict[int, Line]:
        """By member, the line about the iterations since the last call."""
        sums = self.accumulators
        self.accumulators = [MetricAccumulator() for _ in sums]
        return {i: sums[i].line(steps_per_iteration) for i in self.living if sums[i].iterations}

    def evaluation_lines(self, scores: EpisodeScores, step: int) -> Iterator[tuple[int, Line]]:
        """Yields each living member's number and line, unless its return is not finite."""
        for index in self.living:
            own = scores.of_member(index, len(self.accumulators))
            if math.isfinite(mean := float(own.returns.mean(dtype=np.float64))):
                yield index, _evaluation_line(own, mean)
            else:
                self.diverged[index] = Divergence(step, f"eval/return is {mean}")


def _evaluation_line(scores: EpisodeScores, mean: float) -> Line:
    rate = scores.success_rate
    return {
        "eval/return": mean,
        "eval/return_min": float(scores.returns.min()),
        "eval/return_max": float(scores.returns.max()),
        "eval/episodes": len(scores.returns),
        "eval/length": float(scores.lengths.mean()),
        "eval/unfinished": int(scores.unfinished.sum()),
        **({} if rate is None else {"eval/success_rate": rate}),
        **{f"eval/{name}": x for name, x in scores.mean_metrics.items()},
    }


def _short(value: float) -> float:
    """Without the digits that float32 never had."""
    return float(f"{value:.6g}")
