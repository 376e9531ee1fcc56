"""The levels of Jumanji's Sokoban: Boxoban's text files (Guez et al. 2018), or its own sources."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jumanji.environments.routing.sokoban import constants, generator, types

from stoix_like.core.errors import UsageError, unknown
from stoix_like.core.types import Key

SPLITS = {"train": "train", "held_out": "valid", "all": ""}  # With Boxoban's folder for each.
HOLD_OUT_EVERY = 10  # Of the levels in a folder that is not split already.
MAX_LEVELS = 2_000_000
_SIDE, _BOXES = constants.GRID_SIZE, constants.N_BOXES
_TOYS = (
    "Sokoban has only Jumanji's two sample levels. For Boxoban's, give env.kwargs.levels=DIR or"
    " env.kwargs.download=true."
)


class Levels(generator.Generator):
    """Draws one of these levels [N, 10, 10], which are the bytes of their text."""

    def __init__(self, levels: np.ndarray) -> None:
        self._levels = levels

    def __call__(self, key: Key) -> Any:
        level = jnp.asarray(self._levels)[jax.random.randint(key, (), 0, len(self._levels))]

        def layer(values: dict[bytes, int]) -> jax.Array:
            cells = [jnp.isin(level, np.frombuffer(symbols, np.uint8)) for symbols in values]
            return jnp.select(cells, list(values.values())).astype(jnp.uint8)

        fixed = layer({b"#": constants.WALL, b".*+": constants.TARGET})
        movable = layer({b"$*": constants.BOX, b"@+": constants.AGENT})
        return types.State(
            key=key,
            fixed_grid=fixed,
            variable_grid=movable,
            agent_location=self.get_agent_coordinates(movable),
            step_count=jnp.int32(0),
        )


def generator_of(
    levels: str | None = None, split: str = "train", download: bool = False
) -> tuple[Any, tuple[str, ...]]:
    """The generator that Sokoban's `env.kwargs` ask for, and what the user should be told."""
    if split not in SPLITS:
        raise unknown("env.kwargs.split", str(split), SPLITS)
    if levels is not None:
        return Levels(read_split(Path(str(levels)).expanduser(), split)), ()
    if download is True:
        return generator.HuggingFaceDeepMindGenerator(f"unfiltered-{SPLITS[split] or 'train'}"), ()
    return generator.ToyGenerator(), (_TOYS,)


def read_split(folder: Path, split: str) -> np.ndarray:
    """The levels [N, 10, 10] of a folder: one that has `train` and `valid`, or the files."""
    if not folder.is_dir():
        raise UsageError(f"env.kwargs.levels={folder} is not a folder.")
    folder = folder / "unfiltered" if (folder / "unfiltered").is_dir() else folder
    is_split = (folder / "train").is_dir() and (folder / "valid").is_dir()
    files = sorted((folder / SPLITS[split] if is_split else folder).rglob("[!.]*.[tT][xX][tT]"))
    found = list(itertools.islice((x for file in files for x in _read(file)), MAX_LEVELS + 1))
    if len(found) > MAX_LEVELS:
        raise UsageError(f"env.kwargs.levels={folder} has more than {MAX_LEVELS:,} levels.")
    levels = np.frombuffer("".join(found).encode(), np.uint8).reshape(-1, _SIDE, _SIDE)
    if not is_split and split != "all":
        levels = levels[(np.arange(len(levels)) % HOLD_OUT_EVERY == 1) == (split == "held_out")]
    if not len(levels):
        raise UsageError(
            f"env.kwargs.levels={folder} has {len(found)} levels in .txt files, and none for"
            f" split={split}."
        )
    return levels


def _read(file: Path) -> Iterator[str]:
    """Each level's rows as one text. Blank lines, and those that start with `;`, lie between."""
    try:
        lines = enumerate(map(str.rstrip, file.read_text("utf-8-sig").splitlines()), 1)
    except (OSError, UnicodeError) as error:
        raise UsageError(f"{file} cannot be read as UTF-8 text: {error}") from error
    for is_level, group in itertools.groupby(lines, lambda x: x[1][:1] not in ("", ";")):
        if is_level:
            numbers, rows = zip(*group, strict=True)
            level = "".join(row.ljust(_SIDE) for row in rows)
            counts = [level.count(a) + level.count(b) for a, b in ("@+", "$*", ".*")]
            counts[2] += level.count("+")
            fits = (len(rows), len(level)) == (_SIDE, _SIDE**2) and not level.strip("# .$*@+")
            if not fits or counts != [1, _BOXES, _BOXES]:
                raise UsageError(
                    f"{file}, line {numbers[0]}: a level must be {_SIDE} x {_SIDE} of walls (#) and"
                    f" spaces, with one player (@), {_BOXES} boxes ($) and {_BOXES} targets (.)."
                )
            yield level
