"""Staying near recorded actions: their likelihood, weighted by their advantage.

Wang et al. 2020, "Critic Regularized Regression", in its exponential form.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from stoix_like.core.collectives import device_mean
from stoix_like.core.settings import setting
from stoix_like.core.system import SystemConfig
from stoix_like.core.types import Metrics

MAX_WEIGHT = 20.0
MAX_SQUASHED = 0.995  # An action at a bound has no finite value before the squashing.


@dataclass(frozen=True)
class ImitationConfig(SystemConfig):
    """The settings of `imitation_loss`, which applies only with a dataset."""

    imitation_weight: float = setting(
        1.0, "Weight of the loss that imitates a dataset's actions.", least=0
    )
    advantage_weight: float = setting(
        1.0, "How strongly imitation favours advantageous actions. 0 is behaviour cloning.", least=0
    )


def unsquash(action: Array) -> Array:
    """arctanh(action), for recorded actions of any shape in [-1, 1]."""
    return jnp.arctanh(jnp.clip(action, -MAX_SQUASHED, MAX_SQUASHED))


def imitation_loss(
    log_prob: Array, advantage: Array, config: ImitationConfig
) -> tuple[Array, Metrics]:
    """-E[min(exp(beta A / rms(A)), 20) log pi(a | s)], times `config.imitation_weight`.

    Dividing by the root mean square over all devices makes the advantages' units irrelevant.

    Args:
        log_prob: [...] of the recorded actions under the online policy.
        advantage: [...] of those actions.
        config: Its `advantage_weight` is beta.
    """
    size = jnp.sqrt(device_mean((advantage**2).mean())) + 1e-8
    exponent = jnp.minimum(config.advantage_weight * advantage / size, jnp.log(MAX_WEIGHT))
    weights = jax.lax.stop_gradient(jnp.exp(exponent))
    loss = -(weights * log_prob).mean()
    metrics = {"loss/imitation": loss, "imitation/weight": weights.mean()}
    return config.imitation_weight * loss, metrics
