"""What a program costs, read from the program alone."""

import collections
import math
import re
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jax.stages import Compiled

from stoix_like.core.types import Tree

_KINDS = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute|collective-broadcast"
# An asynchronous one is counted at its end, whose shape is that of its result.
_COLLECTIVE = re.compile(rf"= (.*?) ({_KINDS})(?:-done)?\(")
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


class Collective(NamedTuple):
    """One kind of exchange between devices, such as an all-reduce, in a compiled program."""

    kind: str
    places: int  # In the program. One inside a loop runs many times.
    largest_bytes: int  # Of a result.


def product_flops(program: Jaxpr) -> int:
    """Counts the FLOPs of a program's matrix products and convolutions on one device.

    XLA's own estimate counts every loop's body once. Here a `scan` counts in full, a `while`
    once, and a `cond` as its most costly branch.
    """
    total = 0
    for equation in program.eqns:
        inner = [product_flops(part) for part in jaxprs_in_params(equation.params)]
        name = equation.primitive.name
        once = max(inner) if name == "cond" else sum(inner) + _own_flops(equation)
        total += once * (equation.params["length"] if name == "scan" else 1)
    return total


def _own_flops(equation: JaxprEqn) -> int:
    if equation.primitive.name not in ("dot_general", "conv_general_dilated"):
        return 0
    arrays: list[Any] = [x.aval for x in (*equation.invars, *equation.outvars)]
    (left, right, result), axes = arrays, equation.params["dimension_numbers"]
    if equation.primitive.name == "dot_general":
        return 2 * result.size * math.prod(left.shape[axis] for axis in axes[0][0])
    zeros = math.prod(equation.params["lhs_dilation"])  # Which are not multiplied.
    return 2 * result.size * right.size // right.shape[axes.rhs_spec[0]] // zeros


def collectives(program: Compiled) -> list[Collective]:
    """The exchanges between devices that a program makes, by kind."""
    sizes = collections.defaultdict(list)
    for shapes, kind in _COLLECTIVE.findall(program.as_text() or ""):
        sizes[kind].append(sum(_bytes(bits, sides) for _, bits, sides in _ARRAY.findall(shapes)))
    return [Collective(kind, len(each), max(each)) for kind, each in sorted(sizes.items())]


def size_in_bytes(tree: Tree) -> int:
    """The size of all of a tree's arrays, which may be abstract."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def peak_bytes(program: Compiled) -> int:
    """The most memory that a program needs on one device. Donated arguments count once."""
    use: Any = program.memory_analysis()
    passed = use.argument_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes
    return passed + use.temp_size_in_bytes + use.generated_code_size_in_bytes


def _bytes(bits: str, sides: str) -> int:
    return math.prod(int(side) for side in sides.split(",") if side) * int(bits or 8) // 8
