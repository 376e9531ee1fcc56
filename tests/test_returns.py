"""Critic targets, against worked values and against rlax."""

import jax
import numpy as np
import pytest
import rlax
from numpy.testing import assert_allclose

from stoix_like.rl import returns

REWARD = np.float32([1, 2, 3, 4, 5])
NEXT_VALUE = np.float32([2, 10, 6, 6, 8])
TRUNCATED, TERMINATED = np.arange(5) == 1, np.arange(5) == 3


def n_step(reward, terminated, truncated, gamma, next_value, n):
    sums = jax.jit(returns.n_step, static_argnums=4)(reward, terminated, truncated, gamma, n)
    return sums.reward + sums.discount * next_value[sums.last]


def test_lambda_return():
    target = returns.lambda_returns(REWARD, TERMINATED, TRUNCATED, 0.5, NEXT_VALUE, 0.5)
    assert_allclose(target, [3.25, 7, 5.5, 4, 9])


@pytest.mark.parametrize("n", [1, 2, 3, 9])
def test_n_step(n):
    expected = [2, 7, 6, 4, 9] if n == 1 else [4.5, 7, 5, 4, 9]
    assert_allclose(n_step(REWARD, TERMINATED, TRUNCATED, 0.5, NEXT_VALUE, n), expected)


def test_retrace():
    trace, q = np.minimum(1, np.float32([1, 0.5, 2, 2, 1])), np.float32([0, 3, 1, 7, 2])
    target = returns.off_policy_returns(REWARD, TERMINATED, TRUNCATED, 0.5, NEXT_VALUE, trace, q)
    assert_allclose(target, [3, 7, 4.5, 4, 9])


@pytest.mark.parametrize("next_episode_pays", [1, -500])
def test_a_truncated_episode_bootstraps_from_its_own_end(next_episode_pays):
    reward = np.float32([1, 1, 1, next_episode_pays, next_episode_pays])
    steps = (reward, np.zeros(5, bool), np.arange(5) == 2, 0.9, np.float32([20, 30, 40, 20, 30]))
    assert_allclose(returns.lambda_returns(*steps, 1.0)[:3], [31.87, 34.3, 37], rtol=1e-6)
    assert_allclose(n_step(*steps, 5)[:3], [31.87, 34.3, 37], rtol=1e-6)


@pytest.mark.parametrize("seed", range(20))
def test_random_sequences_agree_with_rlax(seed):
    random = np.random.default_rng(seed)
    reward, next_value, q = random.normal(size=(3, 12)).astype(np.float32)
    trace, end = random.uniform(size=12).astype(np.float32), random.integers(6, size=12)
    steps = (reward, end == 0, end == 1, 0.9, next_value)
    discount, uncut = np.float32(0.9) * (end != 0), np.float32(end != 1)

    expected = rlax.lambda_returns(reward, discount, next_value, 0.7 * uncut)
    assert_allclose(returns.lambda_returns(*steps, 0.7), expected, atol=1e-5)
    expected = rlax.n_step_bootstrapped_returns(reward, discount, next_value, 4, uncut)
    assert_allclose(n_step(*steps, 4), expected, atol=1e-5)
    expected = rlax.general_off_policy_returns_from_q_and_v(
        q[1:], next_value, reward, discount, trace[1:] * uncut[:-1]
    )
    assert_allclose(returns.off_policy_returns(*steps, trace, q), expected, atol=1e-5)
