"""Prepared steps as rows of one size, in a nameless temporary file.

Reading an episode through Minari takes far longer than learning from it, so that is done once.
"""

import itertools
import os
import tempfile
import weakref
import zlib
from collections.abc import Iterator

import jax
import numpy as np

from stoix_like.core.encoding import dummy_action, dummy_observation
from stoix_like.core.environment import EnvSpec
from stoix_like.core.errors import RunError
from stoix_like.core.recordings import Episode, SequenceBatch, SequenceSpec

CHUNK_BYTES = 2**16  # What is read at once, and so the grain of the shuffle over a large dataset.
_FIELDS = ("action", "reward", "terminated", "truncated")


class EpisodeCache:
    """An episode has a row for each step, and one for its final observation.

    A window is named by its *anchor*: the row of its first step that is trained on.
    """

    def __init__(self, spec: EnvSpec, sequence_spec: SequenceSpec) -> None:
        self.sequence_spec = sequence_spec
        obs, action = jax.eval_shape(lambda: (dummy_observation(spec), dummy_action(spec)))
        leaves, self._obs = jax.tree.flatten(obs)
        self._parts = [f"obs{number}" for number in range(len(leaves))]
        fields: list[tuple] = [
            (name, x.dtype, x.shape) for name, x in zip(self._parts, leaves, strict=True)
        ]
        fields += [("action", action.dtype, action.shape), ("reward", "f4"), ("terminated", "?")]
        fields += [("truncated", "?"), ("anchor", "?"), ("before", "i4"), ("after", "i4")]
        self.row = np.dtype(fields, align=True)
        self.chunk_rows = max(CHUNK_BYTES // self.row.itemsize, 4 * sequence_spec.length)
        self.rows, self.checksum = 0, 0
        self.anchors: list[int] = []  # How many each chunk has.
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def add(self, episode: Episode) -> None:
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
        """Reads each chunk with the margins that its windows need. Gives the anchors in `into`."""
        anchors, size = [], self.row.itemsize
        for number, chunk in enumerate(chunks.tolist()):
            first = chunk * self.chunk_rows
            lead, place = min(first, self.sequence_spec.burn_in), number * self.span
            part = into[place : place + self.span]
            count = (
                os.preadv(self._file.fileno(), [part.view(np.uint8).data], (first - lead) * size)
                // size
            )
            own = part["anchor"][lead : min(lead + self.chunk_rows, count)]
            anchors.append((place + lead + np.flatnonzero(own)).astype(np.int32))
        return np.concatenate(anchors)

    @property
    def span(self) -> int:
        """The rows of a chunk with its margins."""
        return self.chunk_rows + self.sequence_spec.length

    def gather(self, rows: np.ndarray, anchors: np.ndarray) -> np.ndarray:
        """[windows, 2, time]: the row of each step, and that of its successor."""
        sequence_spec, edges = self.sequence_spec, rows.take(anchors)[:, None]
        offsets = np.arange(-sequence_spec.burn_in, sequence_spec.length - sequence_spec.burn_in)
        steps = anchors[:, None] + offsets.clip(-edges["before"], edges["after"])
        return rows.take(np.stack([steps, steps + 1], 1))

    def windows(self, all_gather_json: np.ndarray) -> SequenceBatch:
        """From [..., windows, 2, time] to fields that start with [..., time, windows]."""
        now, then = np.moveaxis(all_gather_json, (-2, -3), (0, -1))
        obs, next_obs = (
            jax.tree.unflatten(self._obs, [np.ascontiguousarray(x[name]) for name in self._parts])
            for x in (now, then)
        )
        return SequenceBatch._make(
            (obs, *(np.ascontiguousarray(now[name]) for name in _FIELDS), next_obs)
        )


INDEX_BYTES = 12  # For each row of a block: its place in the order, while that is being made.


class Shuffle:
    def __init__(self, cache: EpisodeCache, memory_bytes: int, streams: int = 1) -> None:
        self._cache, self._anchors = cache, np.array(cache.anchors)
        fitting = memory_bytes // (cache.span * (cache.row.itemsize + INDEX_BYTES))
        self._whole: tuple[np.ndarray, np.ndarray] | None = None
        self._chunks = len(self._anchors)  # In a block.
        if fitting >= self._chunks:  # Then all streams share it, and it is read once.
            rows = np.empty(self._chunks * cache.span, cache.row)
            self._whole = rows, cache.load(np.arange(self._chunks), rows)
        else:
            self._chunks = max(fitting // streams, 1)

    def batches(self, seed: list[int], position: int, size: int) -> Iterator[np.ndarray]:
        """As `EpisodeCache.gather` gives them, from the window at `position` on."""
        parts, missing = [], size
        for rows, anchors in self._blocks(seed, position):
            while len(anchors):
                taken, anchors = anchors[:missing], anchors[missing:]
                parts.append(self._cache.gather(rows, taken))
                if not (missing := missing - len(taken)):
                    yield np.concatenate(parts, dtype=rows.dtype) if parts[1:] else parts[0]
                    parts, missing = [], size

    def _blocks(self, seed: list[int], position: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        first, skipped = divmod(position, int(self._anchors.sum()))
        rows = (
            self._whole[0]
            if self._whole
            else np.empty(self._chunks * self._cache.span, self._cache.row)
        )
        for epoch in itertools.count(first):
            order = _random(*seed, epoch, 0).permutation(len(self._anchors))
            # Of even sizes: a small last block would make batches of near neighbours.
            blocks = np.array_split(order, -(-len(order) // self._chunks))
            for number, chunks in enumerate(blocks, 1):
                if skipped >= (count := int(self._anchors[chunks].sum())):
                    skipped -= count
                    continue
                anchors = self._whole[1].copy() if self._whole else self._cache.load(chunks, rows)
                _random(*seed, epoch, number).shuffle(anchors)
                yield rows, anchors[skipped:]
                skipped = 0


def _random(*entropy: int) -> np.random.Generator:
    return np.random.default_rng(entropy)
