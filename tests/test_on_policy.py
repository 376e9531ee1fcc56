"""V-MPO's and PPO's losses, and the batches that they are given."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rlax
from numpy.testing import assert_allclose

from stoix_like.core.encoding import view_shape
from stoix_like.core.types import Observation, Rollout
from stoix_like.platform.placement import REPLICATED, SHARDED
from stoix_like.rl import on_policy
from stoix_like.rl.duals import trust_region
from stoix_like.rl.on_policy import Batch
from stoix_like.rl.optimiser import gradients
from systems.vmpo import top_half
from tests.support import KEY, Trainer, on_devices, random_params, simulator, small

CASES = pytest.mark.parametrize("continuous", [False, True], ids=["discrete", "continuous"])
assert_close = functools.partial(
    jax.tree.map, functools.partial(assert_allclose, rtol=1e-4, atol=1e-5)
)


@functools.cache
def case(name, continuous, **settings):
    """Eight steps, taken by another policy. The better half lies on the first two of 4 devices."""
    spec = simulator("gymnax/reacher" if continuous else "gymnax/acrobot").spec
    system, random = small(name, spec, **settings), np.random.default_rng(0)
    params = random_params(system, random)
    other = jax.tree.map(
        lambda x, y: x + (0.2 if continuous else 1) * y, params, random_params(system, random)
    )
    view = 0.3 * random.normal(size=(8, *spec.observations.shape)).astype(np.float32)
    obs = Observation(view, None if continuous else np.ones((8, 3), bool), np.zeros(8, np.int32))
    old, _ = system.network.bind(other.ac_params)(obs)
    action = old.sample(KEY)
    extras = (action, old if name == "vmpo" else old.log_prob(action))
    advantage, target = np.float32([3, 2, 1.5, 1, 0.5, -1, -2, -4]), np.arange(8, dtype=np.float32)
    return system, params, Batch(obs, extras, advantage, target)


def test_top_half_worked_example():
    weights, loss, _ = on_devices(lambda x: top_half(x, 1.0, 0.1))(jnp.array([2.0, 1, 0, -1]))
    assert_allclose(weights / 4, [0.731059, 0.268941, 0, 0], atol=1e-5)
    assert_allclose(loss, 1.720115, atol=1e-5)
    kl = {"policy": jnp.array([[0.1], [0.2], [0.3], [0.4]])}
    penalty, alpha_loss, _ = trust_region(kl, jnp.array([2.0]), {"policy": 0.01})
    policy_loss = -(weights * jnp.array([-1, -2, -3, -4])).mean()
    assert_allclose(loss + policy_loss + penalty + alpha_loss, 3.009056, atol=1e-5)


def test_top_half_keeps_ties_and_negative_advantages():
    weights, *_ = on_devices(lambda x: top_half(x, 1e6, 0.1))(jnp.array([-2.0, -1, -2, -3]))
    assert_allclose(weights / 4, [1 / 3, 1 / 3, 1 / 3, 0], atol=1e-5)


def test_vmpos_policy_loss_agrees_with_rlax():
    system, params, batch = case("vmpo", False, critic_weight=0.0, entropy_weight=0.0)
    config, (action, old) = system.config, batch.extras

    def by_rlax(weights, duals):
        policy, _ = system.network.bind(weights)(batch.obs)
        kl = (jnp.exp(old.log_probs) * (old.log_probs - policy.log_probs)).sum(-1)
        constraint = (kl, rlax.LagrangePenalty(duals.alpha[0], config.epsilon_policy, False))
        temperature = rlax.LagrangePenalty(duals.temperature, config.epsilon)
        log_prob = policy.log_probs[np.arange(8), action]
        return rlax.vmpo_loss(log_prob, batch.advantage, temperature, [constraint], lambda x: x)[
            0
        ].mean()

    both = (lambda *args: system.loss(batch, *args)[0], by_rlax)
    arguments = (params.ac_params, params.dual_params)
    assert_close(*(on_devices(jax.value_and_grad(loss, (0, 1)))(*arguments) for loss in both))


@CASES
def test_ppos_loss_agrees_with_rlax(continuous):
    system, params, batch = case("ppo", continuous, critic_weight=0.5, entropy_weight=0.1)
    action, old_log_prob = batch.extras

    def by_rlax(weights):
        policy, value = system.network.bind(weights)(batch.obs)
        ratio = jnp.exp(policy.log_prob(action) - old_log_prob)
        clipped = rlax.clipped_surrogate_pg_loss(ratio, batch.advantage, 0.2)
        return (
            clipped + 0.5 * rlax.l2_loss(value, batch.target).mean() - 0.1 * policy.entropy().mean()
        )

    both = (lambda weights: system.loss(batch, weights, None)[0], by_rlax)
    assert_close(*(jax.jit(jax.value_and_grad(loss))(params.ac_params) for loss in both))
    assert 0 < jax.jit(system.loss)(batch, params.ac_params, None)[1]["policy/clipped"] < 1


@pytest.mark.parametrize(("name", "continuous"), [("vmpo", True), ("ppo", False)])
def test_raw_gradients_are_equal_on_one_and_four_devices(name, continuous):
    system, params, batch = case(name, continuous)

    def raw(params, batch):
        return gradients(functools.partial(system.loss, batch), params)[0]

    assert_close(*(on_devices(raw, n, (REPLICATED, SHARDED))(params, batch) for n in (1, 4)))
    assert on_devices(raw, 4).lower(params, batch).as_text().count("all_reduce") == 1


def test_advantages_bootstrap_at_a_time_limit_and_are_standardised_over_all_devices():
    """Four environments of the counter task, V(o) = 10 (o + 1), and rewards that differ."""
    spec = simulator("probe/counter").spec
    network = {"torso": [], "critic_head": []}
    system = small("ppo", spec, network=network, gamma=0.9, gae_lambda=1.0)
    params = random_params(system, np.random.default_rng(0))
    layer = {"kernel": jnp.full((1, 1), 10.0), "bias": jnp.full(1, 10.0)}
    params.ac_params["params"]["critic_head"]["Dense_0"] = layer
    count = np.tile([[0], [1], [2], [0]], 4)
    obs, next_obs = (
        Observation(np.float32(x)[..., None], np.ones((4, 4, 2), bool), x)
        for x in (count, count + 1)
    )
    reward = np.float32([[1] * 4] * 3 + [[0, 10, 20, 30]])
    rollout = Rollout(obs, None, reward, count < 0, count == 2, next_obs, None)

    def batch_of(rollout):
        return system._advantages(params, rollout)[1]

    first = on_devices(batch_of, 4, jax.P(None, "data"))(rollout)
    targets = np.float32([[31.87] * 4, [34.3] * 4, [37] * 4, [18, 28, 38, 48]])
    errors = targets - 10 * (count + 1)
    assert_allclose(first.target, targets[:, 0], rtol=1e-5)
    assert_allclose(first.advantage, ((errors - errors.mean()) / errors.std())[:, 0], rtol=1e-4)


@pytest.mark.parametrize("steps", [12, 10, 3])
def test_every_pass_covers_every_step_in_an_order_of_its_own(steps):
    passes = np.asarray(on_policy.minibatch_indices(KEY, steps, epochs=5, minibatches=4)).reshape(
        5, -1
    )
    assert all(set(order) == set(range(steps)) for order in passes)
    assert steps <= passes.shape[1] < steps + 4
    assert len(np.unique(passes, axis=0)) > 1


def test_vmpos_target_is_refreshed_between_rollouts():
    sim = simulator("probe/detour")
    trainer = Trainer(small("vmpo", sim.spec, target_period=2), sim)
    for rollouts in (1, 2, 3, 4):
        online, target, *_ = trainer.run(rollouts)[0].params
        heads = (
            weights["params"]["action_head"]["Dense_0"]["bias"] for weights in (online, target)
        )
        assert np.array_equal(*heads) == (rollouts % 2 == 0)


@CASES
def test_a_batch_that_is_taken_in_pieces_gives_the_same_outputs_and_gradient(
    continuous, monkeypatch
):
    spec, random = simulator("probe/detour", continuous=continuous).spec, np.random.default_rng(0)
    system, views = small("vmpo", spec), random.normal(size=(3, 7, *view_shape(spec)))
    weights = random_params(system, random).ac_params
    legal = None if continuous else random.random((3, 7, spec.actions.size)) < 0.8
    obs = Observation(views.astype(np.float32), legal, np.zeros((3, 7), np.int32))

    def measured():
        def loss(weights):
            policy, value = system.apply_network(weights, obs)
            return (policy.entropy() * value).sum(), (policy, value)

        traced = jax.jit(jax.grad(loss, has_aux=True)).trace(weights)
        return "scan" in str(traced.jaxpr), traced.lower().compile()(weights)

    loops, whole = measured()
    monkeypatch.setattr(on_policy, "MAX_WHOLE", 20)
    monkeypatch.setattr(on_policy, "PIECE", 4)
    loops_now, in_pieces = measured()
    assert (loops, loops_now) == (False, True)
    assert_close(in_pieces, whole)
