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
from stoix_like.core.recordings import Dataset, Lesson, Windows
from stoix_like.core.system import System
from stoix_like.data import transforms
from stoix_like.data.shuffle import Shuffle
from stoix_like.data.spool import Spool
from stoix_like.data.statistics import Survey
from stoix_like.runtime import hosts


def lesson_of(system: System, config: DatasetConfig, devices: int) -> Lesson:
    """With as many windows as divide over the devices."""
    if not (lesson := system.lesson(1 if config.offline else config.fraction)):
        raise UsageError(f"{system.config.name} cannot learn from a dataset. Use mpo.")
    return lesson._replace(windows=max(round(lesson.windows / devices), 1) * devices)


class Loader:
    """Making one reads only the dataset's description. `prepare` reads its episodes."""

    def __init__(
        self, config: DatasetConfig, spec: EnvSpec, lesson: Lesson, seeds: Sequence[int]
    ) -> None:
        """`seeds` are those of the members that share a program."""
        self.config, self.lesson, self._spec, self._seeds = config, lesson, spec, seeds
        adapter = catalogue.minari_adapter(f"dataset={config.name}")
        self.dataset: Dataset = adapter.MinariDataset(config.name, config.download)
        transforms.require_fit(self.dataset, spec)
        self._spool = Spool(spec, lesson)

    def __str__(self) -> str:
        dataset, lesson = self.dataset, self.lesson
        use = "offline" if self.config.offline else f"{lesson.windows:,} windows in each batch"
        return f"{dataset.name}: {dataset.episodes:,} episodes, {dataset.steps:,} steps; {use}"

    @property
    def shapes(self) -> Windows:
        """Of one member's batch, over all processes."""
        one = self._spool.windows(np.zeros((1, 1, 2, 1), self._spool.row))
        sizes = (self.lesson.updates, self.lesson.length, self.lesson.windows)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(sizes + x.shape[3:], x.dtype), one)

    def prepare(self) -> None:
        """Collective. The one pass, in which each process reads only its share of the episodes."""
        survey = Survey(view_shape(self._spec), self.config.statistics == "quantiles")
        own = range(hosts.index(), self.dataset.episodes, hosts.count())

        def read() -> None:
            for episode in transforms.prepared(self.dataset, own, self._spec):
                survey.add(episode.observations.agent_view[:-1])
                self._spool.add(episode)
            if not self._spool.rows:
                raise UsageError(f"dataset={self.dataset.name} has too few episodes with steps.")

        hosts.agreed(read)
        self.statistics = survey.result()
        self.checksum = sum(hosts.gathered(self._spool.checksum)) % 2**32
        self._shuffle = Shuffle(self._spool, self.config.memory_mb * 10**6, len(set(self._seeds)))

    def position(self, iteration: int) -> dict[str, Any]:
        """For a checkpoint."""
        windows = iteration * self.lesson.updates * self.lesson.windows
        return {"position": windows, "checksum": self.checksum}

    def require_same(self, saved: dict[str, Any]) -> None:
        if saved["checksum"] != self.checksum:
            raise UsageError(
                f"dataset={self.dataset.name} is not the data that this run has learnt from. Give"
                " that, or start a new run from this one with init_from."
            )

    def batches(self, first: int) -> Iterator[Windows]:
        """This process's share, from iteration `first` on."""
        updates = self.lesson.updates
        size = updates * self.lesson.windows // hosts.count()
        streams = {
            seed: self._shuffle.batches([seed, hosts.index()], first * size, size)
            for seed in self._seeds
        }
        while True:
            each = {
                seed: next(x).reshape(updates, -1, 2, self.lesson.length)
                for seed, x in streams.items()
            }
            parts = [each[seed] for seed in self._seeds]
            yield self._spool.windows(np.stack(parts) if parts[1:] else parts[0])
