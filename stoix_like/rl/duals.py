"""The two KL-constrained steps of the MPO family, and the dual variables that enforce them.

Abdolmaleki et al. 2018, "Maximum a Posteriori Policy Optimisation" and "Relative Entropy
Regularized Policy Iteration".
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from stoix_like.core.environment import EnvSpec
from stoix_like.core.settings import setting
from stoix_like.core.spaces import choice_sizes, continuous_size
from stoix_like.core.system import SystemConfig
from stoix_like.core.types import Metrics
from stoix_like.networks.distributions import Distribution

RAW_FLOOR = -18.0
RAW_ENTROPY_WEIGHT = -3.0  # At the start: a weight of 0.05.


@dataclass(frozen=True)
class DualConfig(SystemConfig):
    """The KL budgets, and how their dual variables are learnt."""

    epsilon: float = setting(0.1, "KL budget of the E-step.", above=0)
    epsilon_policy: float = setting(0.01, "KL budget of a categorical policy's M-step.", above=0)
    epsilon_mean: float = setting(0.02, "KL budget of a Gaussian policy's mean.", above=0)
    epsilon_scale: float = setting(1e-3, "KL budget of a Gaussian policy's scale.", above=0)
    per_dimension: bool = setting(
        True, "Apply the M-step's budgets to each action dimension, not to their sum."
    )
    initial_temperature: float = setting(0.3, "The E-step's temperature at the start.", above=0)
    initial_alpha: float = setting(1.0, "The M-step's Lagrange multipliers at the start.", above=0)
    dual_learning_rate: float = setting(
        0.03, "Adam step size of the temperature and the alphas.", least=0
    )


class Duals(NamedTuple):
    """The E-step's temperature and the M-step's alphas.

    Despite the customary names the fields are not logarithms: a dual is softplus(raw) + 1e-8.
    """

    log_temperature: Array  # [1]
    log_alpha: Array  # [constraints]: a KL for each choice, then a Gaussian's means, then scales
    log_entropy_weight: Array | None = None  # [1], if the policy's entropy has a floor

    @classmethod
    def initial(cls, temperature: Array | float, alpha: Array | float, constraints: int) -> Self:
        """Duals with these values, and `constraints` alphas."""

        def raw(value: Array | float) -> Array:
            """The inverse of softplus."""
            return value + jnp.log(-jnp.expm1(-value))

        return cls(
            jnp.full(1, raw(temperature), jnp.float32),
            jnp.full(constraints, raw(alpha), jnp.float32),
        )

    @classmethod
    def of(cls, config: DualConfig, spec: EnvSpec, with_entropy: bool = False) -> Self:
        """The duals at the start of training, with an alpha for each constraint of `kl_penalty`."""
        counts = [len(choice_sizes(spec.actions)), *[continuous_size(spec.actions)] * 2]
        constraints = sum(counts if config.per_dimension else map(bool, counts))
        duals = cls.initial(config.initial_temperature, config.initial_alpha, constraints)
        weight = jnp.full(1, RAW_ENTROPY_WEIGHT, jnp.float32) if with_entropy else None
        return duals._replace(log_entropy_weight=weight)

    @property
    def temperature(self) -> Array:
        """eta > 0, as []."""
        return jax.nn.softplus(self.log_temperature[0]) + 1e-8

    @property
    def alpha(self) -> Array:
        """The Lagrange multipliers, as [constraints]."""
        return jax.nn.softplus(self.log_alpha) + 1e-8

    @property
    def entropy_weight(self) -> Array:
        """The multiplier of the entropy's floor, as []."""
        assert self.log_entropy_weight is not None
        return jax.nn.softplus(self.log_entropy_weight[0]) + 1e-8

    def floored(self) -> "Duals":
        """Keeps the raw values above `RAW_FLOOR`, below which softplus is too flat to recover."""
        return jax.tree.map(lambda raw: jnp.maximum(raw, RAW_FLOOR), self)


def e_step(
    scores: Array, log_prior: Array, temperature: Array, epsilon: Array | float
) -> tuple[Array, Array, Metrics]:
    """Reweights a prior towards high scores, within a KL budget.

    The weights are q(a | s) = prior(a | s) exp(Q(s, a) / eta) / Z(s). The temperature minimises the
    dual g(eta) = eta epsilon + eta E_s[log Z(s)], whose slope is epsilon - E_s[KL(q || prior)].

    Args:
        scores: [K, ...] Q-values or advantages of K candidate actions in each state.
        log_prior: [K, ...] log masses that sum to 1 over K. One of -inf excludes a candidate.
        temperature: [] eta, the only argument that gets a gradient.
        epsilon: [] the budget.

    Returns:
        The weights [K, ...], which carry no gradient, g(eta) [], and metrics.
    """
    chex.assert_equal_shape([scores, log_prior])
    scores, log_prior, eta = stop_gradient((scores, log_prior, temperature))
    possible = log_prior > -jnp.inf
    best = jnp.where(possible, scores, -jnp.inf).max(0)
    logits = jnp.where(possible, scores - best, 0) / eta
    log_norm = jax.nn.logsumexp(log_prior + logits, axis=0)
    weights = jnp.exp(log_prior + logits - log_norm)
    kl = (weights * (logits - log_norm)).sum(0).mean()
    # The dual and its exact slope: differentiating through 1 / eta would square an eta of 1e-8.
    loss = eta * epsilon + (best + eta * log_norm).mean() + (temperature - eta) * (epsilon - kl)
    kls = {"kl/e_step": kl, "kl/e_step_budget": epsilon}
    return weights, loss, {"loss/temperature": loss, **kls, "dual/temperature": eta}


def gradient_e_step(
    slopes: Array, temperature: Array, epsilon: Array | float
) -> tuple[Array, Array, Metrics]:
    """`e_step` for a Gaussian prior and a Q that is taken to be linear near each sample.

    Tilting N(mu, sigma^2) by exp(g u / eta) moves its mean by sigma^2 g / eta, which is a KL of
    |sigma g|^2 / (2 eta^2). The dual is then eta epsilon + E_s[|sigma g|^2] / (2 eta).

    Args:
        slopes: [..., D] sigma g, where g is the gradient of Q by the unsquashed action u.
        temperature: [] eta, the only argument that gets a gradient.
        epsilon: [] the budget.

    Returns:
        The mean's move in deviations [..., D], which carries no gradient, g(eta) [], and metrics.
    """
    slopes, eta = stop_gradient((slopes, temperature))
    move = slopes / eta
    kl = 0.5 * (move**2).sum(-1).mean()
    # A sum over samples cannot pass log K, but this KL has no bound. So its slope is given one.
    loss = eta * (epsilon + kl) + (temperature - eta) * jnp.maximum(epsilon - kl, -1)
    kls = {"kl/e_step": kl, "kl/e_step_budget": epsilon}
    return move, loss, {"loss/temperature": loss, **kls, "dual/temperature": eta}


def entropy_penalty(entropy: Array, weight: Array, floor: Array | float) -> tuple[Array, Metrics]:
    """Holds a mean `entropy` [] at or above `floor`, by a bonus whose `weight` [] is a dual.

    The weight's loss is taken in its logarithm, so that it recovers as quickly from any depth.
    """
    fixed_entropy, fixed_weight = stop_gradient((entropy, weight))
    loss = jnp.log(weight) * jnp.clip(fixed_entropy - floor, -1, 1) - fixed_weight * entropy
    return loss, {"policy/entropy_floor": floor, "dual/entropy_weight": fixed_weight}


def kl_penalty(
    policy: Distribution, old: Distribution, alpha: Array, config: DualConfig
) -> tuple[Array, Metrics]:
    """The M-step's trust region: the `trust_region` terms for KL(old || policy), as one loss.

    Args:
        policy: The online policy at some states [...].
        old: The target policy at the same states.
        alpha: [constraints] Lagrange multipliers.
        config: The budgets, and whether each action dimension has its own.

    Returns:
        The policy's penalty plus the alphas' loss [], and metrics.
    """
    kls = policy.kl_from(old)
    if not config.per_dimension:
        kls = {name: kl.sum(-1, keepdims=True) for name, kl in kls.items()}
    budgets = {name: getattr(config, f"epsilon_{name}") for name in kls}
    penalty, alpha_loss, metrics = trust_region(kls, alpha, budgets)
    return penalty + alpha_loss, {"loss/alpha": alpha_loss, **metrics}


def trust_region(
    kls: Mapping[str, Array], alpha: Array, budgets: Mapping[str, Array | float]
) -> tuple[Array, Array, Metrics]:
    """The two sides of the Lagrangian alpha (epsilon - KL), each with the other held fixed.

    Args:
        kls: By name, KL divergences [*states, constraints].
        alpha: [all constraints] multipliers, in the order of `kls`.
        budgets: By name, epsilon [].

    Returns:
        The policy's penalty sum(alpha KL) [], the alphas' loss sum(alpha (epsilon - KL)) [], and
        metrics.
    """
    means = {name: kl.reshape(-1, kl.shape[-1]).mean(0) for name, kl in kls.items()}
    kl = jnp.concatenate(list(means.values()))
    budget = jnp.concatenate([jnp.full_like(mean, budgets[name]) for name, mean in means.items()])
    chex.assert_equal_shape([kl, alpha])
    metrics: dict[str, Array | float] = {}
    edges = list(itertools.accumulate(map(len, means.values())))[:-1]
    for (name, mean), part in zip(means.items(), jnp.split(alpha, edges), strict=True):
        metrics[f"kl/{name}"], metrics[f"kl/{name}_budget"] = mean.mean(), budgets[name]
        metrics[f"dual/alpha_{name}"] = part.mean()
    penalty = (stop_gradient(alpha) * kl).sum()
    return penalty, (alpha * (budget - stop_gradient(kl))).sum(), metrics
