"""What a task's observations and actions may be, and how that is written down as JSON.

An observation space is one of these, or a dictionary or tuple of observation spaces.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

Tree: TypeAlias = Any  # As in `types`, which worker processes avoid because it imports JAX.


@dataclass(frozen=True)
class Discrete:
    """One choice among the `size` whole numbers from `start`, as an action or an observation."""

    size: int
    start: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        """A choice is a scalar."""
        return ()

    @property
    def sizes(self) -> tuple[int, ...]:
        """The size as `MultiDiscrete` has it."""
        return (self.size,)

    @property
    def starts(self) -> tuple[int, ...]:
        """The start as `MultiDiscrete` has it."""
        return (self.start,)

    def __str__(self) -> str:
        return f"{self.size} discrete"


@dataclass(frozen=True)
class MultiDiscrete:
    """An array of choices in this `shape`. `sizes` and `starts` have an entry for each choice."""

    shape: tuple[int, ...]
    sizes: tuple[int, ...]
    starts: tuple[int, ...]

    def __str__(self) -> str:
        return f"{' x '.join(map(str, self.sizes))} discrete"


@dataclass(frozen=True, eq=False)
class Box:
    """Continuous actions between `low` and `high`: finite arrays in an action's shape and dtype."""

    low: np.ndarray
    high: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of an action."""
        return self.low.shape

    @property
    def size(self) -> int:
        """How many numbers an action has."""
        return self.low.size

    def __str__(self) -> str:
        return f"{self.size} continuous"


@dataclass(frozen=True)
class Numbers:
    """An observed array of real numbers, in any units. It is standardised for the network."""

    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        """How many numbers it has."""
        return math.prod(self.shape)

    def __str__(self) -> str:
        return f"shape {self.shape}"


@dataclass(frozen=True)
class Image:
    """An observed image, which is scaled from [low, high] to [0, 1] and fed to a CNN.

    Its shape is [H, W], with channels before or after, or [frames, H, W, channels].
    """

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
    """The name of a part in messages and exports, such as `observation.goal`."""
    return ".".join(map(str, ("observation", *path)))


def in_words(space: Tree) -> str:
    """An observation space as it is shown to the user."""
    return ", ".join(
        f"{'.'.join(map(str, path))}: {part}" if path else str(part) for path, part in parts(space)
    )


def to_json(space: Tree) -> dict[str, Any]:
    """A space as plain data."""
    if isinstance(space, dict):
        return {"type": "Dict", "parts": {key: to_json(part) for key, part in space.items()}}
    if isinstance(space, tuple):
        return {"type": "Tuple", "parts": [to_json(part) for part in space]}
    if isinstance(space, Box):
        bounds = {"low": space.low.tolist(), "high": space.high.tolist()}
        return {"type": "Box", **bounds, "dtype": space.low.dtype.name}
    return {"type": type(space).__name__, **dataclasses.asdict(space)}


def from_json(written: dict[str, Any]) -> Tree:
    """Reads what `to_json` wrote."""
    kind, fields = written["type"], {k: v for k, v in written.items() if k != "type"}
    if kind == "Dict":
        return {key: from_json(part) for key, part in fields["parts"].items()}
    if kind == "Tuple":
        return tuple(map(from_json, fields["parts"]))
    if kind == "Box":
        return Box(*(np.array(fields[bound], fields["dtype"]) for bound in ("low", "high")))
    return _BY_NAME[kind](**{k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()})
