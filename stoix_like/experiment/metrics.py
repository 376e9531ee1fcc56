"""metrics.jsonl, and the sums from which its training lines are made."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from stoix_like.core.errors import RunError, UsageError
from stoix_like.experiment.run_directory import write_whole
from stoix_like.runtime.report import ROLLOUT_COLUMNS

Line = dict[str, Any]
Rows = Mapping[str, np.ndarray]  # By name, a value for each iteration.


def read_lines(path: Path) -> list[Line]:
    """A last line that a crash cut short is left out."""
    texts = path.read_text("utf-8-sig").rstrip().splitlines() if path.exists() else []
    lines = []
    for number, text in enumerate(texts, 1):
        try:
            lines.append(json.loads(text))
        except ValueError:
            if text.strip() and number < len(texts):
                raise UsageError(f"line {number} of {path} is not JSON.") from None
    return lines


def evaluation_returns(lines: list[Line]) -> dict[int, float]:
    return {line["step"]: line["eval/return"] for line in lines if "eval/return" in line}


def rewind(path: Path, step: int) -> list[Line]:
    """Drops the lines after `step`, which a run resumed from there is about to write again."""
    lines = [line for line in read_lines(path) if line["step"] <= step]
    write_whole(path, "".join(map(_encoded, lines)))
    return lines


def append(path: Path, line: Line) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(_encoded(line))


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
        learnt = [name for name in self.sums if name not in ROLLOUT_COLUMNS]
        return {
            "train/return": _short(self.sums["episode_return"] / ends) if ends else None,
            "train/length": _short(self.sums["episode_length"] / ends) if ends else None,
            "train/episodes": round(ends * steps_per_iteration),
            "train/steps_per_s": round(steps / self.seconds, 1),
            **{
                name: _short(self.sums[name] / self.learning_iterations)
                for name in (learnt if self.learning_iterations else ())
            },
        }


def _short(value: float) -> float:
    """Without the digits that float32 never had."""
    return float(f"{value:.6g}")


def _encoded(line: Line) -> str:
    return json.dumps(line, allow_nan=False) + "\n"
