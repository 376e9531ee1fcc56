"""A run's dataset. What it serves depends on the seed and the iteration alone."""

from collections.abc import Iterator, Sequence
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


def sequence_spec_for(system: System, config: DatasetConfig, devices: int) -> SequenceSpec:
    """With as many windows as divide over the devices."""
    if not (sequence_spec := system.sequence_spec(1 if config.offline else config.fraction)):
        raise UsageError(f"{system.config.name} cannot learn from a dataset. Use mpo.")
    sequence_spec = SequenceSpec(*sequence_spec)  # It may be a `Lesson`.
    return sequence_spec._replace(
        batch_size=max(round(sequence_spec.batch_size / devices), 1) * devices
    )


class Loader:
    """Making one reads only the dataset's description. `prepare` reads its episodes."""

    def __init__(
        self,
        config: DatasetConfig,
        spec: EnvSpec,
        sequence_spec: SequenceSpec,
        seeds: Sequence[int],
    ) -> None:
        """`seeds` are those of the members that share a program."""
        self.config, self.sequence_spec, self._spec, self._seeds = (
            config,
            sequence_spec,
            spec,
            seeds,
        )
        adapter = catalogue.minari_adapter(f"dataset={config.name}")
        self.dataset: Dataset = adapter.MinariDataset(config.name, config.download)
        transforms.require_fit(self.dataset, spec)
        self._cache = EpisodeCache(spec, sequence_spec)

    def __str__(self) -> str:
        dataset, sequence_spec = self.dataset, self.sequence_spec
        use = (
            "offline"
            if self.config.offline
            else f"{sequence_spec.batch_size:,} windows in each batch"
        )
        return f"{dataset.name}: {dataset.episodes:,} episodes, {dataset.steps:,} steps; {use}"

    @property
    def shapes(self) -> SequenceBatch:
        """Of one member's batch, over all processes."""
        one = self._cache.windows(np.zeros((1, 1, 2, 1), self._cache.row))
        sizes = (
            self.sequence_spec.updates,
            self.sequence_spec.length,
            self.sequence_spec.batch_size,
        )
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(sizes + x.shape[3:], x.dtype), one)

    def prepare(self) -> None:
        """Collective. The one pass, in which each process reads only its share of the episodes."""
        survey = DatasetStatistics(view_shape(self._spec), self.config.statistics == "quantiles")
        own = range(hosts.index(), self.dataset.episodes, hosts.count())

        def read() -> None:
            for episode in transforms.prepared(self.dataset, own, self._spec):
                survey.add(episode.observations.agent_view[:-1])
                self._cache.add(episode)
            if not self._cache.rows:
                raise UsageError(f"dataset={self.dataset.name} has too few episodes with steps.")

        hosts.raise_together(read)
        self.statistics = survey.result()
        self.checksum = sum(hosts.all_gather_json(self._cache.checksum)) % 2**32
        self._shuffle = Shuffle(self._cache, self.config.memory_mb * 10**6, len(set(self._seeds)))

    def position(self, iteration: int) -> dict[str, Any]:
        """For a checkpoint."""
        windows = iteration * self.sequence_spec.updates * self.sequence_spec.batch_size
        return {"position": windows, "checksum": self.checksum}

    def require_same(self, saved: dict[str, Any]) -> None:
        if saved["checksum"] != self.checksum:
            raise UsageError(
                f"dataset={self.dataset.name} is not the data that this run has learnt from. Give"
                " that, or start a new run from this one with init_from."
            )

    def batches(self, first: int) -> Iterator[SequenceBatch]:
        """This process's share, from iteration `first` on."""
        updates = self.sequence_spec.updates
        size = updates * self.sequence_spec.batch_size // hosts.count()
        streams = {
            seed: self._shuffle.batches([seed, hosts.index()], first * size, size)
            for seed in self._seeds
        }
        while True:
            each = {
                seed: next(x).reshape(updates, -1, 2, self.sequence_spec.length)
                for seed, x in streams.items()
            }
            parts = [each[seed] for seed in self._seeds]
            yield self._cache.windows(np.stack(parts) if parts[1:] else parts[0])


MAX_SAMPLE_ROWS, MAX_SAMPLE_BYTES = 100_000, 2**25  # From which quantiles are taken.
QUANTILES = (0.01, 0.99)


class DatasetStatistics:
    def __init__(self, shape: tuple[int, ...], quantiles: bool) -> None:
        self._count, self._mean, self._squares = 0, np.zeros(shape), np.zeros(shape)
        rows = min(MAX_SAMPLE_ROWS, MAX_SAMPLE_BYTES // (4 * self._mean.size or 1)) // hosts.count()
        self._sample = np.full((max(rows, 100) * quantiles, *shape), np.nan, np.float32)
        self._random = np.random.default_rng(0)

    def add(self, views: np.ndarray) -> None:
        """The sample is a reservoir: every row so far is in it with the same chance."""
        if room := len(self._sample):
            numbers = self._count + np.arange(len(views))
            places = np.where(numbers < room, numbers, self._random.integers(numbers + 1))
            self._sample[places[places < room]] = views[places < room]
        mean = views.mean(0, dtype=np.float64)
        self._merge(len(views), mean, ((views - mean) ** 2).sum(0))

    def result(self) -> tuple[np.ndarray, np.ndarray]:
        """Collective, and the end of the survey. With quantiles, 1% and 99% go to -1 and 1.

        Where those coincide the deviation is used, and where that is 0 the spread is 1.
        """
        own = [self._count, self._mean.tolist(), self._squares.tolist()]
        self._count, self._mean, self._squares = 0, 0 * self._mean, 0 * self._squares
        for count, mean, squares in hosts.all_gather_json(own):
            self._merge(count, np.array(mean), np.array(squares))
        centre, spread = self._mean, np.sqrt(self._squares / self._count)
        spread = np.where(spread > 1e-6 * np.abs(centre), spread, 1)
        if len(self._sample):
            low, high = np.nanquantile(
                np.concatenate(hosts.all_gather_arrays(self._sample)), QUANTILES, 0
            )
            centre, spread = (low + high) / 2, np.where(high > low, (high - low) / 2, spread)
        return centre, spread

    def _merge(self, count: int, mean: np.ndarray, squares: np.ndarray) -> None:
        """Chan et al. 1979: only centred values are ever squared."""
        total, gap = max(self._count + count, 1), mean - self._mean
        self._squares = self._squares + squares + gap**2 * self._count * count / total
        self._count, self._mean = self._count + count, self._mean + gap * count / total
