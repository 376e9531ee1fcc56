"""How each member of a run is doing. A lone agent is member 0."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from stoix_like.core.records import Tree
from stoix_like.experiment.tally import Tally
from stoix_like.runtime.base import Rows
from stoix_like.runtime.evaluator import Scores
from stoix_like.storage import layout
from stoix_like.storage.metrics import Line


class Divergence(NamedTuple):
    step: int
    cause: str

    def __str__(self) -> str:
        return f"{self.cause} at step {self.step}."


@dataclass
class Standings:
    """It is saved with each checkpoint. A member that has diverged gets no more lines."""

    tallies: list[Tally]
    diverged: dict[int, Divergence] = field(default_factory=dict)

    @classmethod
    def fresh(cls, members: int) -> Self:
        return cls([Tally() for _ in range(members)])

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        diverged = {x["member"]: Divergence(x["step"], x["cause"]) for x in saved["diverged"]}
        return cls([Tally(**tally) for tally in saved["tallies"]], diverged)

    def to_json(self) -> dict[str, Any]:
        return {
            "tallies": [dataclasses.asdict(tally) for tally in self.tallies],
            "diverged": [{"member": i, **x._asdict()} for i, x in sorted(self.diverged.items())],
        }

    @property
    def living(self) -> list[int]:
        return [index for index in range(len(self.tallies)) if index not in self.diverged]

    def add(
        self, rows: Rows, step: int, steps_per_row: int, learning: bool, seconds: float
    ) -> None:
        """A divergence is blamed on the earliest bad quantity. Causes are listed before effects."""
        names = list(rows)
        table = np.stack(list(rows.values()), -1).reshape(len(self.tallies), -1, len(names))
        for index in self.living:
            if len(bad := np.argwhere(~np.isfinite(table[index]))):
                row, column = bad[0].tolist()
                cause = f"{names[column]} is {table[index, row, column]}"
                self.diverged[index] = Divergence(step + (row + 1) * steps_per_row, cause)
            else:
                self.tallies[index].add(names, table[index], learning, seconds)

    def check(self, params: Tree, step: int) -> None:
        for path, leaf in layout.by_path({"params": params}).items():
            finite = np.isfinite(np.asarray(leaf)).reshape(len(self.tallies), -1).all(1)
            for index in np.flatnonzero(~finite).tolist():
                self.diverged.setdefault(index, Divergence(step, f"{path} is not finite"))

    def training_lines(self, steps_per_iteration: int) -> dict[int, Line]:
        """By member, about the iterations since the last call."""
        tallies, self.tallies = self.tallies, [Tally() for _ in self.tallies]
        return {
            i: tallies[i].line(steps_per_iteration) for i in self.living if tallies[i].iterations
        }

    def evaluation_lines(self, scores: Scores, step: int) -> Iterator[tuple[int, Line]]:
        for index in self.living:
            own = Scores._make(x.reshape(len(self.tallies), -1)[index] for x in scores)
            if math.isfinite(mean := float(own.returns.mean(dtype=np.float64))):
                yield index, _evaluation_line(own, mean)
            else:
                self.diverged[index] = Divergence(step, f"eval/return is {mean}")


def _evaluation_line(scores: Scores, mean: float) -> Line:
    rate = scores.success_rate
    return {
        "eval/return": mean,
        "eval/return_min": float(scores.returns.min()),
        "eval/return_max": float(scores.returns.max()),
        "eval/episodes": len(scores.returns),
        "eval/length": float(scores.lengths.mean()),
        "eval/unfinished": int(scores.unfinished.sum()),
        **({} if rate is None else {"eval/success_rate": rate}),
    }
