"""The preconditioner: what it gains on Adam, and that it is Adam where there is nothing to gain."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.testing import assert_allclose

from stoix_like.rl import soap


def descend(scaler, loss, weights, steps, rate=0.03):
    def step(carry, share):
        weights, state = carry
        change, state = scaler.update(jax.grad(loss)(weights), state)
        return (jax.tree.map(lambda w, x: w - rate * share * x, weights, change), state), None

    return jax.lax.scan(step, (weights, scaler.init(weights)), jnp.linspace(1, 0, steps))[0]


def regression(seed):
    """Least squares on inputs whose variances, along oblique axes, differ 100-fold."""
    random = np.random.default_rng(seed)
    axes = np.linalg.qr(random.normal(size=(6, 6)))[0]
    inputs = jnp.asarray(random.normal(size=(64, 6)) * np.logspace(0, -1, 6) @ axes, jnp.float32)
    return inputs, jnp.asarray(random.normal(size=(6, 8)), jnp.float32)


def fit(scaler, inputs, truth, steps):
    return descend(scaler, lambda w: ((inputs @ (w - truth)) ** 2).mean(), 0 * truth, steps)


def test_it_finds_the_weights_along_weak_directions_sooner_than_adam():
    inputs, truth = regression(0)
    found, state = fit(soap.scale_by_soap(), inputs, truth, 1500)
    by_adam, _ = fit(optax.scale_by_adam(), inputs, truth, 1500)
    assert np.abs(found - truth).mean() < 0.2 * np.abs(by_adam - truth).mean()
    assert_allclose(state.basis @ state.inverse, np.eye(6), atol=1e-5)
    rotated = state.basis @ state.covariance @ state.inverse
    assert np.abs(rotated - np.diag(np.diag(rotated))).max() < 0.1 * rotated.max()


def test_vectors_convolutions_and_huge_kernels_get_adams_steps(monkeypatch):
    monkeypatch.setattr(soap, "MAX_INPUTS", 4)
    weights = {"bias": jnp.arange(3.0), "conv": jnp.ones((2, 2, 1, 3)), "huge": jnp.eye(5)}

    def loss(weights):
        return sum((jnp.cumsum(x) ** 2).sum() for x in weights.values())

    ours, adams = (
        descend(x, loss, weights, 9)[0] for x in (soap.scale_by_soap(), optax.scale_by_adam())
    )
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-6), ours, adams)


def test_a_kernel_without_gradient_stays_as_it_is():
    found, state = descend(soap.scale_by_soap(), lambda w: 0 * w.sum(), jnp.ones((3, 2)), 9)
    assert_allclose(found, 1)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(state))


def test_a_population_steps_as_its_members_do_and_refreshes_only_when_it_is_due():
    def member(inputs, truth):
        return fit(soap.scale_by_soap(), inputs, truth, steps=6)[0]

    problems = jax.tree.map(lambda *x: jnp.stack(x), regression(0), regression(1))
    assert_allclose(jax.vmap(member)(*problems)[1], member(*regression(1)), atol=2e-3)

    scaler, grads = soap.scale_by_soap(), jnp.ones((2, 3, 3))
    program = jax.jit(jax.vmap(scaler.update)).lower(grads, jax.vmap(scaler.init)(grads))
    text = program.as_text()  # A loop whose end differed between members would reduce with `or`.
    assert (text.count("stablehlo.while"), "applies stablehlo.or" in text) == (2, False)
