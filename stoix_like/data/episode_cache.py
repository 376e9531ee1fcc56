"""Keeps a dataset's encoded steps in a temporary file, and draws shuffled sequences from it.

Reading an episode through Minari takes far longer than learning from it, so each is read once into
an `EpisodeCache`. `Shuffle` then serves every sequence once per epoch, in bounded memory.
"""

import itertools
import os
import tempfile
import weakref
import zlib
from collections.abc import Iterator

import jax
import numpy as np

from stoix_like.core.actions import dummy_action
from stoix_like.core.encoding import dummy_observation
from stoix_like.core.environment import EnvSpec
from stoix_like.core.errors import RunError
from stoix_like.core.recordings import Episode, SequenceBatch, SequenceSpec

CHUNK_BYTES = 2**16  # The unit in which a dataset too large for memory is read and shuffled.
INDEX_BYTES = 12  # The memory that shuffling a block needs for each of its rows.
_FIELDS = ("action", "reward", "terminated", "truncated")


class EpisodeCache:
    """A table of fixed-size rows in a nameless temporary file, which is read in chunks.

    An episode has a row for each step, and one for its final observation. A sequence is identified
    by its *anchor*: the row of its first step after the burn-in. A row also records how many steps
    of its episode come `before` and `after` it.
    """

    def __init__(self, spec: EnvSpec, sequence_spec: SequenceSpec) -> None:
        self.sequence_spec = sequence_spec
        obs, action = jax.eval_shape(lambda: (dummy_observation(spec), dummy_action(spec.actions)))
        leaves, self._obs = jax.tree.flatten(obs)
        self._parts = [f"obs{number}" for number in range(len(leaves))]
        fields = [(name, x.dtype, x.shape) for name, x in zip(self._parts, leaves, strict=True)]
        fields += [("action", action.dtype, action.shape)]
        outcome = [("reward", "f4"), ("terminated", "?"), ("truncated", "?")]
        position = [("anchor", "?"), ("before", "i4"), ("after", "i4")]
        self.row = np.dtype([*fields, *outcome, *position], align=True)
        self.chunk_rows = max(CHUNK_BYTES // self.row.itemsize, 4 * sequence_spec.length)
        self.rows, self.checksum = 0, 0
        self.anchors: list[int] = []  # The number of anchors in each chunk.
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def add(self, episode: Episode) -> None:
        """Appends an encoded episode. The checksum does not depend on the order of episodes."""
        rows = np.zeros((steps := len(episode.rewards)) + 1, self.row)
        for name, values in zip(self._parts, jax.tree.leaves(episode.observations), strict=True):
            rows[name] = values
        for name, values in zip(_FIELDS, episode[1:5], strict=True):
            rows[name][:-1] = values
        rows["before"], rows["after"] = np.arange(steps + 1), steps - 1 - np.arange(steps + 1)
        self.checksum = (self.checksum + zlib.crc32(rows.view(np.uint8).data)) % 2**32
        rows["anchor"][: max(steps - self.sequence_spec.trained, 0) + 1] = True
        chunks = (self.rows + np.flatnonzero(rows["anchor"])) // self.chunk_rows
        self.anchors += [0] * (chunks[-1] + 1 - len(self.anchors))
        for chunk, count in zip(*np.unique(chunks, return_counts=True), strict=True):
            self.anchors[chunk] += int(count)
        try:
            rows.tofile(self._file)
        except OSError as error:
            raise RunError(
                f"the dataset does not fit in {tempfile.gettempdir()}. Set TMPDIR to a larger disk."
            ) from error
        self.rows += len(rows)

    def load(self, chunks: np.ndarray, into: np.ndarray) -> np.ndarray:
        """Reads chunks from the file, each with the margins that its sequences reach into.

        Args:
            chunks: [N] the numbers of the chunks.
            into: The rows to fill, at least [N * span].

        Returns:
            The indices in `into` of those chunks' anchors.
        """
        anchors, size = [], self.row.itemsize
        for number, chunk in enumerate(chunks.tolist()):
            first = chunk * self.chunk_rows
            burn_in, place = min(first, self.sequence_spec.burn_in), number * self.span
            part, offset = into[place : place + self.span], (first - burn_in) * size
            count = os.preadv(self._file.fileno(), [part.view(np.uint8).data], offset) // size
            own = part["anchor"][burn_in : min(burn_in + self.chunk_rows, count)]
            anchors.append((place + burn_in + np.flatnonzero(own)).astype(np.int32))
        return np.concatenate(anchors)

    @property
    def span(self) -> int:
        """The number of rows in a chunk and its margins."""
        return self.chunk_rows + self.sequence_spec.length

    def gather(self, rows: np.ndarray, anchors: np.ndarray) -> np.ndarray:
        """Picks the sequences at `anchors` [B] out of loaded `rows`.

        The result is [B, 2, T]: the row of each step, and the row of its successor.
        """
        sequence_spec, edges = self.sequence_spec, rows.take(anchors)[:, None]
        offsets = np.arange(-sequence_spec.burn_in, sequence_spec.length - sequence_spec.burn_in)
        steps = anchors[:, None] + offsets.clip(-edges["before"], edges["after"])
        return rows.take(np.stack([steps, steps + 1], 1))

    def as_batch(self, gathered: np.ndarray) -> SequenceBatch:
        """Turns gathered rows [..., B, 2, T] into a batch whose fields start with [..., T, B]."""
        now, following = np.moveaxis(gathered, (-2, -3), (0, -1))
        obs, next_obs = (
            jax.tree.unflatten(self._obs, [np.ascontiguousarray(x[name]) for name in self._parts])
            for x in (now, following)
        )
        fields = (np.ascontiguousarray(now[name]) for name in _FIELDS)
        return SequenceBatch._make((obs, *fields, next_obs))


class Shuffle:
    """Serves a cache's sequences in a random order that the seed decides, epoch after epoch.

    Each epoch deals the chunks into blocks that fit in memory, and shuffles the sequences within
    each block. `streams` is the number of iterators that must share `memory_bytes`.
    """

    def __init__(self, cache: EpisodeCache, memory_bytes: int, streams: int = 1) -> None:
        self._cache, self._anchors = cache, np.array(cache.anchors)
        fitting = memory_bytes // (cache.span * (cache.row.itemsize + INDEX_BYTES))
        self._whole: tuple[np.ndarray, np.ndarray] | None = None
        self._chunks = len(self._anchors)  # The number of chunks in a block.
        if fitting >= self._chunks:  # The dataset is read once, and all streams share it.
            rows = np.empty(self._chunks * cache.span, cache.row)
            self._whole = rows, cache.load(np.arange(self._chunks), rows)
        else:
            self._chunks = max(fitting // streams, 1)

    def batches(self, seed: list[int], position: int, size: int) -> Iterator[np.ndarray]:
        """Yields rows [size, 2, T] for ever, after skipping the first `position` sequences."""
        parts, missing = [], size
        for rows, anchors in self._blocks(seed, position):
            while len(anchors):
                taken, anchors = anchors[:missing], anchors[missing:]
                parts.append(self._cache.gather(rows, taken))
                if not (missing := missing - len(taken)):
                    yield np.concatenate(parts, dtype=rows.dtype) if parts[1:] else parts[0]
                    parts, missing = [], size

    def _blocks(self, seed: list[int], position: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields each block's rows and its shuffled anchors.

        Blocks are of even sizes, as a small last block would give batches of near neighbours.
        """
        first, skipped = divmod(position, int(self._anchors.sum()))
        cache = self._cache
        rows = self._whole[0] if self._whole else np.empty(self._chunks * cache.span, cache.row)
        for epoch in itertools.count(first):
            order = np.random.default_rng((*seed, epoch, 0)).permutation(len(self._anchors))
            blocks = np.array_split(order, -(-len(order) // self._chunks))
            for number, chunks in enumerate(blocks, 1):
                if skipped >= (count := int(self._anchors[chunks].sum())):
                    skipped -= count
                    continue
                anchors = self._whole[1].copy() if self._whole else cache.load(chunks, rows)
                np.random.default_rng((*seed, epoch, number)).shuffle(anchors)
                yield rows, anchors[skipped:]
                skipped = 0
