"""Reads action masks in their usual forms. Worker processes import this, so it imports no JAX.

Ours is one row of booleans, which has the options of each discrete choice in turn.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from stoix_like.core import spaces
from stoix_like.core.errors import UsageError
from stoix_like.core.spaces import Actions, Box, Tree

NAMES = ("action_mask", "action_masks", "legal_action_mask")  # In `info` or in an observation.


def key_in(observations: Tree) -> str | None:
    """The key at which an observation of this space holds a mask, if it does."""
    keys = observations if isinstance(observations, dict) else {}
    names = (*NAMES, *["mask"] * ("obs" in keys))  # The last is Tianshou's.
    return next((name for name in names if name in keys), None)


def as_row(actions: Actions, mask: Tree, batch: tuple[int, ...] = (), xp: Any = np) -> Any:
    """A mask as [*batch, options], or a `UsageError` if it does not fit the actions.

    It may be such a row already, or be nested like the actions, with None for a part that has no
    mask. That of `MultiDiscrete` may have an array for each choice. That of binary switches may
    have Gymnasium's form: 0 for off, 1 for on, and 2 for either.
    """
    width = sum(spaces.choice_sizes(actions))
    if isinstance(actions, Box):
        return xp.ones((*batch, 0), bool)
    if mask is None:
        return xp.ones((*batch, width), bool)
    if isinstance(actions, dict) and isinstance(mask, Mapping):
        if unknown := mask.keys() - actions.keys():
            raise UsageError(
                f"the action mask has {min(unknown)!r}, which is no part of an action."
            )
        rows = [as_row(actions[key], mask.get(key), batch, xp) for key in sorted(actions)]
    elif isinstance(actions, tuple) and isinstance(mask, tuple) and len(mask) == len(actions):
        rows = [as_row(*pair, batch, xp) for pair in zip(actions, mask, strict=True)]
    else:
        arrays = [xp.asarray(x) for x in _arrays(mask, nested=not batch)]
        if _is_of_switches(actions, arrays, batch):
            rows = [xp.stack([arrays[0] != 1, arrays[0] != 0], -1).reshape((*batch, width))]
        else:
            rows = [_in_a_row(x, batch) > 0 for x in arrays]
    if (found := sum(row.shape[-1] for row in rows)) != width:
        raise UsageError(
            f"the action mask has {found} entries, but {spaces.in_words(actions)} actions need"
            f" {width}: one for each option of each choice."
        )
    return xp.concatenate(rows, -1)


def _arrays(mask: Tree, nested: bool) -> list[Any]:
    """A list is taken apart only without a batch, whose rows it could otherwise be."""
    is_sequence = isinstance(mask, tuple) or (nested and isinstance(mask, list))
    if isinstance(mask, Mapping):
        raise UsageError("the action mask is a dictionary, but the actions that it masks are not.")
    if is_sequence and not all(map(np.isscalar, mask)):
        return [x for part in mask for x in _arrays(part, nested)]
    return [mask]


def _is_of_switches(actions: Any, arrays: list[Any], batch: tuple[int, ...]) -> bool:
    binary = isinstance(actions, spaces.MultiDiscrete) and set(actions.sizes) == {2}
    one = binary and len(arrays) == 1 and arrays[0].dtype != bool
    return one and arrays[0].shape == (*batch, *actions.shape)


def _in_a_row(array: Any, batch: tuple[int, ...]) -> Any:
    if array.shape[: len(batch)] != batch:
        raise UsageError(f"the action mask has shape {array.shape}, and the batch {batch}.")
    return array.reshape((*batch, math.prod(array.shape[len(batch) :])))
