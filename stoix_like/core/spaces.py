"""What a task's observations and actions may be, and how that is written down as JSON.

A space is one of these, or a dictionary or tuple of spaces. An empty tuple stands for a part of an
observation that is left out, such as text.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

Tree: TypeAlias = Any  # As in `types`, which worker processes avoid because it imports JAX.
MAX_LISTED = 6  # Equal sizes that are written out one by one.


@dataclass(frozen=True)
class Discrete:
    """One choice among the `size` whole numbers from `start`, as an action or an observation."""

    size: int
    start: int = 0
    dtype: str = field(default="int64", kw_only=True)  # In which a task is given the action.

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
    dtype: str = field(default="int64", kw_only=True)  # In which a task is given the action.

    def __str__(self) -> str:
        factors = []
        for size, equal in itertools.groupby(self.sizes):
            count = len(list(equal))
            factors += [f"{size}^{count}"] if count > MAX_LISTED else [str(size)] * count
        return f"{' x '.join(factors)} discrete"


@dataclass(frozen=True, eq=False)
class Box:
    """Continuous actions between `low` and `high`, which are arrays in an action's shape and dtype.

    A bound may be infinite.
    """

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

    @property
    def dtype(self) -> str:
        """That of an action."""
        return self.low.dtype.name

    def __str__(self) -> str:
        return f"{self.size} continuous"


@dataclass(frozen=True)
class Numbers:
    """An observed array of real numbers, in any units. It is standardised for the network."""

    shape: tuple[int, ...]
    convolved: bool = field(default=False, kw_only=True)  # Whether a CNN takes it, as an `Image`.
    binary: bool = field(default=False, kw_only=True)  # Whether it holds only 0 and 1.

    @property
    def size(self) -> int:
        """How many numbers it has."""
        return math.prod(self.shape)

    def __str__(self) -> str:
        return f"{'image' if self.convolved else 'shape'} {self.shape}"


@dataclass(frozen=True)
class Image:
    """An observed image, which is scaled from [low, high] to [0, 1] and fed to a CNN.

    Its shape is [H, W], with channels before or after, or [frames, H, W, channels].
    """

    shape: tuple[int, ...]
    dtype: str = "uint8"
    low: float = 0.0
    high: float = 255.0
    # Whether its first axis has the latest frames, and moves on by one at each step.
    stacked: bool = field(default=False, kw_only=True)

    def __str__(self) -> str:
        return f"image {self.shape}"


ActionPart: TypeAlias = Discrete | MultiDiscrete | Box
Actions: TypeAlias = ActionPart | dict[str, Any] | tuple[Any, ...]
Part: TypeAlias = Discrete | MultiDiscrete | Numbers | Image
_BY_NAME: dict[str, type] = {
    kind.__name__: kind for kind in (Discrete, MultiDiscrete, Numbers, Image)
}


def parts(space: Tree, path: tuple[str | int, ...] = ()) -> Iterator[tuple[tuple, Any]]:
    """The parts of a space, in a fixed order, each with the keys that lead to it."""
    if isinstance(space, dict | tuple):
        for key in sorted(space) if isinstance(space, dict) else range(len(space)):
            yield from parts(space[key], (*path, key))
    else:
        yield path, space


def map_parts(function: Callable[[tuple, Any], Any], space: Tree, path: tuple = ()) -> Tree:
    """A value in the form of `space`, which holds `function(path, part)` for each part."""
    if isinstance(space, dict):
        return {key: map_parts(function, part, (*path, key)) for key, part in space.items()}
    if isinstance(space, tuple):
        return tuple(map_parts(function, part, (*path, i)) for i, part in enumerate(space))
    return function(path, space)


def pick(value: Tree, path: tuple) -> Any:
    """The part of a nested value that the keys in `path` lead to."""
    for key in path:
        value = value[key]
    return value


def left_out(space: Tree, path: tuple = ()) -> Iterator[tuple]:
    """The paths of the parts that an observation space leaves out."""
    if isinstance(space, dict | tuple):
        yield from [path] * (not space)
        for key in sorted(space) if isinstance(space, dict) else range(len(space)):
            yield from left_out(space[key], (*path, key))


def choice_sizes(actions: Actions) -> tuple[int, ...]:
    """The number of options in each of an action's discrete choices."""
    return tuple(x for _, part in parts(actions) if not isinstance(part, Box) for x in part.sizes)


def continuous_size(actions: Actions) -> int:
    """How many continuous numbers an action has."""
    return sum(part.size for _, part in parts(actions) if isinstance(part, Box))


def dotted(path: tuple) -> str:
    """A path as settings and messages write it, such as `arm.0`."""
    return ".".join(map(str, path))


def part_name(path: tuple, whole: str = "observation") -> str:
    """The name of a part in messages and exports, such as `observation.goal`."""
    return dotted((whole, *path))


def in_words(space: Tree) -> str:
    """A space as it is shown to the user."""
    return ", ".join(f"{dotted(path)}: {x}" if path else str(x) for path, x in parts(space))


def to_json(space: Tree) -> dict[str, Any]:
    """A space as plain data."""
    if isinstance(space, dict):
        return {"type": "Dict", "parts": {key: to_json(part) for key, part in space.items()}}
    if isinstance(space, tuple):
        return {"type": "Tuple", "parts": [to_json(part) for part in space]}
    if isinstance(space, Box):
        bounds = {"low": _listed(space.low), "high": _listed(space.high)}
        return {"type": "Box", **bounds, "dtype": space.dtype}
    return {"type": type(space).__name__, **dataclasses.asdict(space)}


def _listed(bounds: np.ndarray) -> Any:
    """JSON has no infinity, so such a bound is written as the text that NumPy reads back."""
    return np.where(np.isinf(bounds), bounds.astype(str), bounds.astype(object)).tolist()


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
