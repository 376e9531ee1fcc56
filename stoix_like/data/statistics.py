"""The centre and the spread of a dataset's observations, from one pass in bounded memory."""

import numpy as np

from stoix_like.runtime import hosts

MAX_SAMPLE_ROWS, MAX_SAMPLE_BYTES = 100_000, 2**25  # From which quantiles are taken.
QUANTILES = (0.01, 0.99)


class Survey:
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
        for count, mean, squares in hosts.gathered(own):
            self._merge(count, np.array(mean), np.array(squares))
        centre, spread = self._mean, np.sqrt(self._squares / self._count)
        spread = np.where(spread > 1e-6 * np.abs(centre), spread, 1)
        if len(self._sample):
            low, high = np.nanquantile(np.concatenate(hosts.stacked(self._sample)), QUANTILES, 0)
            centre, spread = (low + high) / 2, np.where(high > low, (high - low) / 2, spread)
        return centre, spread

    def _merge(self, count: int, mean: np.ndarray, squares: np.ndarray) -> None:
        """Chan et al. 1979: only centred values are ever squared."""
        total, gap = max(self._count + count, 1), mean - self._mean
        self._squares = self._squares + squares + gap**2 * self._count * count / total
        self._count, self._mean = self._count + count, self._mean + gap * count / total
