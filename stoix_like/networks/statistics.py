"""Running means and deviations, which make the units of a task irrelevant."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from stoix_like.core.collectives import device_mean
from stoix_like.core.records import Observation, Tree

OBSERVATION_CLIP = 10.0  # In deviations.


class Moments(NamedTuple):
    batches: Array  # [] how many were seen, all of one size
    mean: Array  # [*shape]
    variance: Array  # [*shape]

    @classmethod
    def initial(cls, shape: tuple[int, ...] = ()) -> Self:
        return cls(jnp.zeros(()), jnp.zeros(shape), jnp.ones(shape))

    @classmethod
    def fixed(cls, mean: Tree, deviation: Tree) -> Self:
        """As if from so many batches that no more can move them."""
        return cls._make((1e30, mean, deviation**2))

    def updated(self, batch: Array, min_rate: Array | float = 0.0) -> "Moments":
        """Takes in a batch from every device. Old batches fade at `min_rate`, if that is above 0.

        Only centred values are ever squared: E[x^2] - E[x]^2 cancels to noise in float32.
        """
        batch = batch.reshape(-1, *self.mean.shape)
        mean = device_mean(batch.mean(0))
        variance = device_mean(((batch - mean) ** 2).mean(0))
        rate = jnp.maximum(1 / (self.batches + 1), min_rate)
        gap = mean - self.mean
        variance = (1 - rate) * self.variance + rate * variance + rate * (1 - rate) * gap**2
        return Moments(self.batches + 1, self.mean + rate * gap, variance)

    def deviation(self, floor: float) -> Array:
        """Never below `floor` times the mean: a floor in absolute units would suit one scale."""
        return jnp.sqrt(self.variance + (floor * self.mean) ** 2) + 1e-8


class Normaliser(NamedTuple):
    """clip((x - mean) / std), for an observation's numbers."""

    mean: Tree
    std: Tree
    clip: Tree = OBSERVATION_CLIP

    @classmethod
    def of(cls, stats: Moments) -> Self:
        return cls(stats.mean, stats.deviation(floor=1e-5))

    def __call__(self, obs: Observation) -> Observation:
        view = (obs.agent_view - self.mean) / self.std
        return obs._replace(agent_view=jnp.clip(view, -self.clip, self.clip))


def normalised(obs: Observation, stats: Moments | None) -> Observation:
    """The observation as the network takes it."""
    return obs if stats is None else Normaliser.of(stats)(obs)
