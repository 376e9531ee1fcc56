"""MPO's loss and targets on fixed batches: their values, and where their gradients go."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rlax
from numpy.testing import assert_allclose

from stoix_like.core.system import Mode
from stoix_like.core.types import Observation
from stoix_like.networks.distributions import Categorical, SquashedGaussian
from stoix_like.platform.placement import REPLICATED, SHARDED, replicated
from stoix_like.rl.critics import Target
from stoix_like.rl.duals import Duals, e_step, gradient_e_step
from stoix_like.rl.off_policy import Sample
from stoix_like.rl.optimiser import Optimiser, gradients
from systems.mpo import Batch, Step
from tests.support import (
    KEY,
    assert_same_bits,
    is_zero,
    mesh,
    on_devices,
    random_params,
    simulator,
    small_mpo,
)

BOTH = pytest.mark.parametrize("continuous", [False, True], ids=["discrete", "continuous"])


@functools.cache
def case(continuous, **settings):
    """A system, with random parameters and eight steps. Action 0 is illegal in all of them."""
    spec = simulator("gymnax/reacher" if continuous else "gymnax/acrobot").spec
    system, random = small_mpo(spec, **settings), np.random.default_rng(0)

    def noise(*shape):
        return random.normal(size=shape).astype(np.float32)

    params = random_params(system, random)
    mask = None if continuous else np.tile([False, True, True], (8, 1))
    obs = Observation(noise(8, *spec.observations.shape), mask, np.zeros(8, np.int32))
    action = noise(8, 2) if continuous else random.integers(1, 3, 8)
    batch = Step(obs, action, noise(8), noise(8), np.zeros(8, bool), np.zeros(8, bool), obs)
    return system, params, batch, Target.certain(noise(8))


def loss_of(system, params, batch, target):
    return system.loss(Batch(params, batch, target, KEY), params.ac_params, params.dual_params)


def with_output(weights, head, change):
    """`weights`, with `change` applied to the last layer of one head."""
    weights = jax.tree.map(np.array, weights)
    change(weights["params"][head]["Dense_0"])
    return weights


@pytest.mark.parametrize("per_dimension", [True, False])
def test_the_whole_policy_loss_agrees_with_rlax(per_dimension):
    system, params, batch, target = case(
        True, per_dimension=per_dimension, critic_weight=0.0, exploration=0.0
    )
    config, duals = system.config, params.dual_params

    def by_rlax(weights, duals):
        policy, _ = system.forward(params, weights, batch.obs)
        old, old_q = system.forward(params, params.target_ac_params, batch.obs)
        actions, _ = old.candidates(KEY, config.num_samples)
        log_density = jax.scipy.stats.norm.logpdf
        log_probs = log_density(actions, policy.mean, old.scale)
        log_probs += log_density(actions, old.mean, policy.scale)
        kls = [
            (policy.mean - old.mean) ** 2 / (2 * old.scale**2),
            jnp.log(policy.scale / old.scale) + old.scale**2 / (2 * policy.scale**2) - 0.5,
        ]
        budgets = (config.epsilon_mean, config.epsilon_scale)
        constraints = [
            (
                kl if per_dimension else kl.sum(-1),
                rlax.LagrangePenalty(alpha, budget, per_dimension),
            )
            for kl, alpha, budget in zip(kls, jnp.split(duals.alpha, 2), budgets, strict=True)
        ]
        temperature = rlax.LagrangePenalty(duals.temperature, config.epsilon)
        scores = old_q(actions)[..., 0]
        return rlax.mpo_loss(log_probs.sum(-1), scores, temperature, constraints, lambda x: x)[
            0
        ].mean()

    def ours(weights, duals):
        return system.loss(Batch(params, batch, target, KEY), weights, duals)[0]

    got, expected = (
        jax.jit(jax.value_and_grad(loss, (0, 1)))(params.ac_params, duals)
        for loss in (ours, by_rlax)
    )
    jax.tree.map(functools.partial(assert_allclose, rtol=1e-4, atol=1e-4), got, expected)


@BOTH
def test_each_loss_reaches_only_its_own_parameters(continuous):
    system, params, batch, target = case(continuous, critic_weight=0.0)

    def parts(params, target):
        total, metrics = loss_of(system, params, batch, target)
        dual_losses = metrics["loss/temperature"] + metrics["loss/alpha"]
        return {
            "duals": dual_losses,
            "policy": total - dual_losses,
            "critic": metrics["loss/critic"],
        }

    grads = jax.jit(jax.jacrev(parts, (0, 1)))(params, target)
    for of_params, of_target in grads.values():
        assert is_zero((of_params.target_ac_params, of_target))
    duals, policy, critic = (grads[name][0] for name in ("duals", "policy", "critic"))
    assert is_zero(duals.ac_params)
    assert all(np.all(leaf) for leaf in jax.tree.leaves(duals.dual_params))
    assert is_zero((policy.dual_params, policy.ac_params["params"]["critic_head"]))
    assert not is_zero(policy.ac_params["params"]["shared_torso"])
    assert is_zero((critic.dual_params, critic.ac_params["params"]["action_head"]))
    assert not is_zero(critic.ac_params["params"]["shared_torso"])


def test_the_gradient_form_is_the_sampled_one_where_q_is_linear():
    slope, temperature = jnp.array([0.3, -0.1]), 0.5
    prior = SquashedGaussian(jnp.zeros(2), jnp.array([0.5, 2.0]))
    actions, log_prior = prior.candidates(KEY, 20_000)

    def sampled(temperature):
        weights, loss, _ = e_step(actions @ slope, log_prior, temperature, 0.1)
        return loss, weights @ actions / prior.scale

    def by_gradient(temperature):
        move, loss, _ = gradient_e_step(prior.scale * slope, temperature, 0.1)
        return loss, move

    got, expected = (
        jax.value_and_grad(x, has_aux=True)(temperature) for x in (by_gradient, sampled)
    )
    jax.tree.map(functools.partial(assert_allclose, atol=6e-3), got, expected)


def test_the_gradient_form_moves_the_policy_up_the_online_critic_and_leaves_that_alone():
    settings = {"e_step_form": "gradient", "scoring_critic": "online", "critic_weight": 0.0}
    system, params, batch, target = case(True, **settings)

    def policy_loss(weights):
        return system.loss(Batch(params, batch, target, KEY), weights, params.dual_params)[1]

    def value(weights):
        action = system.forward(params, weights, batch.obs)[0].sample(KEY)
        return system.forward(params, params.ac_params, batch.obs)[1](action).mean()

    got = jax.jit(jax.grad(lambda x: policy_loss(x)["loss/policy"]))(params.ac_params)
    expected = jax.jit(jax.grad(lambda x: -value(x) / params.dual_params.temperature))
    close = functools.partial(assert_allclose, atol=1e-5)
    jax.tree.map(close, got, expected(params.ac_params))
    assert is_zero(got["params"]["critic_head"])
    assert not is_zero(got["params"]["action_head"])


def test_an_illegal_action_changes_no_loss_gradient_or_bootstrap():
    system, params, batch, target = case(False)

    @jax.jit
    def everything(params):
        loss = functools.partial(loss_of, system, batch=batch, target=target)
        return jax.value_and_grad(loss, has_aux=True)(params), system._bootstrap(
            params, batch.obs, KEY
        )

    def with_action(action, value):
        def spoil(weights):
            for head in ("action_head", "critic_head"):
                weights = with_output(weights, head, lambda layer: layer["bias"].put(action, value))
            return weights

        return params._replace(
            ac_params=spoil(params.ac_params), target_ac_params=spoil(params.target_ac_params)
        )

    reference = everything(params)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(reference))
    for value in (1e30, -1e30):
        assert_same_bits(everything(with_action(0, value)), reference)
    assert everything(with_action(1, 3.0))[0][0][0] != reference[0][0][0]


def test_a_state_with_no_legal_action_is_treated_as_all_legal():
    policy = Categorical.from_logits(jnp.log(jnp.array([0.25, 0.75])), jnp.zeros(2, bool))
    assert_allclose(jnp.exp(policy.candidates(KEY, 1)[1]), [0.25, 0.75], rtol=1e-6)


@pytest.mark.parametrize(("mean", "spread"), [(20.0, 0.0), (0.0, 10.0)])
def test_extreme_gaussians_stay_in_bounds_and_finite(mean, spread):
    system, params, batch, target = case(True)
    bias = [mean, -mean, spread, spread]
    weights = with_output(params.ac_params, "action_head", lambda x: x["bias"].put(range(4), bias))
    params = params._replace(ac_params=weights, target_ac_params=weights)

    loss = jax.value_and_grad(lambda params: loss_of(system, params, batch, target), has_aux=True)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(jax.jit(loss)(params)))
    played, (stored, log_prob) = system.act(params, batch.obs, KEY, Mode(training=True), None)
    assert np.abs(stored).max() > 5
    assert np.abs(played).max() <= 1
    assert np.isfinite(log_prob).all()
    _, q = system.forward(params, weights, batch.obs)
    assert_allclose(q(jnp.full((8, 2), 30.0)), q(jnp.full((8, 2), 3000.0)))


def test_raw_gradients_are_equal_on_one_and_four_devices():
    system, params, batch, target = case(False)

    def raw(params, batch, target):
        return gradients(functools.partial(system.loss, Batch(params, batch, target, KEY)), params)[
            0
        ]

    plain = jax.jit(jax.grad(lambda params: loss_of(system, params, batch, target)[0]))(params)
    for devices in (1, 4):
        got = on_devices(raw, devices, (REPLICATED, SHARDED, SHARDED))(params, batch, target)
        expected = (plain.ac_params, plain.dual_params)
        jax.tree.map(functools.partial(assert_allclose, rtol=1e-4, atol=1e-6), got, expected)


def test_retrace_weights_later_steps_by_their_clipped_importance():
    system, params, batch, _ = case(False, returns="retrace", n_step=2, retrace_lambda=0.8)
    sequence = jax.tree.map(lambda x: x.reshape(2, 4, *x.shape[1:]), batch)
    policy, q = system.forward(params, params.target_ac_params, sequence.obs)
    sequence = sequence._replace(
        log_prob=policy.log_prob(sequence.action) - np.log([0.25, 0.5, 1, 9])
    )
    bootstrap = jax.jit(system._bootstrap)(params, sequence.next_obs, KEY)
    one_step = sequence.reward + 0.99 * bootstrap.mean()
    error = one_step[1] - q(sequence.action)[1, :, 0]
    expected = one_step[0] + 0.99 * 0.8 * np.array([0.25, 0.5, 1, 1]) * error
    target = jax.jit(system._retrace_target)(params, sequence, KEY)
    assert_allclose(target.mean()[0], expected, atol=1e-5)


@pytest.mark.parametrize(("tau", "period"), [(0.25, 1), (1.0, 3)])
def test_the_target_follows_after_the_optimiser_step(tau, period):
    system, _, batch, _ = case(False, tau=tau, target_period=period, normalise_values=False)
    agent = jax.jit(system.init)(KEY)
    steps = jax.tree.map(lambda x: np.stack([x] * 4, 1), batch)
    buffer = jax.jit(system.replay.add)(agent.buffer_state, steps)
    optimiser = Optimiser(system.config)

    @on_devices
    def update(buffer, state):
        sample = Sample(system.replay.sample(buffer, KEY), None, 0, False)
        return system._update(optimiser, *state, sample, jax.random.split(KEY))

    state, buffer = jax.device_put((agent[:2], buffer), replicated(mesh()))  # Or it compiles twice.
    assert_same_bits(state[0].ac_params, state[0].target_ac_params)
    for step in (1, 2, 3, 4):
        before = state[0].target_ac_params
        *state, _ = update(buffer, tuple(state))
        share = tau * (step % period == 0)
        for new, old, online in zip(
            *map(jax.tree.leaves, (state[0].target_ac_params, before, state[0].ac_params)),
            strict=True,
        ):
            assert_allclose(new, old + share * (online - old), atol=1e-7)
    bias = [w["params"]["critic_head"]["Dense_0"]["bias"] for w in state[0][:2]]
    assert np.abs(bias[0] - bias[1]).max() > 1e-4


@pytest.mark.parametrize(("anneal", "expected"), [(False, 0.01), (True, 0.0025)])
def test_the_network_and_the_duals_have_their_own_rates(anneal, expected):
    system, params, *_ = case(False, anneal=anneal, learning_rate=0.01, dual_learning_rate=0.5)
    params = params._replace(
        ac_params={"w": jnp.zeros(1)}, dual_params=Duals(*jnp.array([[0.0], [-17.9]]))
    )
    optimiser = Optimiser(system.config, progress=0.75)

    def loss(weights, duals):
        return 1e9 * weights["w"].sum() + sum(jax.tree.leaves(duals)).sum(), {}

    after, *_ = on_devices(lambda p: optimiser.step(loss, p, optimiser.init(p)))(params)
    assert_allclose(after.ac_params["w"], [-expected], rtol=1e-4)
    assert_allclose(after.dual_params[:2], [[-0.5], [-18]], rtol=1e-4)
