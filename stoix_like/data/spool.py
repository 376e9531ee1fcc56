"""Prepared steps as rows of one size, in a nameless temporary file.

Reading an episode through Minari takes far longer than learning from it, so that is done once.
"""

import os
import tempfile
import weakref
import zlib

import jax
import numpy as np

from stoix_like.core.encoding import blank_action, blank_observation
from stoix_like.core.environment import EnvSpec
from stoix_like.core.errors import RunError
from stoix_like.core.recordings import Episode, Lesson, Windows

CHUNK_BYTES = 2**16  # What is read at once, and so the grain of the shuffle over a large dataset.
_FIELDS = ("action", "reward", "terminated", "truncated")


class Spool:
    """An episode has a row for each step, and one for its final observation.

    A window is named by its *anchor*: the row of its first step that is trained on.
    """

    def __init__(self, spec: EnvSpec, lesson: Lesson) -> None:
        self.lesson = lesson
        obs, action = jax.eval_shape(lambda: (blank_observation(spec), blank_action(spec)))
        leaves, self._obs = jax.tree.flatten(obs)
        self._parts = [f"obs{number}" for number in range(len(leaves))]
        fields: list[tuple] = [
            (name, x.dtype, x.shape) for name, x in zip(self._parts, leaves, strict=True)
        ]
        fields += [("action", action.dtype, action.shape), ("reward", "f4"), ("terminated", "?")]
        fields += [("truncated", "?"), ("anchor", "?"), ("before", "i4"), ("after", "i4")]
        self.row = np.dtype(fields, align=True)
        self.chunk_rows = max(CHUNK_BYTES // self.row.itemsize, 4 * lesson.length)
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
        rows["anchor"][: max(steps - self.lesson.trained, 0) + 1] = True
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
            lead, place = min(first, self.lesson.lead), number * self.span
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
        return self.chunk_rows + self.lesson.length

    def gather(self, rows: np.ndarray, anchors: np.ndarray) -> np.ndarray:
        """[windows, 2, time]: the row of each step, and that of its successor."""
        lesson, edges = self.lesson, rows.take(anchors)[:, None]
        offsets = np.arange(-lesson.lead, lesson.length - lesson.lead)
        steps = anchors[:, None] + offsets.clip(-edges["before"], edges["after"])
        return rows.take(np.stack([steps, steps + 1], 1))

    def windows(self, gathered: np.ndarray) -> Windows:
        """From [..., windows, 2, time] to fields that start with [..., time, windows]."""
        now, then = np.moveaxis(gathered, (-2, -3), (0, -1))
        obs, next_obs = (
            jax.tree.unflatten(self._obs, [np.ascontiguousarray(x[name]) for name in self._parts])
            for x in (now, then)
        )
        return Windows._make(
            (obs, *(np.ascontiguousarray(now[name]) for name in _FIELDS), next_obs)
        )
