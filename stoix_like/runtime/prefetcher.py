"""Prepares a dataset's batches in a background thread, so that the learner need not wait."""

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
from stoix_like.runtime.population import PopulationAxis

Batches = Callable[[int], Iterator[SequenceBatch]]
AHEAD = 4  # How many iterations' batches are kept ready.


class Prefetcher:
    """A queue of recorded batches, which are put on the mesh as they are taken."""

    def __init__(
        self, batches: Batches, shapes: SequenceBatch, mesh: Mesh, population: PopulationAxis
    ) -> None:
        """Keeps the source of batches. Nothing is read before `running`.

        Args:
            batches: From an iteration's number to this process's share of each batch from there on.
            shapes: The shapes [updates, T, B] of one member's batch, over all processes.
            mesh: The devices, over which B is split.
            population: The axis of members, which comes first.
        """
        self._batches, self.spec = batches, PartitionSpec(*population.spec, None, None, AXIS)
        self._sharding = NamedSharding(mesh, self.spec)
        whole = jax.tree.map(lambda x: x.update(shape=population.shape + x.shape), shapes)
        self.abstract = jax.tree.map(lambda x: x.update(sharding=self._sharding), whole)

    @contextlib.contextmanager
    def running(self, first: int) -> Iterator[None]:
        """The block in which the thread prepares batches, from iteration `first` on."""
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
                self._ready.get_nowait()  # The thread may be waiting for room in the queue.
            self._thread.exception()

    def take(self) -> tuple[SequenceBatch, dict[str, float]]:
        """The next batch, on the devices, and a metric of how long the learner waited for it."""
        began, batch = time.monotonic(), None
        while batch is None:
            try:
                batch = self._ready.get(timeout=POLL_SECONDS)
            except queue.Empty:
                if self._thread.done():
                    self._thread.result()
        placed = jax.make_array_from_process_local_data(self._sharding, batch)
        return placed, {"time/loader_wait_s": time.monotonic() - began}
