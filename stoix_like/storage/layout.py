"""How a tree of records is laid out in a checkpoint: as plain dictionaries and lists.

Any environment's state fits, and opening one needs none of its classes. Fields that are None and
arrays with no elements are left out. An optimiser's stateless stage keeps its place as None.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import SequenceKey, keystr

from stoix_like.core.records import Tree


def to_plain(tree: Tree) -> Tree:
    """`tree` may hold arrays, or their shapes and shardings."""
    root: dict[Any, Any] = {}
    for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=_is_stateless):
        if _is_stateless(leaf) or leaf.size:
            *parents, last = _steps(path)
            node = root
            for step in parents:
                node = node.setdefault(step, {})
            node[last] = None if _is_stateless(leaf) else _without_key_type(leaf)
    return _with_lists(root)


def from_plain(plain: Tree, template: Tree) -> Tree:
    """The inverse of `to_plain`, for a `template` of shapes and shardings."""

    def look_up(path: Tree, wanted: jax.ShapeDtypeStruct) -> Any:
        if not wanted.size:
            empty = np.zeros(wanted.shape, wanted.dtype)
            return jax.device_put(empty, wanted.sharding) if wanted.sharding else empty
        node = plain
        for step in _steps(path):
            node = node[step]
        return jax.random.wrap_key_data(node, dtype=wanted.dtype) if _is_key(wanted) else node

    return jax.tree.map_with_path(look_up, template)


def by_path(tree: Tree) -> dict[str, Any]:
    """The leaves, under names such as `params/ac_params/params/action_head/Dense_0/bias`."""
    leaves = jax.tree.leaves_with_path(tree)
    return {keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


def _steps(path: Tree) -> Iterator[int | str]:
    for step in path:
        yield step.idx if isinstance(step, SequenceKey) else keystr((step,), simple=True)


def _with_lists(node: Tree) -> Tree:
    if not isinstance(node, dict):
        return node
    if node and all(isinstance(step, int) for step in node):
        return [_with_lists(node.get(index)) for index in range(max(node) + 1)]
    return {step: _with_lists(child) for step, child in node.items()}


def _without_key_type(leaf: Any) -> Any:
    if not _is_key(leaf):
        return leaf
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jax.eval_shape(jax.random.key_data, leaf).update(sharding=leaf.sharding)
    return jax.random.key_data(leaf)


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _is_stateless(node: Any) -> bool:
    return isinstance(node, optax.EmptyState)
