"""Describes what an Orbax checkpoint holds, from its metadata alone."""

import math
from typing import Any

import numpy as np
from etils.epath import Path

from stoix_like.core.errors import UsageError
from stoix_like.storage import files, trees
from stoix_like.storage.trees import METADATA


def find_trees(path: Path) -> list[Path]:
    """The folders that each hold one tree: `path` itself, its items, or its newest step's items."""
    if (path / METADATA).exists() or (path.name.endswith(METADATA) and not path.is_dir()):
        return [path]
    inner = [child for child in files.children(path) if child.is_dir()]
    if numbered := [child for child in inner if _step_of(child) is not None]:
        return find_trees(max(numbered, key=lambda child: _step_of(child) or 0))
    return [child for child in inner if (child / METADATA).exists()]


def inspect(path: Path) -> dict[str, Any]:
    """Lists the path, shape, dtype and size of every leaf, without reading the arrays.

    `path` may be a tree, a checkpoint of several trees, a folder of steps, or one `_METADATA` file.
    """
    if not (found := find_trees(path)):
        raise UsageError(f"{path} holds no Orbax checkpoint: there is no {METADATA} file in it.")
    leaves, notes = [], []
    for tree in found:
        folder = tree if tree.is_dir() else tree.parent
        entries, shapes = trees.entries(tree), {}
        try:
            shapes = trees.shapes(folder)
        except UsageError as error:
            notes.append(str(error))
        except trees.Unreadable:
            notes.append(f"The arrays of {folder} are missing or damaged, so it has no shapes.")
        for keys, has_data in entries.items():
            name = "/".join(keys)
            leaf = {"path": name, "item": files.absolute(folder).name, "empty": not has_data}
            leaves.append(leaf | _described(shapes.get(name)))
    total = sum(leaf["bytes"] or 0 for leaf in leaves)
    return {"trees": list(map(str, found)), "leaves": leaves, "bytes": total, "notes": notes}


def _described(header: Any) -> dict[str, Any]:
    if (shape := getattr(header, "shape", None)) is None:
        return {"shape": None, "dtype": None, "bytes": None}
    dtype = np.dtype(header.dtype)
    return {"shape": list(shape), "dtype": dtype.name, "bytes": math.prod(shape) * dtype.itemsize}


def _step_of(folder: Path) -> int | None:
    """The step in a folder's name, such as `100` or `checkpoint_100`."""
    number = folder.name.rpartition("_")[2]
    return int(number) if number.isdecimal() else None
