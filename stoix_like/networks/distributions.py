"""Policy distributions. They hide the action type, so that a loss is written once.

Several actions for one state are stacked on a leading axis.
"""

import math
from typing import NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from jax import Array

from stoix_like.core.records import Key
from stoix_like.core.sampling import log_gamma

ILLEGAL_LOGIT = -1e9  # Finite, so that differences of log-probabilities are never NaN.


def systematic(key: Key, weights: Array, count: int) -> Array:
    """`count` indices in rising order. Each comes `count` times its weight, rounded up or down."""
    cumulative = jnp.cumsum(weights)
    # Kept below 1, which rounding could reach, so that an index without weight is never drawn.
    points = jnp.minimum((jax.random.uniform(key) + jnp.arange(count)) / count, 1 - 1e-6)
    method = "compare_all" if len(weights) <= 64 else "scan"
    return jnp.searchsorted(cumulative, points * cumulative[-1], "right", method=method)


class Distribution(Protocol):
    def sample(self, key: Key) -> Array: ...

    def mode(self) -> Array: ...

    def squash(self, action: Array) -> Array:
        """The action as the environment and the critic take it."""

    def log_prob(self, action: Array) -> Array: ...

    def entropy(self) -> Array: ...

    def smoothed(self, fraction: Array | float) -> "Distribution":
        """A policy to explore with, under which every legal action is possible."""

    def candidates(self, key: Key, count: int) -> tuple[Array, Array]:
        """Actions and their log masses, to take an expectation over."""

    def smoothed_candidates(
        self, key: Key, count: int, fraction: Array | float
    ) -> tuple[Array, Array]:
        """Likewise for the E-step's prior, which is moved a `fraction` towards uniform."""

    def with_noise(
        self, key: Key, fraction: Array | float, concentration: Array | float
    ) -> "Distribution":
        """The prior at the root of a search in training."""

    def spread(self, key: Key, count: int) -> Array:
        """For one state: `count` samples, which cover the policy as evenly as they can."""

    def favourite(self, actions: Array, weights: Array) -> Array:
        """For one state: the action that has the most weight."""

    def decoupled_log_prob(self, action: Array, old: Self) -> Array:
        """The likelihood that the M-step maximises."""

    def kl_from(self, old: Self) -> dict[str, Array]:
        """KL(old || self) by the name of its budget, each [..., constraints]."""


class Categorical(NamedTuple):
    log_probs: Array  # [..., A]
    legal: Array  # [..., A] bool

    @classmethod
    def from_logits(cls, logits: Array, mask: Array) -> Self:
        """A state with no legal action is treated as if all were legal."""
        legal = mask | ~mask.any(-1, keepdims=True)
        return cls(jax.nn.log_softmax(jnp.where(legal, logits, ILLEGAL_LOGIT)), legal)

    def sample(self, key: Key) -> Array:
        return jax.random.categorical(key, self.log_probs)

    def mode(self) -> Array:
        return self.log_probs.argmax(-1)

    def squash(self, action: Array) -> Array:
        return action

    def log_prob(self, action: Array) -> Array:
        chosen = action[..., None] == jnp.arange(self.legal.shape[-1])
        return jnp.where(chosen, self.log_probs, 0).sum(-1)

    def entropy(self) -> Array:
        return -self._expect(self.log_probs)

    def smoothed(self, fraction: Array | float) -> "Categorical":
        """A mixture with `fraction` of the uniform distribution over the legal actions."""
        return self._mixed(-jnp.log(self.legal.sum(-1, keepdims=True)), fraction)

    def candidates(self, key: Key, count: int) -> tuple[Array, Array]:
        """Every action, and its log prior mass (-inf if illegal): expectations are exact."""
        log_prior = jnp.moveaxis(jnp.where(self.legal, self.log_probs, -jnp.inf), -1, 0)
        return jax.lax.broadcasted_iota(jnp.int32, log_prior.shape, 0), log_prior

    def smoothed_candidates(
        self, key: Key, count: int, fraction: Array | float
    ) -> tuple[Array, Array]:
        """An action that the policy has given up on can still come back."""
        return self.smoothed(fraction).candidates(key, count)

    def with_noise(
        self, key: Key, fraction: Array | float, concentration: Array | float
    ) -> "Categorical":
        """A mixture with `fraction` of a Dirichlet draw over the legal actions."""
        log_gammas = log_gamma(key, concentration, self.legal.shape)
        return self._mixed(Categorical.from_logits(log_gammas, self.legal).log_probs, fraction)

    def spread(self, key: Key, count: int) -> Array:
        return systematic(key, jnp.exp(self.log_probs), count)

    def favourite(self, actions: Array, weights: Array) -> Array:
        return jnp.bincount(actions, weights, length=len(self.legal)).argmax()

    def decoupled_log_prob(self, action: Array, old: Self) -> Array:
        return self.log_prob(action)

    def kl_from(self, old: Self) -> dict[str, Array]:
        return {"policy": old._expect(old.log_probs - self.log_probs)[..., None]}

    def _mixed(self, log_probs: Array, fraction: Array | float) -> "Categorical":
        mixed = jnp.logaddexp(self.log_probs + jnp.log1p(-fraction), log_probs + jnp.log(fraction))
        return Categorical(jnp.where(self.legal, mixed, ILLEGAL_LOGIT), self.legal)

    def _expect(self, values: Array) -> Array:
        return jnp.where(self.legal, jnp.exp(self.log_probs) * values, 0).sum(-1)


class MultiCategorical(NamedTuple):
    """Independent choices, [..., K]. Their combinations are too many to list, so they are drawn."""

    each: Categorical  # [..., K, largest size]

    def sample(self, key: Key) -> Array:
        return self.each.sample(key)

    def mode(self) -> Array:
        return self.each.mode()

    def squash(self, action: Array) -> Array:
        return action

    def log_prob(self, action: Array) -> Array:
        return self.each.log_prob(action).sum(-1)

    def entropy(self) -> Array:
        return self.each.entropy().sum(-1)

    def smoothed(self, fraction: Array | float) -> "MultiCategorical":
        return MultiCategorical(self.each.smoothed(fraction))

    def candidates(self, key: Key, count: int) -> tuple[Array, Array]:
        actions = self.spread(key, count)
        return actions, jnp.full(actions.shape[:-1], -math.log(count))

    def smoothed_candidates(
        self, key: Key, count: int, fraction: Array | float
    ) -> tuple[Array, Array]:
        return self.smoothed(fraction).candidates(key, count)

    def with_noise(
        self, key: Key, fraction: Array | float, concentration: Array | float
    ) -> "MultiCategorical":
        return MultiCategorical(self.each.with_noise(key, fraction, concentration))

    def spread(self, key: Key, count: int) -> Array:
        log_probs = self.each.log_probs
        return jax.random.categorical(key, log_probs, shape=(count, *log_probs.shape[:-1]))

    def favourite(self, actions: Array, weights: Array) -> Array:
        same = (actions[:, None] == actions).all(-1)
        return actions[(same * weights).sum(-1).argmax()]

    def decoupled_log_prob(self, action: Array, old: Self) -> Array:
        return self.log_prob(action)

    def kl_from(self, old: Self) -> dict[str, Array]:
        return {"policy": self.each.kl_from(old.each)["policy"][..., 0]}


class SquashedGaussian(NamedTuple):
    """A diagonal Gaussian over u, played as tanh(u).

    The Jacobian of tanh has no parameters and cancels from every KL, ratio and gradient. So u is
    what is stored and scored, and nothing is infinite at the bounds.
    """

    mean: Array  # [..., D]
    scale: Array  # [..., D]

    def sample(self, key: Key) -> Array:
        return self.mean + self.scale * jax.random.normal(key, self.mean.shape)

    def mode(self) -> Array:
        return self.mean

    def squash(self, action: Array) -> Array:
        return jnp.tanh(action)

    def log_prob(self, action: Array) -> Array:
        z = (action - self.mean) / self.scale
        return (-0.5 * z**2 - jnp.log(self.scale) - 0.5 * math.log(2 * math.pi)).sum(-1)

    def entropy(self) -> Array:
        """Of tanh(u), by three-point quadrature. That of u would reward an endless scale."""
        offset = math.sqrt(3) * self.scale
        points = (self.mean - offset, self.mean, self.mean + offset)
        low, middle, high = (2 * (math.log(2) - jnp.logaddexp(u, -u)) for u in points)
        log_slope = (low + 4 * middle + high) / 6
        return (jnp.log(self.scale) + 0.5 * math.log(2 * math.pi * math.e) + log_slope).sum(-1)

    def smoothed(self, fraction: Array | float) -> "SquashedGaussian":
        """Unchanged: the head's floor under the scale already keeps every action possible."""
        return self

    def candidates(self, key: Key, count: int) -> tuple[Array, Array]:
        """`count` samples, and their equal log prior masses."""
        actions = self._mirrored(key, count, exact_variance=True)
        return actions, jnp.full(actions.shape[:-1], -math.log(count))

    def smoothed_candidates(
        self, key: Key, count: int, fraction: Array | float
    ) -> tuple[Array, Array]:
        """The prior policy^(1 - fraction) * uniform^fraction, by importance weights.

        Where tanh saturates the critic is flat, and only this pulls the mean back.
        """
        actions = self.spread(key, count)
        log_uniform = -2 * jnp.logaddexp(actions, -actions).sum(-1)  # As a density over u.
        return actions, jax.nn.log_softmax(fraction * (log_uniform - self.log_prob(actions)), 0)

    def with_noise(
        self, key: Key, fraction: Array | float, concentration: Array | float
    ) -> "SquashedGaussian":
        return self

    def spread(self, key: Key, count: int) -> Array:
        """A lone pair keeps its own variance, or the scale could never be learnt from it."""
        return self._mirrored(key, count, exact_variance=count > 2)

    def favourite(self, actions: Array, weights: Array) -> Array:
        return actions[weights.argmax()]

    def decoupled_log_prob(self, action: Array, old: Self) -> Array:
        """Fits the mean under the old scale, and the scale around the old mean.

        The scale can then grow along a slope, where a joint fit would shrink it.
        """
        by_mean, by_scale = old._replace(mean=self.mean), old._replace(scale=self.scale)
        return by_mean.log_prob(action) + by_scale.log_prob(action)

    def kl_from(self, old: Self) -> dict[str, Array]:
        """KL(old || self) when only the mean moves and when only the scale does, each [..., D]."""
        ratio = old.scale / self.scale
        return {
            "mean": 0.5 * ((self.mean - old.mean) / old.scale) ** 2,
            "scale": 0.5 * (ratio**2 - 1) - jnp.log(ratio),
        }

    def _mirrored(self, key: Key, count: int, exact_variance: bool) -> Array:
        """Samples in mirrored pairs, which have exactly the policy's mean.

        With its variance too, equal scores give the M-step no gradient instead of noise.
        """
        half = jax.random.normal(key, (count // 2, *self.mean.shape))
        noise = jnp.concatenate([half, -half, jnp.zeros((count % 2, *self.mean.shape))])
        if exact_variance:
            noise *= jax.lax.rsqrt((noise**2).mean(0) + 1e-12)
        return self.mean + self.scale * noise
