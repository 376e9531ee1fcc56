"""The E-step, the M-step's optima and the duals, against worked values and against rlax."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import rlax
from numpy.testing import assert_allclose
from scipy.optimize import brentq, minimize

from stoix_like.networks.distributions import Categorical, SquashedGaussian
from stoix_like.rl.duals import RAW_FLOOR, Duals, e_step, trust_region
from tests.support import KEY

HALVES = np.log(np.full((2, 1), 0.5, np.float32))
SCORES = np.array([[1.0], [0.0]], np.float32)


@jax.jit
def slope(eta, scores, log_prior, epsilon=0.1):
    return jax.grad(lambda eta: e_step(scores, log_prior, eta, epsilon)[1])(eta)


def best_temperature(scores, log_prior, epsilon=0.1):
    return brentq(lambda eta: slope(eta, scores, log_prior, epsilon), 1e-3, 1e5, xtol=1e-8)


def uniform_prior(scores):
    return np.full(scores.shape, -np.log(len(scores)), np.float32)


def categorical(logits):
    return Categorical.from_logits(jnp.asarray(logits), jnp.ones(np.shape(logits), bool))


def argmin(loss, start):
    both = jax.jit(jax.value_and_grad(loss))
    return minimize(lambda x: jax.tree.map(np.float64, both(x)), start, jac=True, tol=1e-9).x


def test_e_step_worked_example():
    weights, loss, metrics = e_step(SCORES, HALVES, 1.0, 0.1)
    assert_allclose(weights[:, 0], [0.731059, 0.268941], atol=1e-5)
    assert_allclose([metrics["kl/e_step"], loss], [0.110944, 0.720115], atol=1e-5)
    assert_allclose(slope(1.0, SCORES, HALVES), -0.010944, atol=1e-5)

    eta = best_temperature(SCORES, HALVES)
    weights, _, metrics = e_step(SCORES, HALVES, eta, 0.1)
    assert_allclose(
        [eta, weights[0, 0], metrics["kl/e_step"]], [1.059947, 0.719795, 0.1], atol=1e-5
    )


def test_e_step_ignores_a_constant_per_state_and_follows_the_scale():
    scores = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)
    prior, shifted = uniform_prior(scores), scores + np.float32([3, -7, 11])
    assert_allclose(e_step(shifted, prior, 0.7, 0.1)[0], e_step(scores, prior, 0.7, 0.1)[0], 1e-5)
    assert_allclose(slope(0.7, shifted, prior), slope(0.7, scores, prior), atol=1e-5)
    assert_allclose(
        best_temperature(40 * scores, prior), 40 * best_temperature(scores, prior), 1e-4
    )


def test_equal_scores_leave_the_prior():
    prior = np.float32([[0.2], [0.8]])
    assert_allclose(e_step(np.full((2, 1), 5.0), np.log(prior), 0.3, 0.1)[0], prior, atol=1e-6)


def test_huge_scores_are_finite_at_the_lowest_temperature():
    def loss(duals):
        weights, loss, _ = e_step(1e4 * SCORES, HALVES, duals.temperature, 0.1)
        return loss, weights

    floor = Duals(jnp.full(1, -99.0), jnp.zeros(1)).floored()
    (value, weights), grads = jax.value_and_grad(loss, has_aux=True)(floor)
    assert floor.log_temperature == RAW_FLOOR
    assert_allclose(weights[:, 0], [1, 0])
    assert_allclose(value, 1e4)
    assert_allclose(grads.log_temperature, (0.1 - np.log(2)) * jax.nn.sigmoid(RAW_FLOOR), 1e-4)


def test_e_step_on_a_slope_moves_a_gaussian_by_its_budget():
    mean, scale, gain, epsilon = 0.5, 2.0, -3.0, 0.1
    actions, prior = SquashedGaussian(jnp.full(1, mean), jnp.full(1, scale)).candidates(
        KEY, 200_000
    )
    scores = gain * actions[:, 0]
    eta = best_temperature(scores, prior, epsilon)
    weights = e_step(scores, prior, eta, epsilon)[0]
    assert_allclose(eta, abs(gain) * scale / np.sqrt(2 * epsilon), rtol=0.01)
    assert_allclose(weights @ actions[:, 0] - mean, -scale * np.sqrt(2 * epsilon), rtol=0.01)


@pytest.mark.parametrize("scale", [1, 1000])
def test_a_learnt_temperature_brings_the_kl_to_its_budget(scale):
    scores = scale * np.random.default_rng(1).normal(size=(8, 16)).astype(np.float32)
    adam, duals = optax.adam(0.03), Duals.initial(0.3, 1.0, 1)

    def step(carry, _):
        def loss(duals):
            return e_step(scores, uniform_prior(scores), duals.temperature, 0.1)[1:]

        grads, metrics = jax.grad(loss, has_aux=True)(carry[0])
        change, state = adam.update(grads, carry[1])
        return (optax.apply_updates(carry[0], change), state), metrics["kl/e_step"]

    # A raw dual moves by about one learning rate a step: the reason for normalising values.
    kls = jax.lax.scan(step, (duals, adam.init(duals)), length=1000 + 300 * scale)[1]
    assert kls[0] > 0.5
    assert_allclose(kls[-1], 0.1, rtol=0.05)


def test_raw_duals_are_not_logarithms():
    duals = Duals(jnp.array([0.5]), jnp.array([3.0, 10.0]))
    assert_allclose([duals.temperature, *duals.alpha], [0.974, 3.049, 10.0], atol=1e-3)
    start = Duals.initial(0.01, 500.0, 2)
    assert_allclose([start.temperature, *start.alpha], [0.01, 500, 500], rtol=1e-5)


def m_step_loss(policy, old, actions, weights, alpha):
    fit = -(weights * policy.decoupled_log_prob(actions, old)).sum()
    budgets = dict.fromkeys(("policy", "mean", "scale"), 0.01)
    return fit + trust_region(policy.kl_from(old), jnp.asarray(alpha), budgets)[0]


def test_categorical_optimum():
    before, weights, alpha = np.float32([0.5, 0.3, 0.2]), np.float32([0.1, 0.2, 0.7]), 1.5
    old = categorical(np.log(before))
    logits = argmin(
        lambda x: m_step_loss(categorical(x), old, jnp.arange(3), weights, [alpha]), np.zeros(3)
    )
    assert_allclose(jax.nn.softmax(logits), (weights + alpha * before) / (1 + alpha), atol=2e-4)


def test_gaussian_optimum():
    actions, weights = np.float32([-1, 0.5, 2]), np.float32([0.2, 0.3, 0.5])
    old, alphas = SquashedGaussian(jnp.array([0.2]), jnp.array([0.8])), [0.5, 2.0]

    def loss(x):
        policy = SquashedGaussian(x[:1], jnp.exp(x[1:]))
        return m_step_loss(policy, old, actions[:, None], weights, alphas)

    mean, log_scale = argmin(loss, np.zeros(2))
    variance = (weights @ (actions - 0.2) ** 2 + 2.0 * 0.8**2) / 3.0
    assert_allclose(
        [mean, np.exp(2 * log_scale)], [(weights @ actions + 0.1) / 1.5, variance], 1e-3
    )


def test_decoupled_kls():
    old, new = (
        SquashedGaussian(jnp.array([m]), jnp.array([s])) for m, s in ((0.0, 1.0), (0.5, 2.0))
    )
    kls = new.kl_from(old)
    assert_allclose([kls["mean"][0], kls["scale"][0]], [0.125, 0.318147], atol=1e-5)


def test_alpha_follows_budget_less_kl():
    kls = {"mean": jnp.array([[0.1, 0.3], [0.3, 0.5]]), "scale": jnp.array([[0.0, 0.02]] * 2)}
    budgets = {"mean": 0.25, "scale": 0.01}
    grads = jax.grad(lambda alpha: trust_region(kls, alpha, budgets)[1])(jnp.ones(4))
    assert_allclose(grads, [0.05, -0.15, 0.01, -0.01], atol=1e-6)


def test_joint_training_brings_a_binding_kl_to_its_budget():
    old, weights = categorical(np.zeros(3, np.float32)), np.float32([0.9, 0.05, 0.05])
    adam, start = optax.adam(0.01), (jnp.zeros(3), Duals.initial(1.0, 1.0, 1))

    def loss(logits, duals):
        policy = categorical(logits)
        penalty, alpha_loss, metrics = trust_region(
            policy.kl_from(old), duals.alpha, {"policy": 0.05}
        )
        return -(weights * policy.log_probs).sum() + penalty + alpha_loss, metrics["kl/policy"]

    def step(carry, _):
        grads, kl = jax.grad(loss, (0, 1), has_aux=True)(*carry[0])
        change, state = adam.update(grads, carry[1])
        return (optax.apply_updates(carry[0], change), state), kl

    kls = jax.lax.scan(step, (start, adam.init(start)), length=4000)[1]
    assert kls.max() > 0.1
    assert_allclose(kls[-1], 0.05, rtol=0.02)


@functools.partial(jax.jit, static_argnums=2)
def rlax_e_step(scores, eta, epsilon):
    penalty = rlax.LagrangePenalty(alpha=eta, epsilon=epsilon)
    loss, weights, _ = rlax.mpo_compute_weights_and_temperature_loss(
        scores, penalty, lambda x: x, 0
    )
    return loss.mean(), weights


@pytest.mark.parametrize("seed", range(3))
def test_sampled_e_step_agrees_with_rlax(seed):
    random = np.random.default_rng(seed)
    scores, eta = random.normal(size=(6, 4)).astype(np.float32), jnp.float32(random.uniform(0.2, 3))
    (expected, expected_weights), expected_slope = jax.value_and_grad(
        rlax_e_step, argnums=1, has_aux=True
    )(scores, eta, 0.1)
    weights, loss, _ = e_step(scores, uniform_prior(scores), eta, 0.1)
    assert_allclose(weights, expected_weights, atol=1e-5)
    assert_allclose(loss, expected, atol=1e-5)
    assert_allclose(slope(eta, scores, uniform_prior(scores)), expected_slope, atol=1e-5)


def test_exact_e_step_agrees_with_rlax_on_repeated_samples():
    scores = np.float32([[0.3], [-1.2]])
    expected, repeated = rlax_e_step(scores[[0, 1, 1, 1]], jnp.float32(0.6), 0.1)
    weights, loss, _ = e_step(scores, np.log([[0.25], [0.75]]), 0.6, 0.1)
    assert_allclose(weights[:, 0], [repeated[0, 0], repeated[1:].sum()], atol=1e-5)
    assert_allclose(loss, expected, atol=1e-5)
