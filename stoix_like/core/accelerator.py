"""The forms that loops take on a GPU or TPU, where a small program is bound by kernel launches.

Each array that a loop updates or records costs a kernel at every turn, so many small arrays are
joined into one. On a CPU everything here does the plain thing.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, jaxprs_in_params

from stoix_like.core.types import Tree

# The names by which a compiled program's loops are found.
ITERATIONS, ACTING, UPDATES = "iterations", "acting", "updates"
PLAIN_PLATFORMS = ("cpu",)
MAX_RECORDED = 2**17  # With more entries, an array keeps a device busier than a launch does.
MAX_CARRIED = 64  # Counts, duals and statistics.
MAX_UNROLLED = 4000  # Operations. More would take too long to compile.


def on_accelerator() -> bool:
    """Whether what is being traced runs on a mesh of GPUs or TPUs."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return device is not None and device.platform not in PLAIN_PLATFORMS


class _Packed(NamedTuple):
    vector: Array
    matrices: list[Array]


class Flat:
    """Stands a single vector in for each tree that is shaped like some weights.

    XLA cancels an `unpack` against the next `pack`, so consecutive uses copy nothing.
    """

    def __init__(self, weights: Tree, matrices: bool = True) -> None:
        """Without `matrices` those stay apart, since a product would first copy its own out."""
        self._layout, dtypes = _layout(weights), {x.dtype for x in jax.tree.leaves(weights)}
        self._joins = [matrices or len(shape) < 2 for shape in self._layout[1]]
        self._applies = on_accelerator() and len(dtypes) == 1 and any(self._joins)

    def pack(self, tree: Tree) -> Tree:
        """`tree` with a vector for each copy of the weights, their gradient or its moments."""

        def alike(node: Tree) -> bool:
            return self._applies and _layout(node) == self._layout

        def packed(weights: Tree) -> _Packed:
            leaves = list(zip(jax.tree.leaves(weights), self._joins, strict=True))
            vector = jnp.concatenate([x.ravel() for x, joins in leaves if joins])
            return _Packed(vector, [x for x, joins in leaves if not joins])

        return jax.tree.map(lambda x: packed(x) if alike(x) else x, tree, is_leaf=alike)

    def unpack(self, tree: Tree) -> Tree:
        """The inverse of `pack`."""
        structure, shapes = self._layout

        def unpacked(node: _Packed) -> Tree:
            joined = _split(node.vector, list(itertools.compress(shapes, self._joins)))
            apart = iter(node.matrices)
            return structure.unflatten(next(joined if x else apart) for x in self._joins)

        def is_packed(node: Tree) -> bool:
            return isinstance(node, _Packed)

        return jax.tree.map(lambda x: unpacked(x) if is_packed(x) else x, tree, is_leaf=is_packed)

    def call(self, function: Callable, *arguments: Tree) -> Any:
        """`function(*arguments)`, for a function that treats all of the weights' entries alike."""
        if not self._applies:
            return function(*arguments)
        return self.unpack(function(*self.pack(arguments)))


def _layout(tree: Tree) -> tuple[Any, list[tuple[int, ...]]]:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [jnp.shape(x) for x in leaves]


def _split(vector: Array, shapes: list[tuple[int, ...]]) -> Iterator[Array]:
    edges = np.cumsum([math.prod(shape) for shape in shapes], dtype=int)
    return map(jnp.reshape, jnp.split(vector, edges), shapes)


def scan(name: str, body: Callable, carry: Tree, inputs: Tree) -> tuple[Tree, Tree]:
    """`jax.lax.scan` under a name. An accelerator joins what is small in its carry and outputs."""
    if not on_accelerator():
        with jax.named_scope(name):
            return jax.lax.scan(body, carry, inputs)

    def joining(carry: _Joined, now: Tree) -> tuple[_Joined, _Joined]:
        after, outputs = body(carry.parted(), now)
        return _Joined.of(after, MAX_CARRIED), _Joined.of(outputs, MAX_RECORDED)

    with jax.named_scope(name):
        carry, outputs = jax.lax.scan(joining, _Joined.of(carry, MAX_CARRIED), inputs)
    return carry.parted(), jax.vmap(_Joined.parted)(outputs)


def fold(body: Callable, carry: Tree, inputs: Tree) -> Tree:
    """The last carry of `jax.lax.scan`. An accelerator unrolls a loop that has little to do."""

    def loop(unroll: bool) -> Tree:
        return jax.lax.scan(body, carry, inputs, unroll=unroll)[0]

    if not on_accelerator():
        return loop(False)
    return loop(operations(jax.make_jaxpr(lambda: loop(False))().jaxpr) <= MAX_UNROLLED)


def operations(program: Jaxpr) -> float:
    """How many a program makes. With a loop of unknown length there is no bound."""
    total = 0.0
    for equation in program.eqns:
        if equation.primitive.name == "while":
            return float("inf")
        turns = equation.params["length"] if equation.primitive.name == "scan" else 1
        total += turns * (sum(map(operations, jaxprs_in_params(equation.params))) or 1)
    return total


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Joined:
    """A tree whose small arrays lie in one row of integers, which keep any float's bits."""

    row: Array
    others: list[Array]
    structure: Any = field(metadata={"static": True})
    kinds: tuple[Any, ...] = field(metadata={"static": True})  # None for each of `others`.

    @classmethod
    def of(cls, tree: Tree, most: int) -> Self:
        leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, tree))
        small = [x.size <= most and x.dtype in ("float32", "int32", "bool", "int8") for x in leaves]
        pairs, empty = list(zip(leaves, small, strict=True)), np.zeros(0, np.int32)
        row = jnp.concatenate(
            [empty, *(_cast(x, empty.dtype).ravel() for x, fits in pairs if fits)]
        )
        kinds = tuple((x.shape, x.dtype) if fits else None for x, fits in pairs)
        return cls(row, [x for x, fits in pairs if not fits], structure, kinds)

    def parted(self) -> Tree:
        words, others = _split(self.row, [x[0] for x in self.kinds if x]), iter(self.others)
        return self.structure.unflatten(
            _cast(next(words), x[1]) if x else next(others) for x in self.kinds
        )


def _cast(x: Array, dtype: np.dtype) -> Array:
    return x.view(dtype) if x.dtype.itemsize == dtype.itemsize else x.astype(dtype)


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
