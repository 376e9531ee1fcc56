"""Compares what a task returns with its spaces, and with what float32 can tell apart."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from stoix_like.core import spaces
from stoix_like.core.environment import EnvSpec, Outcome
from stoix_like.core.errors import UsageError
from stoix_like.core.spaces import Box, Discrete, Image, MultiDiscrete, Numbers
from stoix_like.runtime.sebulba.worker import shaped

# A feature is lost in standardising if it varies by less than this share of its size, or in all.
LEAST_SHARE, LEAST_SPREAD = 3e-5, 1e-7
FAR = 1e3  # A feature nearer to 0 may just be slow, like the cosine of a small angle.
ROUNDING = 1e-13  # Changes below this share of the largest feature are taken for rounding errors.
WIDEST_ACTIONS = 1e6
Values = dict[tuple, np.ndarray]  # The parts of an observation, by their paths.


def parts_of(spec: EnvSpec, outcome: Outcome) -> Values:
    """The observed parts in their spaces' shapes, or a `UsageError` if they cannot be read."""
    if np.size(reward := outcome.reward) != 1 or np.asarray(reward).dtype.kind not in "biuf":
        raise UsageError(f"its reward must be one number, not {reward!r}.")
    values = {}
    for path, part in spaces.parts(spec.observations):
        name = spaces.part_name(path)
        try:
            value = np.asarray(spaces.pick(outcome.observation, path))
        except (LookupError, TypeError, ValueError):
            raise UsageError(
                f"its {name} is missing or ragged, but its space has {part}."
            ) from None
        if value.dtype.kind not in "biuf":
            raise UsageError(f"its {name} is not an array of numbers, but its space has {part}.")
        values[path] = shaped(value, part.shape, path)
    return values


def misfits(spec: EnvSpec, steps: Sequence[Values]) -> Iterator[str]:
    """Describes each part whose values would be destroyed by reading them as its space says."""
    for path, part in spaces.parts(spec.observations):
        values = np.stack([step[path] for step in steps]).astype(np.float64)
        if isinstance(part, Discrete | MultiDiscrete):
            low = np.reshape(part.starts, part.shape)
            high = low + np.reshape(part.sizes, part.shape) - 1
        elif isinstance(part, Image) and part.dtype == "uint8":
            low, high = np.array([0, 255])
        else:
            if (holes := np.isnan(values)).any():
                yield f"its {_feature(path, holes)} is nan."
            continue
        if (bad := (values != values.round()) | (values < low) | (values > high)).any():
            yield (
                f"its {_feature(path, bad)} is {values[bad][0]:g}, but its space has whole numbers"
                f" from {low.min():g} to {high.max():g}. Declare the space that the values have: a"
                " wrapper that changes them must change `observation_space` too."
            )


def first_infinity(spec: EnvSpec, steps: Sequence[Values]) -> str | None:
    """The name of a feature that was infinite, if any was."""
    for path, _ in spaces.parts(spec.observations):
        if (infinite := np.isinf([step[path] for step in steps])).any():
            return _feature(path, infinite)
    return None


def doubts(spec: EnvSpec, steps: Sequence[Values], bounds: Mapping[tuple, Any]) -> Iterator[str]:
    """Describes what may keep a run from learning. `bounds` are the declared (low, high)."""
    for path, part in spaces.parts(spec.observations):
        values = np.stack([step[path] for step in steps])
        if path in bounds:
            low, high = (np.asarray(x, np.float64) for x in bounds[path])
            slack = 1e-5 * np.abs(np.nan_to_num(values))  # For a float32 bound on a float64 value.
            if (outside := (values < low - slack) | (values > high + slack)).any():
                value = values[outside][0]
                yield f"its {_feature(path, outside)} is {value:g}, outside its space's bounds."
        if isinstance(part, Numbers) and values.dtype.kind != "b":
            yield from _too_fine(path, values)
    for path, part in spaces.parts(spec.actions):
        widths = part.high / 2 - part.low / 2 if isinstance(part, Box) else np.zeros(0)
        if (
            huge := np.isfinite(widths) & (widths > WIDEST_ACTIONS) & (widths < _no_bound(part))
        ).any():
            yield (
                f"its {spaces.part_name(path, 'action')} has bounds as far out as"
                f" {widths[huge].max():.0e}, and the policy starts by exploring all of that range."
                " Declare the range that is useful, or infinite bounds."
            )


def _no_bound(part: Any) -> float:
    """The half-width from which whole numbers count as unbounded."""
    return 2**29 if np.dtype(part.dtype).kind in "iu" else np.inf


def _too_fine(path: tuple, values: np.ndarray) -> Iterator[str]:
    """Finds a feature whose changes are more than rounding, and yet too small to be learnt from."""
    values = np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)
    spread, size = np.ptp(values, 0), np.abs(values).max(0)
    varies = spread > np.where(size > FAR, 0, ROUNDING * size.max())
    fine = varies & (spread < np.maximum(LEAST_SHARE * size, LEAST_SPREAD))
    lost = fine if (fine == varies).all() else fine & ((size > FAR) | (size < LEAST_SPREAD))
    if lost.any():
        yield (
            f"its {_feature(path, lost[None])} varies by only {spread[lost].flat[0]:.2g} at a"
            f" size of {size[lost].flat[0]:.2g}, which is lost in float32 or in standardising."
            " Subtract its offset or change its unit in the task."
        )


def _feature(path: tuple, flags: np.ndarray) -> str:
    """Names the first feature that `flags` [steps, ...] marks, such as `observation.rays[3]`."""
    index = np.argwhere(flags)[0, 1:].tolist()
    return spaces.part_name(path) + (str(index) if index else "")
