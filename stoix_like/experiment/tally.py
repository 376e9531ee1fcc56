"""The sums from which a run's training lines are made."""

from dataclasses import dataclass, field

import numpy as np

from stoix_like.runtime.rows import ROLLOUT_COLUMNS
from stoix_like.storage.metrics import Line


@dataclass
class Tally:
    """Sums over the iterations since the last training line."""

    sums: dict[str, float] = field(default_factory=dict)
    iterations: int = 0
    learning_iterations: int = 0
    seconds: float = 0.0

    def add(self, names: list[str], rows: np.ndarray, learning: bool, seconds: float) -> None:
        # Strictly in order, so that the sums do not depend on how the rows were grouped.
        sums = np.vstack([[self.sums.get(name, 0.0) for name in names], rows]).cumsum(0)[-1]
        self.sums = dict(zip(names, sums.tolist(), strict=True))
        self.iterations += len(rows)
        self.learning_iterations += len(rows) if learning else 0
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
