"""How the processes of one run agree. With a single process all of this costs nothing.

What is marked *collective* must be called by every process, in the same order.
"""

import functools
import json
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from stoix_like.core.errors import RunError, UsageError
from stoix_like.core.types import Tree

P = ParamSpec("P")
T = TypeVar("T")


def count() -> int:
    """How many processes the run has."""
    return jax.process_count() if jax.distributed.is_initialized() else 1


def index() -> int:
    """This process's number, from 0."""
    return jax.process_index() if count() > 1 else 0


def is_leader() -> bool:
    """Whether this is process 0, which logs, and writes all but the others' shards."""
    return index() == 0


def leader_only(function: Callable[P, None]) -> Callable[P, None]:
    """Decorates a function so that it does nothing in any process but the leader."""

    @functools.wraps(function)
    def unless_following(*arguments: P.args, **options: P.kwargs) -> None:
        if is_leader():
            function(*arguments, **options)

    return unless_following


def share(size: int) -> slice:
    """This process's part of `size` things that are split over the mesh."""
    return slice(index() * size // count(), (index() + 1) * size // count())


def local(tree: Tree) -> Tree:
    """This process's own copy of replicated arrays."""
    return tree if count() == 1 else jax.tree.map(lambda x: x.addressable_data(0), tree)


def all_gather_arrays(tree: Tree) -> Tree:
    """Stacks every process's NumPy arrays on a new first axis. Collective."""
    if count() == 1:
        return jax.tree.map(lambda x: np.asarray(x)[None], tree)
    return multihost_utils.process_allgather(tree)


def all_gather_json(value: Any) -> list[Any]:
    """Lists every process's `value`, which must be plain data. Collective."""
    if count() == 1:
        return [value]
    text = json.dumps(value).encode()
    size = 1 << max(
        10, int(all_gather_arrays(np.int32(len(text))).max()).bit_length()
    )  # Few programs.
    texts = all_gather_arrays(np.frombuffer(text.ljust(size), np.uint8))
    return [json.loads(x.tobytes()) for x in texts]


def raise_together(function: Callable[[], T], *kinds: type[Exception]) -> T:
    """Calls `function`. If it raises one of our errors in any process, all raise it. Collective."""
    if count() == 1:
        return function()
    kinds, fault = (*kinds, UsageError, RunError), None
    try:
        result = function()
    except kinds as error:
        fault = ([isinstance(error, kind) for kind in kinds].index(True), str(error))
    for kind, message in filter(None, all_gather_json(fault)):
        raise kinds[kind](message)
    return result


def from_leader(function: Callable[[], T]) -> T:
    """Calls `function` in process 0, and gives all its plain result or its error. Collective."""
    return all_gather_json(raise_together(lambda: function() if is_leader() else None))[0]
