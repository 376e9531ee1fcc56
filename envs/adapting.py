"""What the adapters share: checking `env.kwargs`, telling an observation's kind, and success.

Worker processes import this, so it imports no JAX.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from stoix_like.core.errors import UsageError, unknown
from stoix_like.core.spaces import Image, Numbers, Tree


def parameter_names(constructor: Callable) -> list[str]:
    parameters = inspect.signature(constructor).parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]


def refuse_unknown(given: Iterable[str], accepted: list[str]) -> None:
    for name in given:
        if name not in accepted:
            raise unknown("key under env.kwargs:", name, accepted)


LEAST_SIDE = {"uint8": 5, "float32": 16}  # Smaller grids, such as MinAtar's, are taken as numbers.


def array_space(shape: tuple[int, ...], dtype: Any, low: Any = None, high: Any = None) -> Tree:
    """An image has a height and a width; one that is not uint8 has channels too."""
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
    """From what a JAX task's reset returns, since some declare other shapes than they have."""
    if isinstance(observation, Mapping):
        return {key: traced_space(part) for key, part in observation.items()}
    if isinstance(observation, tuple | list):
        return tuple(map(traced_space, observation))
    if not hasattr(observation, "shape"):
        kind = type(observation).__name__
        raise UsageError(f"an observation must be an array, a dictionary or a tuple, not a {kind}.")
    return array_space(observation.shape, observation.dtype)


def reported_success(*reports: Mapping[str, Any]) -> Any:
    """None if none of `reports` says."""
    keys = ("is_success", "success")
    return next((report[key] for report in reports for key in keys if key in report), None)
