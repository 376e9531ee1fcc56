"""The parts of the continuous preset's critic: its layers, heads, units, trace and replay."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from stoix_like.core.types import Observation, Rollout
from stoix_like.networks import cpu_kernels, layers
from stoix_like.networks.actor_critic import QFunction
from stoix_like.networks.statistics import RunningStatistics
from stoix_like.platform.placement import REPLICATED, SHARDED
from stoix_like.rl.critics import CategoricalCritic, Target, Units
from stoix_like.rl.off_policy import Step
from stoix_like.rl.q_critic import roughness
from stoix_like.rl.replay import Replay, ReplayConfig
from stoix_like.rl.reward_scale import RewardScale, discounted_sums
from tests.support import KEY, on_devices, random_params, simulator, small_mpo

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def test_the_hand_written_gradients_of_a_unit_layer_are_jaxs_own():
    def plain(x, kernel, gain, bias):
        y = x @ kernel
        return y / jnp.sqrt((y**2).mean(-1, keepdims=True) + 1e-6) * gain + bias

    def ours(x, kernel, gain, bias):
        return cpu_kernels.rms_norm(cpu_kernels.row_product(x, kernel, "float32"), gain, bias)

    inputs, weights = (normal(2, 3, 4), normal(4, 5), normal(5), normal(5)), normal(2, 3, 5)
    got, expected = (
        jax.value_and_grad(lambda *x, f=f: (f(*x) * weights).sum(), (0, 1, 2, 3))(*inputs)
        for f in (ours, plain)
    )
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-4), got, expected)


def test_only_unit_kernels_are_scaled_to_length_one():
    weights = {"layer": {layers.UNIT_KERNEL: normal(4, 3), "kernel": normal(4, 3)}}
    scaled = layers.with_unit_kernels(weights)["layer"]
    assert_allclose(np.linalg.norm(scaled[layers.UNIT_KERNEL], axis=0), 1, rtol=1e-5)
    assert_array_equal(scaled["kernel"], weights["layer"]["kernel"])


@pytest.mark.parametrize("atoms", [1, 5])
def test_heads_are_joined_by_their_lowest_value_or_their_mean(atoms):
    critic, outputs = CategoricalCritic(5, (-1, 3), "categorical"), normal(3, 20, atoms)
    value = critic.mean if atoms > 1 else lambda x: x[..., 0]
    heads = [lambda _, x=x: x for x in outputs]
    for lowest, join in ((True, np.min), (jnp.bool(True), np.min), (jnp.bool(False), np.mean)):
        assert_allclose(value(QFunction(heads, lowest)(None)), join(value(outputs), 0), atol=1e-5)


def test_popart_keeps_the_values_of_every_head():
    spec = simulator("gymnax/pendulum").spec
    system = small_mpo(spec, network={"q_heads": 2})
    stats = RunningStatistics(*np.float32([5, 1, 4]))
    before = random_params(system, RANDOM)._replace(value_stats=stats)
    after = on_devices(lambda x: x.with_returns(jnp.array([30.0, 50.0]), 0.5))(before)
    obs = Observation(normal(4, 3), None, np.zeros(4, np.int32))

    def values(params):
        heads = system.forward(params, params.ac_params, obs)[1].heads
        return [params.units.to_value(head(jnp.zeros((4, 1)))) for head in heads]

    assert after.units.shift > 10
    assert_allclose(values(after), values(before), atol=1e-4)


def test_the_scattered_projection_is_the_plain_one():
    critic = CategoricalCritic(7, (-2, 4), "categorical")
    atoms = np.concatenate([3 * normal(2, 3, 5), np.broadcast_to([-2.0, 4.0], (2, 3, 2))], -1)
    target = Target(jnp.asarray(atoms), jax.nn.softmax(normal(2, 3, 7)))
    assert_allclose(critic._scattered(target), critic._projected(target), atol=1e-6)


def test_discounted_sums_carry_over_and_restart_with_an_episode():
    obs = Observation(None, None, np.array([[7], [8], [0], [1]]))
    rollout = Rollout(obs, None, np.float32([[1], [2], [3], [4]]), *[None] * 4)
    assert_allclose(discounted_sums(jnp.array([4.0]), rollout, 0.5).ravel(), [3, 3.5, 3, 5.5])


@pytest.mark.parametrize(("outlier", "divisor"), [(1, 1), (-100, 20)])
def test_the_reward_scale_is_over_all_devices_and_has_no_shift(outlier, divisor):
    sums = np.float32([-1, 1] * 199 + [-1, outlier])
    scale = on_devices(lambda x: RewardScale.initial().updated(x), 4, SHARDED)(sums)
    assert_allclose(Units.of(scale), (0, divisor), rtol=1e-5)


def test_heavy_tails_leave_a_gaussian_alone_and_do_not_magnify_a_rare_event():
    batches = np.stack([3e12 * normal(50, 400), 7 * (RANDOM.random((50, 400)) < 0.005)], -1)

    def run(stats, batches):
        return jax.lax.scan(lambda stats, x: (stats.updated(x), None), stats, batches)[0]

    first, by_row = RunningStatistics.initial((2,)), jax.sharding.PartitionSpec(None, *SHARDED)
    stats = on_devices(run, 4, (REPLICATED, by_row))(first.with_tail(), np.float32(batches))
    assert_allclose(stats.deviation(0), [3e12, 7 / 3**0.5], rtol=0.03)
    assert_allclose(stats.like(first).deviation(0), stats.deviation(0))
    assert stats.like(first).tail is None


@pytest.mark.parametrize("added", [12, 57], ids=["filling", "wrapped"])
def test_recent_sequences_are_favoured_and_none_crosses_the_write_head(added):
    config = ReplayConfig(buffer_size=40, batch_size=40_000, sequence_length=3, recency=2.0)
    replay = Replay(config, 2)
    state = replay.init(jnp.int32(0))
    for first in range(0, added, 3):
        state = replay.add(state, first + jnp.arange(3)[:, None] + jnp.array([0, 1000]))
    drawn = np.asarray(on_devices(replay.sample)(state, KEY))
    assert (np.diff(drawn, axis=0) == 1).all()
    assert (drawn[0] >= 1000).mean() == pytest.approx(0.5, abs=0.02)
    starts, counts = np.unique(drawn[0] % 1000, return_counts=True)
    assert_array_equal(starts, np.arange(max(added - 20, 0), added - 2))
    expected = np.exp(2 * np.arange(len(starts)) / len(starts))
    assert_allclose(counts / counts.sum(), expected / expected.sum(), rtol=0.12)


def test_the_trace_goes_on_with_the_probability_of_its_clipped_ratio():
    spec, count = simulator("gymnax/reacher").spec, 20_000
    settings = {"returns": "trace", "n_step": 4, "gamma": 1, "retrace_lambda": 0.9}
    system = small_mpo(spec, trace_power=1.0, **settings)
    system._bootstrap = lambda _, obs, key: Target.certain(jnp.zeros(obs.step_count.shape))
    params, zeros = random_params(system, RANDOM), np.zeros((4, count), np.float32)
    obs = Observation(np.zeros((4, count, *spec.observations.shape)), None, np.int32(zeros))
    action = np.zeros((4, count, 2))
    own = system.forward(params, params.target_ac_params, obs)[0].log_prob(action)
    ratios = np.array([1e-9, 0.25, 100, 0.64])[:, None]  # The first action's does not count.
    steps = Step(obs, action, own - np.log(ratios), zeros + 1, zeros > 0, zeros > 0, obs)

    def lengths(steps):
        return np.int32(jax.jit(system.critic_target)(params, steps, KEY).mean()[0])

    reached = np.cumprod([1, 0.9 * 0.5, 0.9, 0.9 * 0.8])  # Square roots, for two dimensions.
    assert_allclose([(lengths(steps) > n).mean() for n in range(4)], reached, atol=0.015)
    assert lengths(steps._replace(done=np.broadcast_to(ratios == 0.25, (4, count)))).max() == 2
    assert lengths(steps._replace(log_prob=zeros + np.inf)).max() == 1  # As from a dataset.


@pytest.mark.parametrize("unit", [1e-20, 1e20])
@pytest.mark.parametrize(
    ("rewards", "ends", "expected"),
    [([0, 0], 0, 0), ([3, 3], 0, 0), ([3, 4], 0, 12.5**-0.5), ([3, 4], 1, 0), ([1, -1], 0, 1)],
)
def test_roughness_is_the_rewards_change_over_their_size(rewards, ends, expected, unit):
    done = np.array([[ends], [0]], bool)
    steps = Step(None, None, None, unit * np.float32(rewards)[:, None], done, done & False, None)
    assert roughness(steps) == pytest.approx(expected, abs=1e-6)
