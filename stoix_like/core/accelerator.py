"""The forms that loops take on a GPU or TPU, where a small program is bound by kernel launches.

Each array that a loop updates or records costs a kernel at every turn, so many small arrays are
joined into one. On a CPU everything here does the plain thing.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from stoix_like.core.types import Tree

# The names by which a compiled program's loops are found.
ITERATIONS, ACTING, UPDATES = "iterations", "acting", "updates"
PLAIN_PLATFORMS = ("cpu",)
MAX_JOINED = 2**17  # An array with more entries keeps a device busy for longer than a launch takes.
_NO_WORDS = np.zeros(0, np.int32)


def on_accelerator() -> bool:
    """Whether what is being traced runs on a mesh of GPUs or TPUs."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return device is not None and device.platform not in PLAIN_PLATFORMS


class _Vector(NamedTuple):
    values: Array


class Flat:
    """Stands a single vector in for each tree that is shaped like some weights.

    XLA cancels an `unpack` against the next `pack`, so consecutive uses copy nothing.
    """

    def __init__(self, weights: Tree) -> None:
        self._weights, self._layout = weights, _layout(weights)
        self._applies = on_accelerator() and len({x.dtype for x in jax.tree.leaves(weights)}) == 1

    def pack(self, tree: Tree) -> Tree:
        """`tree` with a vector for each copy of the weights, their gradient or its moments."""
        if not self._applies:
            return tree

        def alike(node: Tree) -> bool:
            return _layout(node) == self._layout

        return jax.tree.map(
            lambda x: _Vector(ravel_pytree(x)[0]) if alike(x) else x, tree, is_leaf=alike
        )

    def unpack(self, tree: Tree) -> Tree:
        """The inverse of `pack`."""
        if not self._applies:
            return tree
        unravel = ravel_pytree(self._weights)[1]
        return jax.tree.map(
            lambda x: unravel(x.values) if isinstance(x, _Vector) else x,
            tree,
            is_leaf=lambda x: isinstance(x, _Vector),
        )

    def call(self, function: Callable, *arguments: Tree) -> Any:
        """`function(*arguments)`, for a function that treats all of the weights' entries alike."""
        return self.unpack(function(*self.pack(arguments)))


def _layout(tree: Tree) -> tuple[Any, list[tuple[int, ...]]]:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [jnp.shape(x) for x in leaves]


def scan(name: str, body: Callable, carry: Tree, inputs: Tree) -> tuple[Tree, Tree]:
    """`jax.lax.scan` under a name. An accelerator records all small outputs as one row of words."""
    if not on_accelerator():
        with jax.named_scope(name):
            return jax.lax.scan(body, carry, inputs)
    shapes = []

    def joining(carry: Tree, now: Tree) -> tuple[Tree, Tree]:
        carry, outputs = body(carry, now)
        outputs = jax.tree.map(jnp.asarray, outputs)
        shapes.append(jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), outputs))
        leaves = jax.tree.leaves(outputs)
        row = jnp.concatenate([_NO_WORDS, *(_as_words(x).ravel() for x in leaves if _fits(x))])
        return carry, (row, [x for x in leaves if not _fits(x)])

    with jax.named_scope(name):
        carry, (rows, apart) = jax.lax.scan(joining, carry, inputs)
    sizes = [x.size for x in jax.tree.leaves(shapes[-1]) if _fits(x)]
    columns, others = iter(jnp.split(rows, np.cumsum(sizes, dtype=int), 1)), iter(apart)

    def restored(like: jax.ShapeDtypeStruct) -> Array:
        if not _fits(like):
            return next(others)
        words = next(columns).reshape(len(rows), *like.shape)
        return words.view(like.dtype) if like.dtype.itemsize == 4 else words.astype(like.dtype)

    return carry, jax.tree.map(restored, shapes[-1])


def _fits(x: Any) -> bool:
    return x.size <= MAX_JOINED and x.dtype in ("float32", "int32", "bool", "int8")


def _as_words(x: Array) -> Array:
    return x.view(jnp.int32) if x.dtype.itemsize == 4 else x.astype(jnp.int32)


def linear_recurrence(offset: Array, factor: Array) -> Array:
    """x_t = offset_t + factor_t x_{t+1} along the first axis, from x_T = 0, in log2(T) doublings.

    Where a factor is 0 nothing passes, not even NaN.
    """

    def later(x: Array, steps: int) -> Array:
        return jnp.concatenate([x[steps:], jnp.zeros_like(x[:steps])])

    for steps in (2**level for level in range((len(offset) - 1).bit_length())):
        offset += jnp.where(factor == 0, 0, factor * later(offset, steps))
        factor = jnp.where(factor == 0, 0, factor * later(factor, steps))
    return offset
