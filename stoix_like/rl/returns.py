"""Critic targets over sequences of steps, which may cross the ends of episodes.

Time is the first axis. A termination ends the bootstrap, and a truncation bootstraps from the true
successor. Either cuts the sum. Below, d_t is gamma, or 0 where step t terminates.
"""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array

from stoix_like.core.accelerator import linear_recurrence, on_accelerator


class NStep(NamedTuple):
    """The target is `reward + discount * value(successor of step last)`."""

    reward: Array
    discount: Array
    last: Array


def n_step(
    reward: Array, terminated: Array, truncated: Array, gamma: Array | float, n: int
) -> NStep:
    """The parts of G_t = r_t + d_t r_{t+1} + ... + (d_t ... d_{t+n-1}) V(s_{t+n}), for every t.

    The sum is shorter where an episode or the sequence ends. No value is needed here, so the caller
    can run the critic on the bootstrap states alone.

    Args:
        reward: [T, ...].
        terminated: [T, ...] bool.
        truncated: [T, ...] bool.
        gamma: [] the discount.
        n: The most rewards in a sum.

    Returns:
        The summed rewards, the discount of the bootstrap and the index of the last step, [T, ...].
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
    """TD(lambda) targets: G_t = r_t + d_t ((1 - lambda) V(s_{t+1}) + lambda G_{t+1}).

    Here d_t is gamma, or 0 at a termination. At a truncation and at the last step the target is
    r_t + d_t V(s_{t+1}). Less V(s_t), these are the generalised advantage estimates.

    Args:
        reward: [T, ...], with time first.
        terminated: [T, ...] bool.
        truncated: [T, ...] bool.
        gamma: [] the discount.
        next_value: [T, ...] V of each step's true successor, before any reset.
        decay: [] lambda.

    Returns:
        The returns, [T, ...].
    """
    trace, baseline = jnp.full_like(reward, decay), jnp.roll(next_value, 1, 0)
    return off_policy_returns(reward, terminated, truncated, gamma, next_value, trace, baseline)


def off_policy_returns(
    reward: Array,
    terminated: Array,
    truncated: Array,
    gamma: Array | float,
    next_value: Array,
    trace: Array,
    baseline: Array,
) -> Array:
    """G_t = r_t + d_t (V(s_{t+1}) + c_{t+1} (G_{t+1} - b_{t+1})), the general traced return.

    Retrace (Munos et al. 2016) has c = lambda min(1, pi / mu) and b = Q(s, a).

    Args:
        reward: [T, ...].
        terminated: [T, ...] bool.
        truncated: [T, ...] bool.
        gamma: [] the discount.
        next_value: [T, ...] V of each step's true successor.
        trace: [T, ...] the coefficients c.
        baseline: [T, ...] b.

    Returns:
        The returns, [T, ...].
    """
    chex.assert_equal_shape([reward, terminated, truncated, next_value, trace, baseline])
    discount, ended = gamma * ~terminated, terminated | truncated
    if on_accelerator():
        passed = jnp.where(ended, 0, discount * jnp.roll(trace, -1, 0)).at[-1].set(0)
        taken = jnp.where(passed == 0, 0, passed * jnp.roll(baseline, -1, 0))
        return linear_recurrence(reward + discount * next_value - taken, passed)

    def step_back(correction: Array, step: tuple[Array, ...]) -> tuple[Array, Array]:
        """From c_{t+1} (G_{t+1} - b_{t+1}) [...] to the same for t, and G_t."""
        reward, discount, ended, next_value, trace, baseline = step
        target = reward + discount * (next_value + jnp.where(ended, 0, correction))
        return trace * (target - baseline), target

    steps = (reward, discount, ended, next_value, trace, baseline)
    return jax.lax.scan(step_back, jnp.zeros_like(reward[0]), steps, reverse=True)[1]
