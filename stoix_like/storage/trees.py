"""One tree of arrays in Orbax's format, whoever wrote it. Only what is asked for is read."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils.epath import Path

from stoix_like.core.errors import RunError, UsageError
from stoix_like.core.records import Tree
from stoix_like.core.settings import nested
from stoix_like.runtime import hosts
from stoix_like.storage import files, layout

METADATA, MARKER = "_METADATA", ocp.path.atomicity.COMMIT_SUCCESS_FILE
_WITHOUT_DATA = ("None", "Dict", "List", "Tuple", "NamedTuple")  # Orbax's types of empty node.


class Unreadable(RunError):
    """Files are missing or damaged."""


def entries(folder: Path) -> dict[tuple[str, ...], bool]:
    """The paths in the tree, and whether each holds data. This reads `_METADATA` alone."""
    file = folder if folder.name.endswith(METADATA) else folder / METADATA
    document = files.read_document(file)
    with files.failing_as(f"{file} is not the metadata of an Orbax tree", UsageError):
        return {
            tuple(str(step["key"]) for step in entry["key_metadata"]): (
                entry["value_metadata"]["value_type"] not in _WITHOUT_DATA
            )
            for entry in document["tree_metadata"].values()
        }


def shapes(folder: Path) -> dict[str, Any]:
    """By path, objects with `shape` and `dtype`, from the arrays' headers."""
    with _reading(folder), ocp.PyTreeCheckpointer() as reader:
        return layout.by_path(reader.metadata(files.absolute(folder)).item_metadata.tree)


def read(folder: Path, template: Tree) -> Tree:
    """The leaves that `template` has: on the devices that it names, or else in NumPy."""

    def how(leaf: Any) -> ocp.RestoreArgs:
        if sharding := getattr(leaf, "sharding", None):
            return ocp.ArrayRestoreArgs(restore_type=jax.Array, sharding=sharding)
        return ocp.RestoreArgs(restore_type=np.ndarray)

    arguments = ocp.args.PyTreeRestore(
        template, restore_args=jax.tree.map(how, template), partial_restore=True
    )
    # Unlike a checkpointer, the handler does not wait for other processes, which may have failed.
    with _reading(folder), contextlib.closing(ocp.PyTreeCheckpointHandler()) as reader:
        tree = reader.restore(files.absolute(folder), args=arguments)
        found = layout.by_path(tree)
        for path, like in layout.by_path(template).items():
            if not isinstance(leaf := found.get(path), jax.Array | np.ndarray):
                raise ValueError(f"it has no {path}")
            if getattr(like, "shape", leaf.shape) != leaf.shape:
                raise ValueError(f"its {path} has shape {leaf.shape}, not {like.shape}")
    return tree


def read_branch(folder: Path, *keys: str) -> Tree:
    """The dictionaries under `keys`, in NumPy. None if there is nothing there."""
    paths = (path for path, has_data in entries(folder).items() if has_data)
    template = nested({path: 0 for path in paths if path[: len(keys)] == keys})
    branch = template and read(folder, template)
    for key in keys if template else ():
        branch = branch[key]
    return branch if template else None


def write(folder: Path, tree: Tree) -> None:
    with files.failing_as(f"{folder} could not be written"), ocp.PyTreeCheckpointer() as writer:
        writer.save(files.absolute(folder), tree)
        blank_marker(folder)


@hosts.leader_only
def blank_marker(folder: Path) -> None:
    """Orbax writes the absolute path into this file, but reads only its presence."""
    if (marker := folder / MARKER).exists() and marker.stat().length:
        marker.write_bytes(b"")


def checksums(tree: Tree) -> dict[str, int]:
    """Collective. Sums of each leaf's words, however sharded. Orbax misses a changed bit."""

    def words(array: Any) -> int:
        host = np.ascontiguousarray(array)
        return int(host.view(f"u{min(host.itemsize, 4)}").sum(dtype=np.uint32))

    def total(leaf: Any) -> int:
        if not isinstance(leaf, jax.Array):
            return words(leaf) if hosts.leads() else 0
        return sum(words(x.data) for x in leaf.addressable_shards if not x.replica_id) % 2**32

    parts = hosts.gathered({path: total(leaf) for path, leaf in layout.by_path(tree).items()})
    return {path: sum(part[path] for part in parts) % 2**32 for path in parts[0]}


def verify(folder: Path, tree: Tree, expected: dict[str, int]) -> None:
    for path, found in checksums(tree).items():
        if found != expected.get(path):
            raise Unreadable(f"{folder} cannot be read: {path} is not as it was saved")


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Orbax logs pages about failures that it goes on to raise, and about files it can spare."""
    levels = {logger: logger.level for logger in map(logging.getLogger, ("absl", "asyncio"))}
    report = sys.unraisablehook

    def unless_a_late_write(failure: Any) -> None:
        """When one write of a save fails, the others find that nothing waits for them."""
        if str(failure.exc_value) != "Event loop is closed":
            report(failure)

    sys.unraisablehook = unless_a_late_write
    for logger in levels:
        logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        sys.unraisablehook = report
        for logger, level in levels.items():
            logger.setLevel(level)


@contextlib.contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        with quiet(), files.failing_as(f"{folder} cannot be read", Unreadable):
            yield
    except Unreadable:
        files.refuse_lfs_pointers(folder)
        raise
