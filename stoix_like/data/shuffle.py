"""An endless seeded order over a spool's windows, which can be entered at any position.

Each epoch deals the chunks anew into blocks that fit in memory, and shuffles each block's windows.
So an epoch has every window once, and a spool that fits in one block is shuffled perfectly.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from stoix_like.data.spool import Spool

INDEX_BYTES = 12  # For each row of a block: its place in the order, while that is being made.


class Shuffle:
    def __init__(self, spool: Spool, memory_bytes: int, streams: int = 1) -> None:
        self._spool, self._anchors = spool, np.array(spool.anchors)
        fitting = memory_bytes // (spool.span * (spool.row.itemsize + INDEX_BYTES))
        self._whole: tuple[np.ndarray, np.ndarray] | None = None
        self._chunks = len(self._anchors)  # In a block.
        if fitting >= self._chunks:  # Then all streams share it, and it is read once.
            rows = np.empty(self._chunks * spool.span, spool.row)
            self._whole = rows, spool.load(np.arange(self._chunks), rows)
        else:
            self._chunks = max(fitting // streams, 1)

    def batches(self, seed: list[int], position: int, size: int) -> Iterator[np.ndarray]:
        """As `Spool.gather` gives them, from the window at `position` on."""
        parts, missing = [], size
        for rows, anchors in self._blocks(seed, position):
            while len(anchors):
                taken, anchors = anchors[:missing], anchors[missing:]
                parts.append(self._spool.gather(rows, taken))
                if not (missing := missing - len(taken)):
                    yield np.concatenate(parts, dtype=rows.dtype) if parts[1:] else parts[0]
                    parts, missing = [], size

    def _blocks(self, seed: list[int], position: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        first, skipped = divmod(position, int(self._anchors.sum()))
        rows = (
            self._whole[0]
            if self._whole
            else np.empty(self._chunks * self._spool.span, self._spool.row)
        )
        for epoch in itertools.count(first):
            order = _random(*seed, epoch, 0).permutation(len(self._anchors))
            # Of even sizes: a small last block would make batches of near neighbours.
            blocks = np.array_split(order, -(-len(order) // self._chunks))
            for number, chunks in enumerate(blocks, 1):
                if skipped >= (count := int(self._anchors[chunks].sum())):
                    skipped -= count
                    continue
                anchors = self._whole[1].copy() if self._whole else self._spool.load(chunks, rows)
                _random(*seed, epoch, number).shuffle(anchors)
                yield rows, anchors[skipped:]
                skipped = 0


def _random(*entropy: int) -> np.random.Generator:
    return np.random.default_rng(entropy)
