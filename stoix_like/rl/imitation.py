"""Staying near recorded actions: their likelihood, weighted by their advantage.

Wang et al. 2020, "Critic Regularized Regression", in its exponential form.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from stoix_like.core.collectives import device_mean
from stoix_like.core.records import Metrics
from stoix_like.core.settings import setting
from stoix_like.core.system import SystemConfig

MAX_WEIGHT = 20.0
MAX_SQUASHED = 0.995  # An action at a bound has no finite value before the squashing.


@dataclass(frozen=True)
class ImitationConfig(SystemConfig):
    imitation_weight: float = setting(
        1.0, "With a dataset: weight of its actions' likelihood.", least=0
    )
    advantage_weight: float = setting(
        1.0, "How much the better of those are favoured. 0 is behaviour cloning.", least=0
    )


def unsquashed(action: Array) -> Array:
    return jnp.arctanh(jnp.clip(action, -MAX_SQUASHED, MAX_SQUASHED))


def imitate(log_prob: Array, advantage: Array, config: ImitationConfig) -> tuple[Array, Metrics]:
    """Advantages are measured against their root mean square, so their units do not matter."""
    size = jnp.sqrt(device_mean((advantage**2).mean())) + 1e-8
    exponent = jnp.minimum(config.advantage_weight * advantage / size, jnp.log(MAX_WEIGHT))
    weights = jax.lax.stop_gradient(jnp.exp(exponent))
    loss = -(weights * log_prob).mean()
    metrics = {"loss/imitation": loss, "imitation/weight": weights.mean()}
    return config.imitation_weight * loss, metrics
