"""`env.schedule`: values that are piecewise linear in the run's step, and read at each reset.

Worker processes import this, so it imports no JAX: `xp` is NumPy or `jax.numpy`.
"""

import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from stoix_like.core.errors import UsageError

MAX_POINTS = 1000
Schedule: TypeAlias = Mapping[str, np.ndarray]  # By name, [points, 2]: a step and the value there.


def parsed(given: Mapping[str, Any]) -> Schedule:
    """The schedule that `env.schedule` describes. A lone number is a constant, and None is none."""
    return {name: _points(name, x) for name, x in sorted(given.items()) if x is not None}


def values_at(schedule: Schedule, step: Any = math.inf, xp: Any = np) -> dict[str, Any]:
    """Each value [] at `step`. Outside its points it is that of the nearest."""
    return {name: xp.interp(step, x[:, 0], x[:, 1]) for name, x in schedule.items()}


def _points(name: str, given: Any) -> np.ndarray:
    form = f"env.schedule.{name} must be [[STEP,VALUE],...], of finite numbers"
    try:
        points = np.array(given if isinstance(given, list | tuple) else [[0, given]], float)
    except (TypeError, ValueError):
        points = np.zeros(0)
    if points.shape[1:] != (2,) or not np.isfinite(points).all():
        raise UsageError(f"{form}, not {given!r:.80}.")
    if len(points) > MAX_POINTS:
        raise UsageError(f"{form}, with at most {MAX_POINTS:,} points, not {len(points):,}.")
    if points[0, 0] < 0 or (np.diff(points[:, 0]) <= 0).any():
        raise UsageError(f"{form}, in which no step is negative and each is above the one before.")
    return points
