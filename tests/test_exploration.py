"""Held noise, the entropy's floor, and waiting for a first reward."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from stoix_like.core.collectives import AXIS
from stoix_like.core.held_noise import held_key
from stoix_like.rl.duals import entropy_penalty
from stoix_like.rl.off_policy import Step
from stoix_like.rl.params import RECENT_STEPS
from stoix_like.rl.replay import Replay, ReplayConfig
from tests.support import KEY, Trainer, assert_same_bits, simulator, small_mpo


@functools.cache
def noise(longest):
    """[episodes, steps]"""

    def draw(episode_key, step):
        return jax.random.normal(held_key(episode_key, step, longest))

    both = jax.vmap(jax.vmap(draw, (None, 0)), (0, None))
    return np.asarray(jax.jit(both)(jax.random.split(KEY, 2000), jnp.arange(40)))


def test_held_noise_is_standard_normal_at_every_step_and_independent_between_episodes():
    assert_allclose(noise(16).mean(0), 0, atol=0.08)
    assert_allclose(noise(16).std(0), 1, atol=0.06)
    assert abs((noise(16)[1:] * noise(16)[:-1]).mean()) < 0.03


@pytest.mark.parametrize("lag", [1, 2, 5, 12, 16])
def test_each_length_of_hold_has_an_equal_share_of_the_time(lag):
    expected = np.mean([max(1 - lag / length, 0) for length in (1, 2, 4, 8, 16)])
    assert (noise(16)[:, lag:] == noise(16)[:, :-lag]).mean() == pytest.approx(expected, abs=0.015)


@pytest.mark.parametrize(
    ("task", "continuous"),
    [
        pytest.param("probe/endless", False, marks=pytest.mark.slow),
        ("gymnasium/tests.tasks:walk", True),
    ],
)
def test_both_runtimes_hold_the_noise_across_rollouts(task, continuous):
    sim = simulator(task, continuous=continuous)
    settings = {"rollout_length": 2, "warmup_steps": 10_000, "updates": 1}
    system = small_mpo(sim.spec, num_envs=16, noise_hold=8, **settings)
    steps = Trainer(system, sim).run(30)[0].buffer_state.experience
    action, goes_on = np.squeeze(steps.action[:, :60]), steps.obs.step_count[:, 2:60:2] > 0
    repeated = (action[:, 2::2] == action[:, 1:-1:2])[goes_on].mean()  # The policy is untrained.
    held = np.mean([1 - 1 / length for length in (1, 2, 4, 8)])
    assert repeated == pytest.approx(held if continuous else held + (1 - held) / 2, abs=0.08)
    assert len(np.unique(action, axis=0)) == 16


@pytest.mark.parametrize("reward", [0.0, 1.0])
def test_noise_is_held_only_while_rewards_are_rare(reward):
    sim = simulator("probe/forever", continuous=True, reward_scale=reward)
    system = small_mpo(sim.spec, noise_hold=8, hold_below=0.05, warmup_steps=10_000, updates=1)
    state, _ = Trainer(system, sim).run(4)
    action = np.squeeze(state.buffer_state.experience.action)[:, : 4 * system.config.rollout_length]
    repeated = (np.diff(action) == 0).mean()
    assert repeated == 0 if reward else repeated > 0.2


def test_the_entropys_floor_rises_with_the_share_of_steps_that_have_no_reward():
    spec = simulator("probe/forever", continuous=True).spec
    system = small_mpo(spec, entropy_floor=-0.5, sparse_entropy=1.0)
    params = jax.eval_shape(system.init, KEY).params
    assert params.rewarded_share is not None
    params = params._replace(rewarded_share=jnp.float32(1))
    assert system._entropy_floor(params) == -0.5
    rewards = jnp.tile(jnp.array([0, 0, 0, -2.0]), (1, RECENT_STEPS // 2, 1))
    floor = jax.vmap(lambda x: system._entropy_floor(params.with_rewarded_share(x)), axis_name=AXIS)
    assert floor(rewards) == pytest.approx(-0.5 + 0.75 / 2)


@pytest.mark.parametrize(("entropy", "rises"), [(-0.7, True), (-0.3, False)])
def test_the_entropys_weight_rises_below_the_floor_and_is_a_bonus(entropy, rises):
    by_entropy, by_weight = jax.grad(lambda *x: entropy_penalty(*x, -0.5)[0], (0, 1))(entropy, 0.01)
    assert by_entropy == pytest.approx(-0.01)
    assert 0.01 * by_weight == pytest.approx(-0.2 if rises else 0.2)


@pytest.mark.parametrize("reward", [0.0, pytest.param(-1.0, marks=pytest.mark.slow)])
def test_nothing_is_learnt_before_the_first_reward(reward):
    sim = simulator("probe/forever", reward_scale=reward)
    trainer = Trainer(small_mpo(sim.spec, await_reward=True, updates=1), sim)
    (early, _), (late, _) = trainer.run(1), trainer.run(6)
    assert (late.opt_states.gradient_steps > 0) == bool(reward)
    if not reward:
        assert_same_bits(late.params.dual_params, early.params.dual_params)


def test_the_warm_up_is_counted_from_the_first_reward():
    replay = Replay(ReplayConfig(buffer_size=64, warmup_steps=12, rollout_length=4), num_envs=1)
    state, warm = replay.init(Step(*[None] * 3, np.float32(0), *[None] * 3)), []
    for rollout in range(6):
        rewards = np.float32([[0], [0], [rollout == 2], [0]])
        state = replay.add(state, Step(*[None] * 3, rewards, *[None] * 3))
        warm.append(bool(replay.is_warm_since_a_reward(state)))
    assert warm == [False] * 4 + [True] * 2
