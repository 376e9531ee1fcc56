"""The sums from which a run's training lines are made."""

from dataclasses import dataclass, field

import numpy as np

from stoix_like.core.errors import RunError
from stoix_like.runtime.base import Rows
from stoix_like.runtime.report import ROLLOUT_COLUMNS
from stoix_like.storage.metrics import Line


def require_finite(rows: Rows, first_step: int, steps_per_row: int) -> None:
    """Names the earliest quantity that is NaN or infinite. Causes are listed before effects."""
    bad = np.argwhere(~np.isfinite(np.stack(list(rows.values()), -1)))
    if len(bad):
        row, name = bad[0][0], list(rows)[bad[0][1]]
        raise RunError(
            f"{name} is {rows[name][row]} at step {first_step + (row + 1) * steps_per_row}."
        )


@dataclass
class Tally:
    """Sums over the iterations since the last training line. It is saved with each checkpoint."""

    sums: dict[str, float] = field(default_factory=dict)
    iterations: int = 0
    learning_iterations: int = 0
    seconds: float = 0.0

    def add(self, rows: Rows, learning: bool, seconds: float) -> None:
        for name, values in rows.items():
            # Strictly in order, so that the sum does not depend on how the rows were grouped.
            self.sums[name] = float(np.cumsum([self.sums.get(name, 0.0), *values.tolist()])[-1])
        self.iterations += len(values)
        self.learning_iterations += len(values) if learning else 0
        self.seconds += seconds

    def line(self, steps_per_iteration: int) -> Line:
        steps, ends = self.iterations * steps_per_iteration, self.sums["episodes"]
        timings = {name: round(x, 3) for name, x in self.sums.items() if name.startswith("time/")}
        learnt = [name for name in self.sums if name not in (*ROLLOUT_COLUMNS, *timings)]
        judged = {"train/success_rate": self.sums["successes"]} if self.sums["judged"] else {}
        return {
            "train/return": _short(self.sums["episode_return"] / ends) if ends else None,
            "train/length": _short(self.sums["episode_length"] / ends) if ends else None,
            "train/episodes": round(ends * steps_per_iteration),
            **{name: _short(successes / ends) for name, successes in judged.items()},
            "train/steps_per_s": round(steps / self.seconds, 1),
            **timings,
            **{
                name: _short(self.sums[name] / self.learning_iterations)
                for name in (learnt if self.learning_iterations else ())
            },
        }


def _short(value: float) -> float:
    """Without the digits that float32 never had."""
    return float(f"{value:.6g}")
