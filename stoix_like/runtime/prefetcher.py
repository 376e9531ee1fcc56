"""Recorded windows on their way to the mesh, prepared ahead by a thread."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from stoix_like.core.collectives import AXIS
from stoix_like.core.recordings import SequenceBatch
from stoix_like.platform.signals import POLL_SECONDS, in_background
from stoix_like.runtime.population import SINGLE_AGENT, PopulationAxis

AHEAD = 4  # Learning phases.


class Prefetcher:
    """`batches(first)` gives this process's share for each iteration, from that one on."""

    def __init__(
        self,
        batches: Callable[[int], Iterator[SequenceBatch]],
        shapes: SequenceBatch,
        mesh: Mesh,
        population: PopulationAxis = SINGLE_AGENT,
    ) -> None:
        self._batches, self.spec = batches, PartitionSpec(*population.spec, None, None, AXIS)
        self._sharding = sharding = NamedSharding(mesh, self.spec)
        self.abstract = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(population.shape + x.shape, x.dtype, sharding=sharding),
            shapes,
        )

    @contextlib.contextmanager
    def running(self, first: int) -> Iterator[None]:
        self._ready: queue.Queue[SequenceBatch] = queue.Queue(AHEAD)
        stopping = threading.Event()

        def prepare() -> None:
            for batch in self._batches(first):
                self._ready.put(batch)
                if stopping.is_set():
                    return

        self._thread = in_background(prepare)
        try:
            yield
        finally:
            stopping.set()
            with contextlib.suppress(queue.Empty):
                self._ready.get_nowait()  # It may be waiting for room.
            self._thread.exception()

    def take(self) -> tuple[SequenceBatch, dict[str, float]]:
        """The next batch, and how long the learner waited for it."""
        began, batch = time.monotonic(), None
        while batch is None:
            try:
                batch = self._ready.get(timeout=POLL_SECONDS)
            except queue.Empty:
                if self._thread.done():
                    self._thread.result()
        placed = jax.make_array_from_process_local_data(self._sharding, batch)
        return placed, {"time/loader_wait_s": time.monotonic() - began}
