"""The two KL-constrained steps of the MPO family, and the dual variables that enforce them.

Abdolmaleki et al. 2018, "Maximum a Posteriori Policy Optimisation" and "Relative Entropy
Regularized Policy Iteration".
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from stoix_like.core.environment import EnvSpec
from stoix_like.core.records import Metrics
from stoix_like.core.settings import setting
from stoix_like.core.spaces import Box
from stoix_like.core.system import SystemConfig
from stoix_like.networks.distributions import Distribution

RAW_FLOOR = -18.0


@dataclass(frozen=True)
class DualConfig(SystemConfig):
    epsilon: float = setting(0.1, "KL budget of the E-step.", above=0)
    epsilon_policy: float = setting(0.01, "KL budget of a categorical policy's M-step.", above=0)
    epsilon_mean: float = setting(0.02, "KL budget of a Gaussian policy's mean.", above=0)
    epsilon_scale: float = setting(1e-3, "KL budget of a Gaussian policy's scale.", above=0)
    per_dimension: bool = setting(True, "Give each action dimension the whole of those budgets.")
    initial_temperature: float = setting(0.3, "The temperature at the start.", above=0)
    initial_alpha: float = setting(1.0, "Each alpha at the start.", above=0)
    dual_learning_rate: float = setting(0.03, "Adam step size of the duals.", least=0)


class Duals(NamedTuple):
    """Despite the customary names these are not logarithms: a dual is softplus(raw) + 1e-8."""

    log_temperature: Array  # [1]
    log_alpha: Array  # [constraints]: a KL for each choice, or a Gaussian's means, then scales

    @classmethod
    def initial(cls, temperature: Array | float, alpha: Array | float, constraints: int) -> Self:
        def raw(value: Array | float) -> Array:
            return value + jnp.log(-jnp.expm1(-value))

        return cls(
            jnp.full(1, raw(temperature), jnp.float32),
            jnp.full(constraints, raw(alpha), jnp.float32),
        )

    @classmethod
    def of(cls, config: DualConfig, spec: EnvSpec) -> Self:
        """At the start of training, with an alpha for each constraint of `constrain`."""
        actions = spec.actions
        kinds, dimensions = (
            (2, actions.size) if isinstance(actions, Box) else (1, len(actions.sizes))
        )
        constraints = kinds * (dimensions if config.per_dimension else 1)
        return cls.initial(config.initial_temperature, config.initial_alpha, constraints)

    @property
    def temperature(self) -> Array:
        return jax.nn.softplus(self.log_temperature[0]) + 1e-8

    @property
    def alpha(self) -> Array:
        return jax.nn.softplus(self.log_alpha) + 1e-8

    def floored(self) -> "Duals":
        """Below the floor the gradient of softplus is too small to come back by."""
        return Duals(*(jnp.maximum(raw, RAW_FLOOR) for raw in self))


def e_step(
    scores: Array, log_prior: Array, temperature: Array, epsilon: Array | float
) -> tuple[Array, Array, Metrics]:
    """Tilts the prior towards high scores. Candidates are on the first axis of both.

    Returns the weights, which carry no gradient, and the temperature's loss, whose slope is
    `epsilon` less the KL of the weights from the prior. A prior of -inf excludes a candidate.
    """
    chex.assert_equal_shape([scores, log_prior])
    scores, log_prior, eta = stop_gradient((scores, log_prior, temperature))
    possible = log_prior > -jnp.inf
    best = jnp.where(possible, scores, -jnp.inf).max(0)
    tilt = jnp.where(possible, scores - best, 0) / eta
    log_total = jax.nn.logsumexp(log_prior + tilt, axis=0)
    weights = jnp.exp(log_prior + tilt - log_total)
    kl = (weights * (tilt - log_total)).sum(0).mean()
    # The dual and its exact slope: differentiating through 1 / eta would square an eta of 1e-8.
    loss = eta * epsilon + (best + eta * log_total).mean() + (temperature - eta) * (epsilon - kl)
    return (
        weights,
        loss,
        {
            "loss/temperature": loss,
            "kl/e_step": kl,
            "kl/e_step_budget": epsilon,
            "dual/temperature": eta,
        },
    )


def constrain(
    policy: Distribution, old: Distribution, alpha: Array, config: DualConfig
) -> tuple[Array, Metrics]:
    """The M-step's trust region around `old`: the policy's penalty plus the alphas' loss."""
    kls = policy.kl_from(old)
    if not config.per_dimension:
        kls = {name: kl.sum(-1, keepdims=True) for name, kl in kls.items()}
    budgets = {name: getattr(config, f"epsilon_{name}") for name in kls}
    penalty, alpha_loss, metrics = trust_region(kls, alpha, budgets)
    return penalty + alpha_loss, {"loss/alpha": alpha_loss, **metrics}


def trust_region(
    kls: Mapping[str, Array], alpha: Array, budgets: Mapping[str, Array | float]
) -> tuple[Array, Array, Metrics]:
    """The penalty that holds the policy to its KL budgets, and the loss that tunes its weights.

    Each of `kls` is [*states, constraints], and `alpha` has their constraints one after another.
    """
    means = {name: kl.reshape(-1, kl.shape[-1]).mean(0) for name, kl in kls.items()}
    kl = jnp.concatenate(list(means.values()))
    budget = jnp.concatenate([jnp.full_like(mean, budgets[name]) for name, mean in means.items()])
    chex.assert_equal_shape([kl, alpha])
    metrics: dict[str, Array | float] = {}
    for (name, mean), part in zip(means.items(), jnp.split(alpha, len(means)), strict=True):
        metrics[f"kl/{name}"], metrics[f"kl/{name}_budget"] = mean.mean(), budgets[name]
        metrics[f"dual/alpha_{name}"] = part.mean()
    penalty = (stop_gradient(alpha) * kl).sum()
    return penalty, (alpha * (budget - stop_gradient(kl))).sum(), metrics
