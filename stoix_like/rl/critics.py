"""How a critic's outputs stand for a value: as one number, or as a distribution over atoms.

The network works in standard units, value = shift + scale * output, so that its loss is of order
one on any task. When those units change, its last layer is changed to keep the values as they were
(PopArt: van Hasselt et al. 2016, "Learning values across many orders of magnitude").
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeAlias

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from stoix_like.core.types import Tree
from stoix_like.networks.statistics import RunningStatistics
from stoix_like.rl.reward_scale import RewardScale

HL_GAUSS_WIDTH = 0.75  # In atom spacings.


class Units(NamedTuple):
    """The map between the critic's outputs and returns: value = shift + scale * output."""

    shift: Array | float = 0.0
    scale: Array | float = 1.0

    @classmethod
    def of(cls, stats: RunningStatistics | RewardScale | None) -> Self:
        """The units of a reward scale, or those that give targets mean 0 and deviation 1."""
        if isinstance(stats, RewardScale):
            return cls(scale=stats.divisor)
        return cls() if stats is None else cls(stats.mean, stats.deviation(floor=0.02))

    def to_standard(self, value: Array) -> Array:
        """(value - shift) / scale: from returns of any shape to the critic's units."""
        return (value - self.shift) / self.scale

    def to_value(self, standard: Array) -> Array:
        """shift + scale * standard: from the critic's outputs of any shape to returns."""
        return self.shift + self.scale * standard


class Target(NamedTuple):
    """A distribution over returns. An ordinary target is a single atom."""

    atoms: Array  # [..., K]
    probs: Array  # [..., K]

    @classmethod
    def certain(cls, value: Array) -> Self:
        """All of the probability on `value` [...], as one atom."""
        return cls(value[..., None], jnp.ones_like(value)[..., None])

    def mean(self) -> Array:
        """The expected return sum_k p_k z_k, as [...]."""
        return (self.atoms * self.probs).sum(-1)


@dataclass(frozen=True)
class ScalarCritic:
    """One number, trained by its squared error."""

    outputs: int = 1

    def mean(self, outputs: Array) -> Array:
        """The value [...] that `outputs` [..., 1] stand for."""
        return outputs[..., 0]

    def mixture(self, outputs: Array, weights: Array) -> Target:
        """sum_a w_a Q_a, from `outputs` [actions, ..., 1] and `weights` [actions, ...]."""
        return Target.certain(expectation(self.mean(outputs), weights))

    def loss(self, outputs: Array, target: Target) -> Array:
        """(Q - E[target])^2 / 2, from `outputs` [..., 1] to [...]."""
        chex.assert_equal_shape_prefix([outputs, target.atoms], outputs.ndim - 1)
        return 0.5 * (self.mean(outputs) - target.mean()) ** 2

    def rescale_layer(self, layer: Tree, old: Units, new: Units) -> Tree:
        """The last layer that gives in `new` units the values that `layer` gives in `old` ones.

        With kernel W [F, outputs] and bias b: W' = W s / s', and b' = (s b + m - m') / s'.
        """
        return {
            "kernel": layer["kernel"] * (old.scale / new.scale),
            "bias": (old.scale * layer["bias"] + (old.shift - new.shift)) / new.scale,
        }


@dataclass(frozen=True)
class CategoricalCritic:
    """Logits over K evenly spaced atoms, trained by cross-entropy (Bellemare et al. 2017, C51)."""

    outputs: int
    limits: tuple[float, ...]  # The first and the last atom.
    encoding: str  # Of a target: "categorical" keeps its spread; "two_hot" and "hl_gauss" do not.

    @property
    def atoms(self) -> Array:
        """The support z [K], in standard units."""
        return jnp.asarray(np.linspace(self.limits[0], self.limits[1], self.outputs), jnp.float32)

    @property
    def spacing(self) -> float:
        """The distance between two neighbouring atoms."""
        return (self.limits[1] - self.limits[0]) / (self.outputs - 1)

    def mean(self, outputs: Array) -> Array:
        """sum_k softmax(outputs)_k z_k, from logits [..., K] to [...]."""
        return (jax.nn.softmax(outputs) * self.atoms).sum(-1)

    def mixture(self, outputs: Array, weights: Array) -> Target:
        """sum_a w_a p_a, from logits [actions, ..., K] and `weights` [actions, ...]."""
        probs = expectation(jax.nn.softmax(outputs), weights[..., None])
        return Target(jnp.broadcast_to(self.atoms, probs.shape), probs)

    def loss(self, outputs: Array, target: Target) -> Array:
        """-sum_k encode(target)_k log softmax(outputs)_k, from logits [..., K] to [...]."""
        chex.assert_equal_shape_prefix([outputs, target.atoms], outputs.ndim - 1)
        return -(self.encode(target) * jax.nn.log_softmax(outputs)).sum(-1)

    def encode(self, target: Target) -> Array:
        """Projects a target [..., any number of atoms] onto the support, as probabilities [..., K].

        `categorical` splits each of its atoms between the two nearest, and `two_hot` splits its
        mean. `hl_gauss` spreads the mean as a Gaussian (Farebrother et al. 2024).
        """
        if self.encoding == "categorical":  # Only a CPU scatters quickly, and in a fixed order.
            return jax.lax.platform_dependent(target, cpu=self._scattered, default=self._projected)
        target = Target.certain(target.mean())
        if self.encoding == "two_hot":
            return self._projected(target)
        edges = jnp.append(self.atoms, self.limits[1] + self.spacing) - self.spacing / 2
        distance = (edges - jnp.clip(target.atoms, *self.limits)) / self.spacing
        mass = jnp.diff(jax.lax.erf(distance / (HL_GAUSS_WIDTH * 2**0.5)))
        return mass / mass.sum(-1, keepdims=True)

    def rescale_layer(self, layer: Tree, old: Units, new: Units) -> Tree:
        """The last layer for atoms that have moved: their logits are interpolated among the old."""
        shares = self._shares(old.to_standard(new.to_value(self.atoms)))

        def regrid(weights: Array) -> Array:
            """Interpolates a kernel or a bias, whose last axis is a multiple of K."""
            by_atom = weights.reshape(-1, self.outputs)
            return jnp.matmul(by_atom, shares.T, precision="highest").reshape(weights.shape)

        return jax.tree.map(regrid, layer)

    def _projected(self, target: Target) -> Array:
        # Else XLA fuses the making of the target into these K^2 terms, and Triton fails to compile.
        target = jax.lax.optimization_barrier(target)
        return (target.probs[..., None] * self._shares(target.atoms)).sum(-2)

    def _scattered(self, target: Target) -> Array:
        """`_projected` in about K additions for each target, instead of K^2."""
        place = (jnp.clip(target.atoms, *self.limits) - self.limits[0]) / self.spacing
        below = jnp.minimum(place.astype(int), self.outputs - 2)
        upper = target.probs * (place - below)
        batch = target.probs.shape[:-1]
        index = below + self.outputs * jnp.arange(math.prod(batch)).reshape(*batch, 1)
        empty = jnp.zeros(math.prod(batch) * self.outputs)
        mass = empty.at[index].add(target.probs - upper) + jnp.roll(empty.at[index].add(upper), 1)
        return mass.reshape(*batch, self.outputs)

    def _shares(self, values: Array) -> Array:
        """Splits each of `values` [...] linearly between the two atoms around it, as [..., K]."""
        distance = jnp.abs(jnp.clip(values, *self.limits)[..., None] - self.atoms)
        return jnp.maximum(0, 1 - distance / self.spacing)


Critic: TypeAlias = ScalarCritic | CategoricalCritic


def expectation(values: Array, weights: Array) -> Array:
    """sum_i w_i x_i over the first axis of both. What has no weight is left out, even if NaN."""
    return jnp.where(weights > 0, weights * values, 0).sum(0)
