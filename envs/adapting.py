"""Helpers for the suites' adapters: they check `env.kwargs`, infer spaces and find success flags.

Worker processes import this module, so it imports no JAX.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from stoix_like.core.errors import UsageError, unknown
from stoix_like.core.spaces import Image, Numbers, Tree

LEAST_SIDE = {"uint8": 5, "float32": 16}  # Smaller grids, such as MinAtar's, are taken as numbers.
NEVER = 2**31 - 1  # A time limit for a suite that cannot tell its own from a termination.


def parameter_names(constructor: Callable) -> list[str]:
    """The names of the arguments that a constructor takes by keyword."""
    parameters = inspect.signature(constructor).parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]


def refuse_unknown(given: Iterable[str], accepted: list[str]) -> None:
    """Refuses a key of `env.kwargs` that is not `accepted`, and offers the nearest that is."""
    for name in given:
        if name not in accepted:
            raise unknown("key under env.kwargs:", name, accepted)


def array_space(shape: tuple[int, ...], dtype: Any, low: Any = None, high: Any = None) -> Tree:
    """Classifies an observed array as an `Image` or as `Numbers`.

    An image has a height and a width of at least `LEAST_SIDE`, and channels too unless it is uint8.
    Its range is from `low` to `high` if they are finite, and otherwise the usual one for its dtype.
    """
    shape, kind = tuple(map(int, shape)), "uint8" if np.dtype(dtype) == np.uint8 else "float32"
    if not np.prod(shape):
        raise UsageError(f"an observation of shape {shape} is empty.")
    ranks = (2, 3, 4) if kind == "uint8" else (3, 4)
    if len(shape) not in ranks or sorted(shape)[-2] < LEAST_SIDE[kind]:
        return Numbers(shape)
    bounds = (0.0, 255.0 if kind == "uint8" else 1.0)
    if low is not None and np.isfinite([np.min(low), np.max(high)]).all():
        bounds = (float(np.min(low)), float(np.max(high)))
    return Image(shape, kind, *bounds) if bounds[0] < bounds[1] else Numbers(shape)


def traced_space(observation: Tree) -> Tree:
    """The space of what a JAX task's reset returns. Some tasks declare other shapes than that."""
    if isinstance(observation, Mapping):
        return {key: traced_space(part) for key, part in observation.items()}
    if isinstance(observation, tuple | list):
        return tuple(map(traced_space, observation))
    if not hasattr(observation, "shape"):
        kind = type(observation).__name__
        raise UsageError(f"an observation must be an array, a dictionary or a tuple, not a {kind}.")
    return array_space(observation.shape, observation.dtype)


def reported_success(*reports: Mapping[str, Any]) -> Any:
    """The first `is_success` or `success` entry in these dictionaries, or None if there is none."""
    for report in reports:
        for key in ("is_success", "success"):
            if key in report:
                return report[key]
    return None
