"""What a task's observations and actions may be, and how that is written down as JSON.

An observation space is one of these, or a dictionary or tuple of observation spaces.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from stoix_like.core.records import Tree


@dataclass(frozen=True)
class Discrete:
    """One of the `size` whole numbers from `start`."""

    size: int
    start: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return ()

    @property
    def sizes(self) -> tuple[int, ...]:
        return (self.size,)

    @property
    def starts(self) -> tuple[int, ...]:
        return (self.start,)

    def __str__(self) -> str:
        return f"{self.size} discrete"


@dataclass(frozen=True)
class MultiDiscrete:
    """An array of discrete choices. `sizes` and `starts` are flat."""

    shape: tuple[int, ...]
    sizes: tuple[int, ...]
    starts: tuple[int, ...]

    def __str__(self) -> str:
        return f"{' x '.join(map(str, self.sizes))} discrete"


@dataclass(frozen=True, eq=False)
class Box:
    """Actions between finite bounds, which have the shape and the dtype of an action."""

    low: np.ndarray
    high: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.low.shape

    @property
    def size(self) -> int:
        return self.low.size

    def __str__(self) -> str:
        return f"{self.size} continuous"


@dataclass(frozen=True)
class Numbers:
    """An observed array in any units."""

    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return f"shape {self.shape}"


@dataclass(frozen=True)
class Image:
    """[height, width], with channels before or after, or [frames, height, width, channels]."""

    shape: tuple[int, ...]
    dtype: str = "uint8"
    low: float = 0.0
    high: float = 255.0

    def __str__(self) -> str:
        return f"image {self.shape}"


Actions: TypeAlias = Discrete | MultiDiscrete | Box
Part: TypeAlias = Discrete | MultiDiscrete | Numbers | Image
_BY_NAME: dict[str, type] = {
    kind.__name__: kind for kind in (Discrete, MultiDiscrete, Numbers, Image)
}


def parts(space: Tree, path: tuple[str | int, ...] = ()) -> Iterator[tuple[tuple, Part]]:
    """The parts of an observation space, in a fixed order, each with the keys that lead to it."""
    if isinstance(space, dict | tuple):
        for key in sorted(space) if isinstance(space, dict) else range(len(space)):
            yield from parts(space[key], (*path, key))
    else:
        yield path, space


def map_parts(function: Callable[[tuple, Part], Any], space: Tree, path: tuple = ()) -> Tree:
    """A value in the form of `space`, which holds `function(path, part)` for each part."""
    if isinstance(space, dict):
        return {key: map_parts(function, part, (*path, key)) for key, part in space.items()}
    if isinstance(space, tuple):
        return tuple(map_parts(function, part, (*path, i)) for i, part in enumerate(space))
    return function(path, space)


def part_name(path: tuple) -> str:
    return ".".join(map(str, ("observation", *path)))


def in_words(space: Tree) -> str:
    return ", ".join(
        f"{'.'.join(map(str, path))}: {part}" if path else str(part) for path, part in parts(space)
    )


def to_json(space: Tree) -> dict[str, Any]:
    if isinstance(space, dict):
        return {"type": "Dict", "parts": {key: to_json(part) for key, part in space.items()}}
    if isinstance(space, tuple):
        return {"type": "Tuple", "parts": [to_json(part) for part in space]}
    if isinstance(space, Box):
        bounds = {"low": space.low.tolist(), "high": space.high.tolist()}
        return {"type": "Box", **bounds, "dtype": space.low.dtype.name}
    return {"type": type(space).__name__, **dataclasses.asdict(space)}


def from_json(written: dict[str, Any]) -> Tree:
    kind, fields = written["type"], {k: v for k, v in written.items() if k != "type"}
    if kind == "Dict":
        return {key: from_json(part) for key, part in fields["parts"].items()}
    if kind == "Tuple":
        return tuple(map(from_json, fields["parts"]))
    if kind == "Box":
        return Box(*(np.array(fields[bound], fields["dtype"]) for bound in ("low", "high")))
    return _BY_NAME[kind](**{k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()})
