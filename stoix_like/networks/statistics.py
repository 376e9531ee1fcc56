"""Running means and deviations, which make the units of a task irrelevant."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from stoix_like.core.accelerator import on_accelerator
from stoix_like.core.collectives import all_gather, device_mean
from stoix_like.core.types import Observation, Tree

OBSERVATION_CLIP = 10.0  # In deviations.


class RunningStatistics(NamedTuple):
    """The running mean and variance of a stream of batches, over all devices."""

    batches: Array  # [] how many were seen, all of one size
    mean: Array  # [*shape]
    variance: Array  # [*shape]
    tail: Array | None = None  # [*shape] E[x^4] / E[x^2] about the mean, if it is kept

    @classmethod
    def initial(cls, shape: tuple[int, ...] = ()) -> Self:
        """Statistics of arrays in this shape, before any batch."""
        return cls(jnp.zeros(()), jnp.zeros(shape), jnp.ones(shape))

    @classmethod
    def fixed(cls, mean: Tree, deviation: Tree) -> Self:
        """Statistics that no batch can move any more, as if countless ones had been seen."""
        return cls._make((1e30, mean, deviation**2, None))

    def updated(self, batch: Array, min_rate: Array | float = 0.0) -> "RunningStatistics":
        """Takes in a batch [..., *shape] from every device, at a rate of max(1 / n, `min_rate`).

        Only centred values are ever squared: E[x^2] - E[x]^2 cancels to noise in float32.
        """
        batch = batch.reshape(-1, *self.mean.shape)
        if on_accelerator() and batch.ndim == 1:  # At every gradient step, so in one exchange.
            means, variances = all_gather(jnp.stack([batch.mean(), batch.var()])).T
            mean, variance = means.mean(), variances.mean() + means.var()
        else:
            mean = device_mean(batch.mean(0))
            variance = device_mean(((batch - mean) ** 2).mean(0))
        rate = jnp.maximum(1 / (self.batches + 1), min_rate)
        gap = mean - self.mean
        variance = (1 - rate) * self.variance + rate * variance + rate * (1 - rate) * gap**2
        new = RunningStatistics(self.batches + 1, self.mean + rate * gap, variance)
        if self.tail is None:
            return new
        squares, total = (batch - new.mean) ** 2, variance + 1e-30  # No x^4, which could overflow.
        of_batch = device_mean((squares * (squares / total)).mean(0))
        of_earlier = (1 - rate) * self.variance / total * self.tail
        return new._replace(tail=of_earlier + rate * of_batch)

    def without_infinities(self, batch: Array) -> Array:
        """A batch [..., *shape] with each infinity replaced by the mean of the other values.

        Such a reading, as of a ray that hits nothing, is then standardised to the clip.
        """
        infinite, axes = jnp.isinf(batch), tuple(range(batch.ndim - self.mean.ndim))
        others = jnp.where(infinite, 0, batch).sum(axes) / jnp.maximum((~infinite).sum(axes), 1)
        return jnp.where(infinite, jnp.where(infinite.all(axes), self.mean, others), batch)

    def with_tail(self) -> "RunningStatistics":
        """The same statistics, which from now on also keep track of heavy tails."""
        return self._replace(tail=0 * self.variance)

    def like(self, other: "RunningStatistics") -> "RunningStatistics":
        """Statistics with the same mean and deviation, which have a `tail` if `other` has."""
        if other.tail is None and self.tail is not None:
            return self._replace(variance=jnp.maximum(self.variance, self.tail / 3), tail=None)
        return self.with_tail() if other.tail is not None and self.tail is None else self

    def deviation(self, floor: float) -> Array:
        """The standard deviation, kept above `floor` times the mean so that it suits any units.

        With a `tail` it is at least that of a Gaussian with the same tail. A feature that is seldom
        on then reads about 1.7 when it is, however seldom that may be.
        """
        variance = self.variance if self.tail is None else jnp.maximum(self.variance, self.tail / 3)
        return jnp.sqrt(variance + (floor * self.mean) ** 2) + 1e-8


class Normaliser(NamedTuple):
    """Standardises an observation's numeric parts: clip((x - mean) / std)."""

    mean: Tree
    std: Tree
    clip: Tree = OBSERVATION_CLIP

    @classmethod
    def of(cls, stats: RunningStatistics) -> Self:
        """The normaliser that these statistics call for."""
        return cls(stats.mean, stats.deviation(floor=1e-5))

    def __call__(self, obs: Observation) -> Observation:
        view = (obs.agent_view - self.mean) / self.std
        return obs._replace(agent_view=jnp.clip(view, -self.clip, self.clip))
