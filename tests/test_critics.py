"""Distributional encodings, running statistics, and the change of a critic's units."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rlax
from numpy.testing import assert_allclose

from stoix_like.networks.statistics import Normaliser, RunningStatistics
from stoix_like.platform.placement import SHARDED
from stoix_like.rl.critics import CategoricalCritic, Target, Units
from tests.support import KEY, observation, on_devices, simulator, small_mpo


def test_projection():
    critic = CategoricalCritic(3, (0, 2), "categorical")
    target = Target(0.5 + 0.5 * critic.atoms, jnp.array([0.2, 0.5, 0.3]))
    assert_allclose(critic.encode(target), [0.1, 0.75, 0.15], atol=1e-6)


def test_hl_gauss():
    encoded = CategoricalCritic(4, (0.5, 3.5), "hl_gauss").encode(Target.certain(jnp.array(1.5)))
    assert_allclose(encoded, [0.235194, 0.506761, 0.235194, 0.022851], atol=1e-5)


def test_hl_gauss_clips_a_target_far_outside_the_support():
    encode = CategoricalCritic(4, (0.5, 3.5), "hl_gauss").encode
    assert_allclose(*(encode(Target.certain(jnp.array(value))) for value in (1e6, 3.5)))


@pytest.mark.parametrize("seed", range(3))
def test_encodings_agree_with_rlax(seed):
    random, critic = np.random.default_rng(seed), CategoricalCritic(11, (-2, 3), "categorical")
    probs = random.dirichlet(np.ones(11)).astype(np.float32)
    target = Target(random.normal(scale=2) + 0.9 * critic.atoms, probs)
    projected = jax.jit(rlax.categorical_l2_project)(*target, critic.atoms)
    assert_allclose(critic.encode(target), projected, atol=1e-5)
    two_hot = CategoricalCritic(11, (-2, 3), "two_hot").encode(target)
    by_rlax = jax.jit(rlax.transform_to_2hot, static_argnums=(1, 2, 3))
    assert_allclose(two_hot, by_rlax(target.mean(), -2, 3, 11), atol=1e-4)


def test_statistics_do_not_drift_and_are_the_same_on_one_and_four_devices():
    batches = np.random.default_rng(0).normal(1000, 2, (64, 1000)).astype(np.float32)
    batches[:16] += 0.1  # Or a variance taken on each device alone would pass too.

    def take_in(batches):
        return jax.lax.scan(
            lambda m, x: (m.updated(x), None), RunningStatistics.initial(), batches.T
        )[0]

    one, four = (on_devices(take_in, devices, SHARDED)(batches) for devices in (1, 4))
    assert_allclose(np.sqrt(one.variance), 2, rtol=0.01)
    assert_allclose([one.mean, one.variance], [batches.mean(), batches.var()], rtol=1e-3)
    assert_allclose(four[:3], one[:3], rtol=1e-4)


@pytest.mark.parametrize(("scale", "shift"), [(1e-4, 0), (1e4, 0), (1, 1000)])
def test_normalised_observations_have_no_units(scale, shift):
    views = shift + scale * np.float32([[-1], [1]])
    stats = on_devices(RunningStatistics.initial((1,)).updated)(views)
    obs = observation(simulator("probe/counter").spec, shift + 2 * scale)
    assert_allclose(Normaliser.of(stats)(obs).agent_view, [2], rtol=1e-3)


def test_a_constant_observation_is_normalised_to_zero():
    stats = on_devices(RunningStatistics.initial((1,)).updated)(
        np.full((7, 1), 123.456, np.float32)
    )
    obs = observation(simulator("probe/counter").spec, 123.456)
    assert_allclose(Normaliser.of(stats)(obs).agent_view, [0], atol=0.05)


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize(("critic", "tolerance"), [("scalar", 1e-4), ("categorical", 0.05)])
def test_new_units_keep_the_values_of_the_critic_and_of_its_target(continuous, critic, tolerance):
    """Atoms that move can only interpolate their logits. Here they are 0.4 apart."""
    spec = simulator("probe/counter", continuous=continuous).spec
    system = small_mpo(spec, critic=critic)
    params = jax.jit(system.init)(KEY).params

    def trained(weights, seed):
        """With a last layer that gives some number, or a bell well inside the support."""
        layer, random = weights["params"]["critic_head"]["Dense_0"], np.random.default_rng(seed)
        atoms = np.resize(getattr(system.critic, "atoms", 1.0), layer["bias"].shape)
        kernel = random.normal(0, 0.2, (len(layer["kernel"]), 1)) * atoms
        head = {
            **weights["params"]["critic_head"],
            "Dense_0": {"kernel": kernel, "bias": -(atoms**2)},
        }
        return {"params": {**weights["params"], "critic_head": head}}

    params = params._replace(
        ac_params=trained(params.ac_params, 0),
        target_ac_params=trained(params.ac_params, 1),
        value_stats=RunningStatistics(jnp.float32(9), jnp.float32(3), jnp.float32(4)),
    )

    @jax.jit
    def values(params):
        action = jnp.ones(1) if continuous else jnp.int32(1)
        both = (params.ac_params, params.target_ac_params)
        outputs = [system.forward(params, w, observation(spec, 5.0))[1](action) for w in both]
        return params.units.to_value(system.critic.mean(jnp.stack(outputs)))

    moved = on_devices(lambda p: p.with_returns(jnp.array([4.0, 12.0]), 0.1, system.critic))(params)
    assert moved.units.shift > 3.4
    assert Units.of(moved.value_stats).scale > 2.5
    assert abs(values(params)[0] - values(params)[1]) > 0.1
    assert_allclose(values(moved), values(params), atol=tolerance)
