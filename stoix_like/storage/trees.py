"""Reads, writes and checksums trees of arrays in Orbax's format, whoever wrote them.

A read loads only the leaves that are asked for. A learner's state is saved as plain dicts and
lists, which `to_plain` and `from_plain` convert, so reading it needs none of our classes.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from etils.epath import Path
from jax.tree_util import SequenceKey, keystr

from stoix_like.core.errors import Unreadable, UsageError
from stoix_like.core.settings import nest_keys
from stoix_like.core.types import Tree
from stoix_like.platform import hosts, patches
from stoix_like.storage import files

METADATA, MARKER = "_METADATA", ocp.path.atomicity.COMMIT_SUCCESS_FILE
UNFINISHED = ocp.path.step.TMP_DIR_SUFFIX  # What follows a folder's name while it is being written.
_ORBAX_FILES = (METADATA, MARKER, "_CHECKPOINT_METADATA", "_sharding", "array_metadatas", "d")
_WITHOUT_DATA = ("None", "Dict", "List", "Tuple", "NamedTuple")  # Orbax's types of empty node.


def entries(folder: Path) -> dict[tuple[str, ...], bool]:
    """The paths in the tree, and whether each holds data. This reads `_METADATA` alone."""
    file = folder if folder.name.endswith(METADATA) else folder / METADATA
    document = files.read_document(file)
    with files.reraise_as(f"{file} is not the metadata of an Orbax tree", UsageError):
        return {
            tuple(str(step["key"]) for step in entry["key_metadata"]): (
                entry["value_metadata"]["value_type"] not in _WITHOUT_DATA
            )
            for entry in document["tree_metadata"].values()
        }


def is_only_a_tree(folder: Path) -> bool:
    """Whether all that the folder holds, if anything, has a name that Orbax gives."""
    names = (path.name for path in files.children(folder))
    return all(name in _ORBAX_FILES or "ocdbt" in name for name in names)


def headers(folder: Path) -> Tree:
    """The tree, with a header that has `shape` and `dtype` in the place of each array."""
    with _reading(folder), ocp.PyTreeCheckpointer() as reader:
        return reader.metadata(files.absolute(folder)).item_metadata.tree


def shapes(folder: Path) -> dict[str, Any]:
    """Each array's header, by its path."""
    return by_path(headers(folder))


def read(folder: Path, template: Tree) -> Tree:
    """Reads the leaves that `template` has, with their shardings or else as NumPy arrays."""

    def restore_args(leaf: Any) -> ocp.RestoreArgs:
        if sharding := getattr(leaf, "sharding", None):
            return ocp.ArrayRestoreArgs(restore_type=jax.Array, sharding=sharding)
        return ocp.RestoreArgs(restore_type=np.ndarray)

    arguments = ocp.args.PyTreeRestore(
        template, restore_args=jax.tree.map(restore_args, template), partial_restore=True
    )
    # Unlike a checkpointer, the handler does not wait for other processes, which may have failed.
    with _reading(folder), contextlib.closing(ocp.PyTreeCheckpointHandler()) as reader:
        tree = reader.restore(files.absolute(folder), args=arguments)
        found = by_path(tree)
        for path, like in by_path(template).items():
            if not isinstance(leaf := found.get(path), jax.Array | np.ndarray):
                raise ValueError(f"it has no {path}")
            if getattr(like, "shape", leaf.shape) != leaf.shape:
                raise ValueError(f"its {path} has shape {leaf.shape}, not {like.shape}")
    return tree


def read_branch(folder: Path, *keys: str) -> Tree:
    """Reads the subtree under `keys` as dicts of NumPy arrays, or None if there is none."""
    paths = (path for path, has_data in entries(folder).items() if has_data)
    template = nest_keys({path: 0 for path in paths if path[: len(keys)] == keys})
    branch = template and read(folder, template)
    for key in keys if template else ():
        branch = branch[key]
    return branch if template else None


def write(folder: Path, tree: Tree) -> None:
    """Saves a tree in a new folder, and returns when it is complete."""
    with files.reraise_as(f"{folder} could not be written"), ocp.PyTreeCheckpointer() as writer:
        writer.save(files.absolute(folder), tree)
        blank_marker(folder)


@hosts.leader_only
def blank_marker(folder: Path) -> None:
    """Empties Orbax's commit marker, which holds an absolute path but only needs to exist."""
    if (marker := folder / MARKER).exists() and marker.stat().length:
        marker.write_bytes(b"")


def checksums(tree: Tree) -> dict[str, int]:
    """By path, the sum of each leaf's words modulo 2^32, however it is sharded. Collective.

    Orbax itself does not notice a changed bit.
    """

    def words(array: Any) -> int:
        if isinstance(array, jax.Array) and is_summed_in_place(array):
            return int(_sum_of_words(array))
        host = np.ascontiguousarray(array)
        return int(host.view(f"u{min(host.itemsize, 4)}").sum(dtype=np.uint32))

    def total(leaf: Any) -> int:
        if not isinstance(leaf, jax.Array):
            return words(leaf) if hosts.is_leader() else 0
        return sum(words(x.data) for x in leaf.addressable_shards if not x.replica_id) % 2**32

    parts = hosts.all_gather_json({path: total(leaf) for path, leaf in by_path(tree).items()})
    return {path: sum(part[path] for part in parts) % 2**32 for path in parts[0]}


def is_summed_in_place(array: jax.Array) -> bool:
    """Whether compiling a sum for it costs less than copying it from its device to the host."""
    return array.nbytes > 2**26 and all(x.platform != "cpu" for x in array.devices())


@jax.jit
def _sum_of_words(array: jax.Array) -> jax.Array:
    return array.view(f"u{min(array.itemsize, 4)}").sum(dtype=jnp.uint32)


def verify(folder: Path, tree: Tree, expected: dict[str, int]) -> None:
    """Raises `Unreadable` unless the tree read from `folder` has these checksums. Collective."""
    for path, found in checksums(tree).items():
        if found != expected.get(path):
            raise Unreadable(f"{folder} cannot be read: {path} is not as it was saved")


def to_plain(tree: Tree) -> Tree:
    """Converts a tree of arrays, or of their shapes and shardings, to nested dicts and lists.

    Random keys become their raw data, empty arrays are left out, and Optax's empty states become
    None.
    """
    root: dict[Any, Any] = {}
    for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=_is_stateless):
        if _is_stateless(leaf) or leaf.size:
            *parents, last = _path_keys(path)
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
        for step in _path_keys(path):
            node = node[step]
        return jax.random.wrap_key_data(node, dtype=wanted.dtype) if _is_key(wanted) else node

    return jax.tree.map_with_path(look_up, template)


def by_path(tree: Tree) -> dict[str, Any]:
    """The leaves, under names such as `params/ac_params/params/action_head/Dense_0/bias`."""
    leaves = jax.tree.leaves_with_path(tree)
    return {keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


@contextlib.contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        with patches.quiet_orbax(), files.reraise_as(f"{folder} cannot be read", Unreadable):
            yield
    except Unreadable:
        files.refuse_lfs_pointers(folder)
        raise


def _path_keys(path: Tree) -> Iterator[int | str]:
    for step in path:
        yield step.idx if isinstance(step, SequenceKey) else keystr((step,), simple=True)


def _with_lists(node: Tree) -> Tree:
    """Turns the dicts whose keys are all indices into lists, with None in any gaps."""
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
