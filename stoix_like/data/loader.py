"""Serves a run's dataset as batches of sequences, and measures its observations.

`Loader` reads the episodes once, into an `EpisodeCache` and a `DatasetStatistics`. The batch of an
iteration depends only on the seed and the iteration's number, so a resume is exact.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from stoix_like.config import catalogue
from stoix_like.config.schema import DatasetConfig
from stoix_like.core.encoding import view_shape
from stoix_like.core.environment import EnvSpec
from stoix_like.core.errors import UsageError
from stoix_like.core.recordings import Dataset, SequenceBatch, SequenceSpec
from stoix_like.core.system import System
from stoix_like.data import transforms
from stoix_like.data.episode_cache import EpisodeCache, Shuffle
from stoix_like.platform import hosts

MAX_SAMPLE_ROWS, MAX_SAMPLE_BYTES = 100_000, 2**25  # Limits on the sample that gives the quantiles.
QUANTILES = (0.01, 0.99)


def sequence_spec_for(system: System, config: DatasetConfig, devices: int) -> SequenceSpec:
    """The sequences that the system asks for, with a batch size that divides over the devices."""
    if not (sequence_spec := system.sequence_spec(1 if config.offline else config.fraction)):
        raise UsageError(f"{system.config.name} cannot learn from a dataset. Use mpo.")
    sequence_spec = SequenceSpec(*sequence_spec)  # It may be a `Lesson`.
    per_device = max(round(sequence_spec.batch_size / devices), 1)
    return sequence_spec._replace(batch_size=per_device * devices)


class Loader:
    """A run's dataset. Making a loader reads only its description; `prepare` reads the episodes."""

    def __init__(
        self, config: DatasetConfig, spec: EnvSpec, sequence_spec: SequenceSpec, seeds: list[int]
    ) -> None:
        """Opens the dataset. `seeds` has one for each member that is trained in this program."""
        self.config, self.sequence_spec = config, sequence_spec
        self._spec, self._seeds = spec, seeds
        adapter = catalogue.minari_adapter(f"dataset={config.name}")
        self.dataset: Dataset = adapter.MinariDataset(config.name, config.download)
        transforms.require_fit(self.dataset, spec)
        self._cache = EpisodeCache(spec, sequence_spec)
        self.incomplete_steps = 0  # Those that `prepare` has left out.

    def __str__(self) -> str:
        dataset, batch_size = self.dataset, self.sequence_spec.batch_size
        use = "offline" if self.config.offline else f"{batch_size:,} sequences in each batch"
        return f"{dataset.name}: {dataset.episodes:,} episodes, {dataset.steps:,} steps; {use}"

    @property
    def shapes(self) -> SequenceBatch:
        """The shapes [updates, T, B] of one member's batch, where B is over all processes."""
        one = self._cache.as_batch(np.zeros((1, 1, 2, 1), self._cache.row))
        sizes = self.sequence_spec.updates, self.sequence_spec.length, self.sequence_spec.batch_size
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(sizes + x.shape[3:], x.dtype), one)

    def prepare(self, gamma: float = 1.0) -> None:
        """Reads the episodes, and sets `statistics`, `largest_sum` and `checksum`. Collective.

        This is the only pass over the dataset, and each process reads only its own share.
        `largest_sum` is the largest magnitude of G <- `gamma` G + r in any episode.
        """
        moments = DatasetStatistics(view_shape(self._spec), self.config.statistics == "quantiles")
        own = range(hosts.index(), self.dataset.episodes, hosts.count())
        largest, losses = 0.0, list[int]()

        def read() -> None:
            nonlocal largest
            for episode in transforms.prepared(self.dataset, own, self._spec, losses.append):
                moments.add(episode.observations.agent_view[:-1])
                rewards = np.ravel(episode.rewards).tolist()
                sums = itertools.accumulate(rewards, lambda total, x: gamma * total + x)
                largest = max(largest, max(map(abs, sums), default=0))
                self._cache.add(episode)
            if not self._cache.rows:
                raise UsageError(f"dataset={self.dataset.name} has too few episodes with steps.")

        hosts.raise_together(read)
        self.statistics = moments.result()
        self.incomplete_steps = sum(hosts.all_gather_json(sum(losses)))
        self.largest_sum = max(hosts.all_gather_json(largest))
        self.checksum = sum(hosts.all_gather_json(self._cache.checksum)) % 2**32
        self._shuffle = Shuffle(self._cache, self.config.memory_mb * 10**6, len(set(self._seeds)))

    def position(self, iteration: int) -> dict[str, Any]:
        """What a checkpoint records: the number of sequences served, and the data's checksum."""
        sequences = iteration * self.sequence_spec.updates * self.sequence_spec.batch_size
        return {"position": sequences, "checksum": self.checksum}

    def require_same(self, saved: dict[str, Any]) -> None:
        """Refuses to resume unless the data is that of the `saved` position."""
        if saved["checksum"] != self.checksum:
            raise UsageError(
                f"dataset={self.dataset.name} is not the data that this run has learnt from. Give"
                " that, or start a new run from this one with init_from."
            )

    def batches(self, first: int) -> Iterator[SequenceBatch]:
        """Yields this process's share of each iteration's batch, from iteration `first` on.

        Every field starts with [updates, T, B], after an axis of members in a population.
        """
        updates, length = self.sequence_spec.updates, self.sequence_spec.length
        size = updates * self.sequence_spec.batch_size // hosts.count()
        shuffle, start, host = self._shuffle, first * size, hosts.index()
        streams = {seed: shuffle.batches([seed, host], start, size) for seed in self._seeds}
        while True:
            drawn = {seed: next(x).reshape(updates, -1, 2, length) for seed, x in streams.items()}
            parts = [drawn[seed] for seed in self._seeds]
            yield self._cache.as_batch(np.stack(parts) if parts[1:] else parts[0])


class DatasetStatistics:
    """Accumulates the centre and the scale by which a dataset's observations are standardised."""

    def __init__(self, shape: tuple[int, ...], quantiles: bool) -> None:
        self._count, self._mean, self._squares = 0, np.zeros(shape), np.zeros(shape)
        rows = min(MAX_SAMPLE_ROWS, MAX_SAMPLE_BYTES // (4 * self._mean.size or 1)) // hosts.count()
        self._sample = np.full((max(rows, 100) * quantiles, *shape), np.nan, np.float32)
        self._random = np.random.default_rng(0)

    def add(self, views: np.ndarray) -> None:
        """Counts observations [N, *shape]. For quantiles it also keeps a reservoir sample."""
        if (infinite := np.isinf(views)).any():  # As in `RunningStatistics.without_infinities`.
            others = np.where(infinite, 0, views).sum(0) / np.maximum((~infinite).sum(0), 1)
            views = np.where(infinite, np.where(infinite.all(0), self._mean, others), views)
        if room := len(self._sample):
            numbers = self._count + np.arange(len(views))
            places = np.where(numbers < room, numbers, self._random.integers(numbers + 1))
            self._sample[places[places < room]] = views[places < room]
        mean = views.mean(0, dtype=np.float64)
        self._merge(len(views), mean, ((views - mean) ** 2).sum(0))

    def result(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the centre and the scale over all processes. Collective, and called only once.

        They are the mean and the standard deviation, or with `quantiles` the values that map the 1%
        and 99% quantiles to -1 and 1. Where those coincide the scale is the standard deviation, and
        where that is 0 it is 1.
        """
        own = [self._count, self._mean.tolist(), self._squares.tolist()]
        self._count, self._mean, self._squares = 0, 0 * self._mean, 0 * self._squares
        for count, mean, squares in hosts.all_gather_json(own):
            self._merge(count, np.array(mean), np.array(squares))
        centre, scale = self._mean, np.sqrt(self._squares / self._count)
        scale = np.where(scale > 1e-6 * np.abs(centre), scale, 1)
        if len(self._sample):
            sample = np.concatenate(hosts.all_gather_arrays(self._sample))
            low, high = np.nanquantile(sample, QUANTILES, 0)
            centre, scale = (low + high) / 2, np.where(high > low, (high - low) / 2, scale)
        return centre, scale

    def _merge(self, count: int, mean: np.ndarray, squares: np.ndarray) -> None:
        """Adds a group's moments, squaring only centred values (Chan et al. 1979)."""
        total, gap = max(self._count + count, 1), mean - self._mean
        self._squares = self._squares + squares + gap**2 * self._count * count / total
        self._count, self._mean = self._count + count, self._mean + gap * count / total
