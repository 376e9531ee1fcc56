"""Policy distributions. They hide the action type, so that each loss is written once.

A distribution is over a batch of states [...]. An action is [...] for one discrete choice and
[..., D] otherwise, and several actions for each state are stacked on a new first axis.
"""

import math
from typing import NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from jax import Array

from stoix_like.core.sampling import log_gamma
from stoix_like.core.types import Key

ILLEGAL_LOGIT = -1e9  # Finite, so that differences of log-probabilities are never NaN.
MAX_COMPARED = 64  # Up to here comparing with every index is quicker than a gather and its scatter.


def pick(values: Array, index: Array, axis: int) -> Array:
    """The entries of `values` at `index`, which has length 1 on `axis` and may have more axes."""
    size = values.shape[axis]
    if size <= MAX_COMPARED:
        options = jnp.arange(size).reshape(size, *[1] * (-1 - axis))
        return jnp.where(index == options, values, 0).sum(axis)
    values = jnp.expand_dims(values, range(index.ndim - values.ndim))
    return jnp.take_along_axis(values, index, axis).squeeze(axis)


def systematic_resample(key: Key, weights: Array, count: int) -> Array:
    """Draws `count` indices, in rising order, from `weights` [N].

    Each index comes `count` times its weight, rounded up or down.
    """
    cumulative = jnp.cumsum(weights)
    # Kept below 1, which rounding could reach, so that an index without weight is never drawn.
    points = jnp.minimum((jax.random.uniform(key) + jnp.arange(count)) / count, 1 - 1e-6)
    method = "compare_all" if len(weights) <= 64 else "scan"
    return jnp.searchsorted(cumulative, points * cumulative[-1], "right", method=method)


class Distribution(Protocol):
    """The policy at a batch of states [...]. Its actions are as they are before `squash`."""

    def sample(self, key: Key) -> Array:
        """One random action for each state."""

    def mode(self) -> Array:
        """The most likely action in each state."""

    def squash(self, action: Array) -> Array:
        """The action as the task and the critic take it: tanh(action) if it is continuous."""

    def log_prob(self, action: Array) -> Array:
        """log pi(action | s), as [...]."""

    def entropy(self) -> Array:
        """The entropy in each state, as [...]."""

    def smoothed(self, fraction: Array | float) -> "Distribution":
        """The policy mixed with `fraction` of uniform choice, if its actions are discrete."""

    def candidates(self, key: Key, count: int) -> tuple[Array, Array]:
        """Actions [K, ...] and their log masses [K, ...], to take an expectation over.

        K is the number of actions if they can all be listed, and otherwise `count`.
        """

    def smoothed_candidates(
        self, key: Key, count: int, fraction: Array | float
    ) -> tuple[Array, Array]:
        """As `candidates`, for a prior that is moved by `fraction` towards uniform."""

    def with_noise(
        self, key: Key, fraction: Array | float, concentration: Array | float
    ) -> "Distribution":
        """The policy mixed with `fraction` of Dirichlet noise, if its actions are discrete."""

    def stratified_sample(self, key: Key, count: int) -> Array:
        """`count` samples for one state, which cover the policy as evenly as they can."""

    def weighted_mode(self, actions: Array, weights: Array) -> Array:
        """For one state, the one of `actions` [N, ...] that has the most of `weights` [N]."""

    def decoupled_log_prob(self, action: Array, old: Self) -> Array:
        """The log-likelihood [...] that the M-step maximises, given the target policy `old`."""

    def kl_from(self, old: Self) -> dict[str, Array]:
        """KL(old || self) by the name of its budget, each [..., constraints]."""


class Categorical(NamedTuple):
    """One discrete choice among A actions, of which some may be illegal."""

    log_probs: Array  # [..., A]
    legal: Array  # [..., A] bool

    @classmethod
    def from_logits(cls, logits: Array, mask: Array) -> Self:
        """Masks logits [..., A]. A state with no legal action is treated as if all were legal."""
        legal = mask | ~mask.any(-1, keepdims=True)
        return cls(jax.nn.log_softmax(jnp.where(legal, logits, ILLEGAL_LOGIT)), legal)

    def sample(self, key: Key) -> Array:
        """An index [...] drawn from the policy."""
        return jax.random.categorical(key, self.log_probs)

    def mode(self) -> Array:
        """The most likely index [...]."""
        return self.log_probs.argmax(-1)

    def squash(self, action: Array) -> Array:
        """An index is played as it is."""
        return action

    def log_prob(self, action: Array) -> Array:
        """log pi(action), as [...]."""
        return pick(self.log_probs, action[..., None], axis=-1)

    def entropy(self) -> Array:
        """-sum_a pi(a) log pi(a) over the legal actions, as [...]."""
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
        """Every action under the smoothed policy, so that one it has given up can come back."""
        return self.smoothed(fraction).candidates(key, count)

    def with_noise(
        self, key: Key, fraction: Array | float, concentration: Array | float
    ) -> "Categorical":
        """A mixture with `fraction` of a Dirichlet draw over the legal actions."""
        log_gammas = log_gamma(key, concentration, self.legal.shape)
        return self._mixed(Categorical.from_logits(log_gammas, self.legal).log_probs, fraction)

    def stratified_sample(self, key: Key, count: int) -> Array:
        """Indices [count], in which each action comes about `count` pi(a) times."""
        return systematic_resample(key, jnp.exp(self.log_probs), count)

    def weighted_mode(self, actions: Array, weights: Array) -> Array:
        """The action whose copies in `actions` [N] have the largest total weight."""
        return jnp.bincount(actions, weights, length=len(self.legal)).argmax()

    def decoupled_log_prob(self, action: Array, old: Self) -> Array:
        """The plain log-probability, as there is nothing to decouple."""
        return self.log_prob(action)

    def kl_from(self, old: Self) -> dict[str, Array]:
        """KL(old || self), as [..., 1]."""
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
        """An index for each choice, [..., K]."""
        return self.each.sample(key)

    def mode(self) -> Array:
        """The most likely index of each choice, [..., K]."""
        return self.each.mode()

    def squash(self, action: Array) -> Array:
        """Indices are played as they are."""
        return action

    def log_prob(self, action: Array) -> Array:
        """The sum of the choices' log-probabilities, as [...]."""
        return self.each.log_prob(action).sum(-1)

    def entropy(self) -> Array:
        """The sum of the choices' entropies, as [...]."""
        return self.each.entropy().sum(-1)

    def smoothed(self, fraction: Array | float) -> "MultiCategorical":
        """Each choice mixed with `fraction` of its uniform distribution."""
        return MultiCategorical(self.each.smoothed(fraction))

    def candidates(self, key: Key, count: int) -> tuple[Array, Array]:
        """`count` samples, and their equal log masses."""
        actions = self.stratified_sample(key, count)
        return actions, jnp.full(actions.shape[:-1], -math.log(count))

    def smoothed_candidates(
        self, key: Key, count: int, fraction: Array | float
    ) -> tuple[Array, Array]:
        """`count` samples of the smoothed policy, and their equal log masses."""
        return self.smoothed(fraction).candidates(key, count)

    def with_noise(
        self, key: Key, fraction: Array | float, concentration: Array | float
    ) -> "MultiCategorical":
        """Each choice mixed with `fraction` of a Dirichlet draw of its own."""
        return MultiCategorical(self.each.with_noise(key, fraction, concentration))

    def stratified_sample(self, key: Key, count: int) -> Array:
        """Independent samples, [count, ..., K]."""
        log_probs = self.each.log_probs
        return jax.random.categorical(key, log_probs, shape=(count, *log_probs.shape[:-1]))

    def weighted_mode(self, actions: Array, weights: Array) -> Array:
        """The combination whose copies in `actions` [N, K] have the largest total weight."""
        same = (actions[:, None] == actions).all(-1)
        return actions[(same * weights).sum(-1).argmax()]

    def decoupled_log_prob(self, action: Array, old: Self) -> Array:
        """The plain log-probability, as there is nothing to decouple."""
        return self.log_prob(action)

    def kl_from(self, old: Self) -> dict[str, Array]:
        """KL(old || self) of each choice, as [..., K]."""
        return {"policy": self.each.kl_from(old.each)["policy"][..., 0]}


class SquashedGaussian(NamedTuple):
    """A diagonal Gaussian over u, played as tanh(u).

    The Jacobian of tanh has no parameters and cancels from every KL, ratio and gradient. So u is
    what is stored and scored, and nothing is infinite at the bounds.
    """

    mean: Array  # [..., D]
    scale: Array  # [..., D]

    def sample(self, key: Key) -> Array:
        """u = mean + scale * noise, as [..., D]."""
        return self.mean + self.scale * jax.random.normal(key, self.mean.shape)

    def mode(self) -> Array:
        """The mean of u, [..., D]."""
        return self.mean

    def squash(self, action: Array) -> Array:
        """tanh(u), which lies in [-1, 1]."""
        return jnp.tanh(action)

    def log_prob(self, action: Array) -> Array:
        """log N(u; mean, scale), summed over D."""
        z = (action - self.mean) / self.scale
        return (-0.5 * z**2 - jnp.log(self.scale) - 0.5 * math.log(2 * math.pi)).sum(-1)

    def entropy(self) -> Array:
        """The entropy of tanh(u), by three-point quadrature. That of u would grow without end."""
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
        actions = self.stratified_sample(key, count)
        log_uniform = -2 * jnp.logaddexp(actions, -actions).sum(-1)  # As a density over u.
        return actions, jax.nn.log_softmax(fraction * (log_uniform - self.log_prob(actions)), 0)

    def with_noise(
        self, key: Key, fraction: Array | float, concentration: Array | float
    ) -> "SquashedGaussian":
        """Unchanged: the samples of a Gaussian all differ already."""
        return self

    def stratified_sample(self, key: Key, count: int) -> Array:
        """Mirrored samples. A lone pair keeps its own variance, so that the scale is learnt."""
        return self._mirrored(key, count, exact_variance=count > 2)

    def weighted_mode(self, actions: Array, weights: Array) -> Array:
        """The one of `actions` [N, D] with the largest weight."""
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


class Hybrid(NamedTuple):
    """Discrete choices beside continuous numbers, all independent and each with its own KL.

    An action is [..., K + D] floats: the K indices, and then u.
    """

    choices: MultiCategorical
    amounts: SquashedGaussian

    def sample(self, key: Key) -> Array:
        """The indices and u, drawn from the policy."""
        one, other = jax.random.split(key)
        return _joined(self.choices.sample(one), self.amounts.sample(other))

    def mode(self) -> Array:
        """The most likely indices, and the mean of u."""
        return _joined(self.choices.mode(), self.amounts.mode())

    def squash(self, action: Array) -> Array:
        """The indices, and tanh(u)."""
        indices, u = self._split(action)
        return _joined(indices, self.amounts.squash(u))

    def log_prob(self, action: Array) -> Array:
        """The sum of both parts' log-probabilities, as [...]."""
        indices, u = self._split(action)
        return self.choices.log_prob(indices) + self.amounts.log_prob(u)

    def entropy(self) -> Array:
        """The sum of both parts' entropies, as [...]."""
        return self.choices.entropy() + self.amounts.entropy()

    def smoothed(self, fraction: Array | float) -> "Hybrid":
        """Each choice mixed with `fraction` of its uniform distribution."""
        return self._replace(choices=self.choices.smoothed(fraction))

    def candidates(self, key: Key, count: int) -> tuple[Array, Array]:
        """`count` samples, and their equal log masses."""
        one, other = jax.random.split(key)
        u, log_prior = self.amounts.candidates(other, count)
        return _joined(self.choices.stratified_sample(one, count), u), log_prior

    def smoothed_candidates(
        self, key: Key, count: int, fraction: Array | float
    ) -> tuple[Array, Array]:
        """`count` samples with smoothed choices, and the Gaussian's importance weights."""
        one, other = jax.random.split(key)
        u, log_prior = self.amounts.smoothed_candidates(other, count, fraction)
        return _joined(self.choices.smoothed(fraction).stratified_sample(one, count), u), log_prior

    def with_noise(
        self, key: Key, fraction: Array | float, concentration: Array | float
    ) -> "Hybrid":
        """Each choice mixed with `fraction` of a Dirichlet draw of its own."""
        return self._replace(choices=self.choices.with_noise(key, fraction, concentration))

    def stratified_sample(self, key: Key, count: int) -> Array:
        """Independent choices beside mirrored samples of u, [count, ..., K + D]."""
        one, other = jax.random.split(key)
        indices = self.choices.stratified_sample(one, count)
        return _joined(indices, self.amounts.stratified_sample(other, count))

    def weighted_mode(self, actions: Array, weights: Array) -> Array:
        """The heaviest of `actions` [N, K + D] among those with the heaviest choices."""
        indices, _ = self._split(actions)
        chosen = (indices == self.choices.weighted_mode(indices, weights)).all(-1)
        return actions[jnp.where(chosen, weights, -1).argmax()]

    def decoupled_log_prob(self, action: Array, old: Self) -> Array:
        """The choices' log-probability, plus the Gaussian's decoupled one."""
        indices, u = self._split(action)
        return self.choices.log_prob(indices) + self.amounts.decoupled_log_prob(u, old.amounts)

    def kl_from(self, old: Self) -> dict[str, Array]:
        """The KLs of the choices [..., K], and of the Gaussian's means and scales [..., D]."""
        return self.choices.kl_from(old.choices) | self.amounts.kl_from(old.amounts)

    def _split(self, action: Array) -> tuple[Array, Array]:
        count = self.choices.each.legal.shape[-2]
        return action[..., :count], action[..., count:]


def _joined(indices: Array, u: Array) -> Array:
    return jnp.concatenate([indices.astype(u.dtype), u], -1)
