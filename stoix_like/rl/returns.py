"""Critic targets over windows of steps, which may cross episode ends. Time is the first axis.

Termination ends the bootstrap. Truncation bootstraps from the true successor. Either cuts the sum.
"""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array


class NStep(NamedTuple):
    """The target is `reward + discount * value(successor of step last)`."""

    reward: Array
    discount: Array
    last: Array


def n_step(
    reward: Array, terminated: Array, truncated: Array, gamma: Array | float, n: int
) -> NStep:
    """Up to `n` discounted rewards from every step, and fewer where an episode or the window ends.

    No value is needed here, so the critic is run on the bootstrap states alone.
    """
    chex.assert_equal_shape([reward, terminated, truncated])
    length = len(reward)
    start = jax.lax.broadcasted_iota(jnp.int32, reward.shape, 0)
    goes_on = ~(terminated | truncated) & (start < length - 1)
    discount = gamma * ~terminated
    result = NStep(reward, discount, start)
    summing = goes_on
    for ahead in range(1, min(n, length)):
        step = NStep(
            result.reward + result.discount * jnp.roll(reward, -ahead, 0),
            result.discount * jnp.roll(discount, -ahead, 0),
            start + ahead,
        )
        result = NStep(*(jnp.where(summing, *pair) for pair in zip(step, result, strict=True)))
        summing &= jnp.roll(goes_on, -ahead, 0)
    return result


def lambda_returns(
    reward: Array,
    terminated: Array,
    truncated: Array,
    gamma: Array | float,
    next_value: Array,
    decay: Array | float,
) -> Array:
    """Less V(s_t), these are the generalised advantage estimates."""
    trace, baseline = jnp.full_like(reward, decay), jnp.roll(next_value, 1, 0)
    return traced_returns(reward, terminated, truncated, gamma, next_value, trace, baseline)


def traced_returns(
    reward: Array,
    terminated: Array,
    truncated: Array,
    gamma: Array | float,
    next_value: Array,
    trace: Array,
    baseline: Array,
) -> Array:
    """G_t = r_t + d_t (next_value_t + trace_{t+1} (G_{t+1} - baseline_{t+1})).

    Retrace has trace = lambda min(1, importance ratio) and baseline = Q(s_t, a_t).
    """
    chex.assert_equal_shape([reward, terminated, truncated, next_value, trace, baseline])

    def step_back(correction: Array, step: tuple[Array, ...]) -> tuple[Array, Array]:
        reward, discount, ended, next_value, trace, baseline = step
        target = reward + discount * (next_value + jnp.where(ended, 0, correction))
        return trace * (target - baseline), target

    steps = (reward, gamma * ~terminated, terminated | truncated, next_value, trace, baseline)
    return jax.lax.scan(step_back, jnp.zeros_like(reward[0]), steps, reverse=True)[1]
