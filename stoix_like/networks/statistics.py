"""Running means and deviations, which make the units of a task irrelevant."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from stoix_like.core.collectives import device_mean
from stoix_like.core.types import Observation, Tree

OBSERVATION_CLIP = 10.0  # In deviations.


class RunningStatistics(NamedTuple):
    """The running mean and variance of a stream of batches, over all devices."""

    batches: Array  # [] how many were seen, all of one size
    mean: Array  # [*shape]
    variance: Array  # [*shape]

    @classmethod
    def initial(cls, shape: tuple[int, ...] = ()) -> Self:
        """Statistics of arrays in this shape, before any batch."""
        return cls(jnp.zeros(()), jnp.zeros(shape), jnp.ones(shape))

    @classmethod
    def fixed(cls, mean: Tree, deviation: Tree) -> Self:
        """Statistics that no batch can move any more, as if countless ones had been seen."""
        return cls._make((1e30, mean, deviation**2))

    def updated(self, batch: Array, min_rate: Array | float = 0.0) -> "RunningStatistics":
        """Takes in a batch [..., *shape] from every device, at a rate of max(1 / n, `min_rate`).

        Only centred values are ever squared: E[x^2] - E[x]^2 cancels to noise in float32.
        """
        batch = batch.reshape(-1, *self.mean.shape)
        mean = device_mean(batch.mean(0))
        variance = device_mean(((batch - mean) ** 2).mean(0))
        rate = jnp.maximum(1 / (self.batches + 1), min_rate)
        gap = mean - self.mean
        variance = (1 - rate) * self.variance + rate * variance + rate * (1 - rate) * gap**2
        return RunningStatistics(self.batches + 1, self.mean + rate * gap, variance)

    def deviation(self, floor: float) -> Array:
        """The standard deviation, kept above `floor` times the mean so that it suits any units."""
        return jnp.sqrt(self.variance + (floor * self.mean) ** 2) + 1e-8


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
