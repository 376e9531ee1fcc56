"""A task's own metrics, such as a cost or an achievement, reduced over each episode.

`EnvSpec.metrics` has the name and the reduction of each of the M metrics. NaN stands for one that
was not reported. Worker processes import this, so it imports no JAX: `xp` is NumPy or `jax.numpy`.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from stoix_like.core.errors import UsageError, unknown

REDUCTIONS = ("last", "mean", "sum", "max")
MAX_METRICS = 256
# What the log already has under `train/` or `eval/`.
TAKEN = (
    *("return", "return_min", "return_max", "length", "episodes", "unfinished", "search"),
    *("success_rate", "unstable_episodes", "steps_per_s", "grad_norm"),
)


def checked(metrics: Mapping[str, Any]) -> dict[str, str]:
    """The metrics in the order of their names, without those that are None."""
    kept = {name: metrics[name] for name in sorted(metrics) if metrics[name] is not None}
    for name, reduction in kept.items():
        if name in TAKEN or not re.fullmatch(r"\w[\w./ -]{0,99}", name):
            raise UsageError(
                f"env.metrics.{name} needs another name: of up to 100 letters, digits and _ . / -,"
                f" and none of {', '.join(TAKEN)}."
            )
        if reduction not in REDUCTIONS:
            raise unknown(f"reduction for env.metrics.{name}:", str(reduction), REDUCTIONS)
    if len(kept) > MAX_METRICS:
        raise UsageError(f"env.metrics has {len(kept)} entries, and at most {MAX_METRICS} may be.")
    return kept


def entries(report: Mapping | None, prefix: str = "") -> dict[str, Any]:
    """A step's report, such as its `info`, with what is nested under names such as `cost.heat`."""
    found: dict[str, Any] = {}
    for key, value in (report or {}).items():
        name = f"{prefix}{key}"
        found |= entries(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
    return found


def read(metrics: Mapping[str, str], report: Mapping | None, xp: Any = np) -> Any:
    """The values [M] in a step's report."""
    found = entries(report) if metrics else {}

    def number(name: str) -> Any:
        value = found.get(name)
        try:
            return xp.asarray(np.nan if value is None else value, np.float32).reshape(())
        except (TypeError, ValueError):
            raise UsageError(f"env.metrics.{name} must be one number, not {value!r:.80}.") from None

    return xp.asarray([number(name) for name in metrics], np.float32)


def blank(metrics: Mapping[str, str], *batch: int) -> np.ndarray:
    """The tallies [*batch, 2, M] at the start of an episode: each value so far, and its count."""
    return np.zeros((*batch, 2, len(metrics)), np.float32)


def added(metrics: Mapping[str, str], tallies: Any, values: Any, xp: Any = np) -> Any:
    """The `tallies` [..., 2, M] after a step with these `values` [..., M], if they are finite."""
    known, before = xp.isfinite(values), tallies[..., 0, :]
    values, count = xp.where(known, values, 0), tallies[..., 1, :] + known
    kinds = np.array(list(metrics.values()), str)
    after = xp.where(kinds == "mean", before + (values - before) / xp.maximum(count, 1), values)
    after = xp.where(kinds == "sum", before + values, after)
    after = xp.where((kinds == "max") & (count > 1), xp.maximum(before, values), after)
    return xp.stack([xp.where(known, after, before), count], -2)


def totals(tallies: Any, xp: Any = np) -> Any:
    """The episodes' values [..., M] so far."""
    return xp.where(tallies[..., 1, :] > 0, tallies[..., 0, :], np.nan)
