"""How a critic's outputs stand for a value: as one number, or as a distribution over atoms.

The network works in standard units, value = shift + scale * output, so that its loss is of order
one on any task. When those units change, its last layer is changed to keep the values as they were
(PopArt: van Hasselt et al. 2016, "Learning values across many orders of magnitude").
"""

from dataclasses import dataclass
from typing import NamedTuple, Self, TypeAlias

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from stoix_like.core.records import Tree
from stoix_like.networks.statistics import Moments

HL_GAUSS_WIDTH = 0.75  # In atom spacings.


class Units(NamedTuple):
    shift: Array | float = 0.0
    scale: Array | float = 1.0

    @classmethod
    def of(cls, stats: Moments | None) -> Self:
        return cls() if stats is None else cls(stats.mean, stats.deviation(floor=0.02))

    def to_standard(self, value: Array) -> Array:
        return (value - self.shift) / self.scale

    def to_value(self, standard: Array) -> Array:
        return self.shift + self.scale * standard


class Target(NamedTuple):
    """A distribution over returns. An ordinary target is a single atom."""

    atoms: Array  # [..., K]
    probs: Array  # [..., K]

    @classmethod
    def certain(cls, value: Array) -> Self:
        return cls(value[..., None], jnp.ones_like(value)[..., None])

    def mean(self) -> Array:
        return (self.atoms * self.probs).sum(-1)


@dataclass(frozen=True)
class ScalarCritic:
    outputs: int = 1

    def mean(self, outputs: Array) -> Array:
        return outputs[..., 0]

    def mixture(self, outputs: Array, weights: Array) -> Target:
        """The return when an action is drawn from the first axis by `weights`."""
        return Target.certain(expectation(self.mean(outputs), weights))

    def loss(self, outputs: Array, target: Target) -> Array:
        chex.assert_equal_shape_prefix([outputs, target.atoms], outputs.ndim - 1)
        return 0.5 * (self.mean(outputs) - target.mean()) ** 2

    def converted(self, layer: Tree, old: Units, new: Units) -> Tree:
        """The last layer that gives in `new` units the values that `layer` gives in `old` ones."""
        return {
            "kernel": layer["kernel"] * (old.scale / new.scale),
            "bias": (old.scale * layer["bias"] + (old.shift - new.shift)) / new.scale,
        }


@dataclass(frozen=True)
class CategoricalCritic:
    """Logits over evenly spaced atoms, trained by cross-entropy."""

    outputs: int
    limits: tuple[float, ...]  # The first and the last atom.
    encoding: str  # Of a target: "categorical" keeps its spread; "two_hot" and "hl_gauss" do not.

    @property
    def atoms(self) -> Array:
        return jnp.asarray(np.linspace(self.limits[0], self.limits[1], self.outputs), jnp.float32)

    @property
    def spacing(self) -> float:
        return (self.limits[1] - self.limits[0]) / (self.outputs - 1)

    def mean(self, outputs: Array) -> Array:
        return (jax.nn.softmax(outputs) * self.atoms).sum(-1)

    def mixture(self, outputs: Array, weights: Array) -> Target:
        """The return when an action is drawn from the first axis by `weights`."""
        probs = expectation(jax.nn.softmax(outputs), weights[..., None])
        return Target(jnp.broadcast_to(self.atoms, probs.shape), probs)

    def loss(self, outputs: Array, target: Target) -> Array:
        chex.assert_equal_shape_prefix([outputs, target.atoms], outputs.ndim - 1)
        return -(self.encode(target) * jax.nn.log_softmax(outputs)).sum(-1)

    def encode(self, target: Target) -> Array:
        """The probability that each atom should have."""
        if self.encoding != "categorical":
            target = Target.certain(target.mean())
        if self.encoding != "hl_gauss":
            return (target.probs[..., None] * self._shares(target.atoms)).sum(-2)
        edges = jnp.append(self.atoms, self.limits[1] + self.spacing) - self.spacing / 2
        distance = (edges - jnp.clip(target.atoms, *self.limits)) / self.spacing
        mass = jnp.diff(jax.lax.erf(distance / (HL_GAUSS_WIDTH * 2**0.5)))
        return mass / mass.sum(-1, keepdims=True)

    def converted(self, layer: Tree, old: Units, new: Units) -> Tree:
        """The last layer for atoms that have moved: their logits are interpolated among the old."""
        shares = self._shares(old.to_standard(new.to_value(self.atoms)))

        def regrid(weights: Array) -> Array:
            by_atom = weights.reshape(-1, self.outputs)
            return jnp.matmul(by_atom, shares.T, precision="highest").reshape(weights.shape)

        return jax.tree.map(regrid, layer)

    def _shares(self, values: Array) -> Array:
        """Splits each value between the two atoms around it, [..., atoms]."""
        distance = jnp.abs(jnp.clip(values, *self.limits)[..., None] - self.atoms)
        return jnp.maximum(0, 1 - distance / self.spacing)


Critic: TypeAlias = ScalarCritic | CategoricalCritic


def expectation(values: Array, weights: Array) -> Array:
    """A weighted sum over the first axis. What has no weight is left out, even if it is NaN."""
    return jnp.where(weights > 0, weights * values, 0).sum(0)


def in_new_units(weights: Tree, critic: Critic, old: Units, new: Units) -> Tree:
    """An actor-critic's weights, with the last layer of its critic converted."""
    head = weights["params"]["critic_head"]
    head = {**head, "Dense_0": critic.converted(head["Dense_0"], old, new)}
    return {"params": {**weights["params"], "critic_head": head}}
