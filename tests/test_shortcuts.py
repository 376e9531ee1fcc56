"""What stands in for JAX's own slower ways gives what they give."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.random import threefry2x32_p
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from stoix_like.core import sampling
from stoix_like.networks.cpu_kernels import dense_product
from stoix_like.platform import patches
from stoix_like.runtime.anakin import episodes, learner, resets
from tests.support import KEY, Trainer, simulator, small


@pytest.mark.parametrize("shape", [(20,), (3, 5, 20), (7, 4)])
def test_a_dense_layers_gradient_is_jaxs_own(shape):
    random = np.random.default_rng(0)
    x, kernel = random.normal(size=(2, *shape)), random.normal(size=(2, shape[-1], 6))

    def gradient(product):
        loss = jax.grad(lambda x, kernel: jnp.sin(product(x, kernel)).sum(), (0, 1))
        return jax.jit(jax.vmap(loss))(x, kernel)

    for ours, theirs in zip(gradient(dense_product), gradient(jnp.matmul), strict=True):
        assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.usefixtures("unrolled_threefry")
def test_unrolled_random_numbers_are_threefrys():
    """The expected words are Random123's known answers."""
    pi, ones = (0x13198A2E, 0x03707344, 0x243F6A88, 0x85A308D3), (0xFFFFFFFF,) * 4
    words = np.array([(0, 0, 0, 0), ones, pi], np.uint32).T
    with patches.for_a_run():
        program = jax.jit(lambda words: threefry2x32_p.bind(*words)).lower(words)
    expected = [(0x6B200159, 0x99BA4EFE), (0x1CB996FC, 0xBB002BE7), (0xC4923A9C, 0x483DF7A0)]
    assert_array_equal(np.transpose(program.compile()(words)), expected)
    assert "while" not in program.as_text()


def shuffles(count, size):
    orders = np.asarray(jax.jit(sampling.permutations, static_argnums=(1, 2))(KEY, count, size))
    assert (np.sort(orders) == np.arange(size)).all()
    return orders


def test_every_order_of_a_few_steps_is_as_likely():
    _, counts = np.unique(shuffles(24_000, 4), axis=0, return_counts=True)
    assert len(counts) == 24
    assert stats.chisquare(counts).pvalue > 0.001


@pytest.mark.parametrize("size", [1000, 4096])
def test_neighbouring_steps_land_independently(size):
    orders = shuffles(50, size)
    for gap in (1, 16):
        eighths = 8 * orders // size
        counts = np.bincount((8 * eighths[:, gap:] + eighths[:, :-gap]).ravel())
        assert stats.chisquare(counts).pvalue > 0.001
    assert abs(stats.pearsonr(orders.ravel(), np.tile(np.arange(size), 50))[0]) < 0.01
    assert (orders == np.arange(size)).sum() < 80  # One in each is expected.


def test_gamma_draws_follow_the_gamma_distribution():
    draw = jax.jit(lambda concentration: sampling.log_gamma(KEY, concentration, (20_000,)))
    for concentration in (0.03, 0.3, 1.0, 20.0):
        assert stats.kstest(draw(concentration), stats.loggamma(concentration).cdf).pvalue > 0.001
    assert np.isfinite(draw(1e-3)).all()


def test_resetting_only_the_ended_gives_what_resetting_all_does(monkeypatch):
    task, count = simulator("gymnax/cartpole"), resets.QUEUE_THRESHOLD + 3

    def play():
        def step(state, _):
            return episodes.step(task, state, jnp.zeros(count, jnp.int32))

        return jax.lax.scan(step, episodes.start(task, KEY, count)[0], length=25)

    queued = jax.jit(lambda: play())()
    monkeypatch.setattr(resets, "QUEUE_THRESHOLD", count + 1)
    at_once = jax.jit(lambda: play())()
    ends = queued[1].last.sum(1)
    assert ends.min() == 0
    assert ends.max() > 2 * count // resets.RESET_FRACTION
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-5), queued, at_once)


def test_searching_a_few_at_a_time_gives_what_searching_at_once_does(monkeypatch):
    task = simulator("gymnax/cartpole")
    runtime = Trainer(system := small("spo", task.spec, num_envs=5), task).runtime
    params, start = jax.jit(lambda: (system.init(KEY).params, episodes.start(task, KEY, 5)))()

    def step():
        inputs = (system, params, resets.on_demand(task), start, jax.random.split(KEY, 5))
        return jax.jit(lambda: runtime._step(*inputs))()

    at_once = step()
    monkeypatch.setattr(learner, "SEARCHES_AT_ONCE", 2)
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-5), step(), at_once)
