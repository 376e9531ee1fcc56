"""The particle search, on tasks small enough to know what it must find."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from stoix_like.envs.suites.probe import Detour, Probe

from stoix_like.core.settings import parse
from stoix_like.core.simulator import Simulator
from stoix_like.networks.distributions import Categorical, SquashedGaussian
from stoix_like.search.base import Root, simulator_recurrent_fn
from stoix_like.search.smc import SearchConfig, effective_sample_size, smc_policy
from tests.support import KEY, Trainer, simulator, small

EVERY_STEP = {"resample_period": 1}
ALWAYS_BY_ESS = {"resampling": "ess", "ess_threshold": 1.0}


def search(sim, values, logits=None, temperature=1.0, noise=0.0, key=KEY, **settings):
    """From the task's start. `values` and `logits` are tables by state."""

    def prediction_fn(obs):
        state = obs.agent_view[..., 0].astype(int)
        preference = (
            jnp.zeros(obs.action_mask.shape) if logits is None else jnp.array(logits)[state]
        )
        value = jnp.array(values, float).at[state].get(mode="fill", fill_value=jnp.nan)
        return Categorical.from_logits(preference, obs.action_mask), value

    @jax.jit
    def run(key):
        state, first = sim.reset(key)
        policy, value = prediction_fn(first.observation)
        root = Root(policy.with_noise(key, noise, 0.3), value, state)
        model, config = simulator_recurrent_fn(sim, prediction_fn), parse(SearchConfig, settings)
        return smc_policy(root, model, key, config=config, temperature=temperature)

    return jax.tree.map(np.asarray, run(key))


def weight_on_zero(found):
    return found.weights[found.actions == 0].sum(dtype=np.float64)


@pytest.mark.parametrize(
    ("values", "settings"),
    [
        ([0, 0], {"search_depth": 2}),
        ([2, -2], {"search_depth": 2, **EVERY_STEP}),
        ([-1, 2], {"search_depth": 5, "resample_period": 2}),
        ([0.5, -1], {"search_depth": 3, **ALWAYS_BY_ESS}),
    ],
    ids=str,
)
def test_the_weights_depend_on_neither_the_critic_nor_the_resampling(values, settings):
    """Past the end of this task the table of values gives NaN, which must not get through."""
    found = search(simulator("probe/detour"), values, num_particles=65_536, **settings)
    assert weight_on_zero(found) == pytest.approx(0.606776, abs=0.01)


def test_a_search_of_one_step_trusts_the_critic():
    found = search(simulator("probe/detour"), [0.3, 1], search_depth=1)
    assert weight_on_zero(found) == pytest.approx(0.5, abs=1e-6)


@pytest.mark.parametrize("depth", [2, 7])
def test_an_advantage_is_the_total_reward_less_the_roots_value(depth):
    found = search(simulator("probe/detour"), [0.25, -2], search_depth=depth, resample_period=99)
    assert set(found.advantages[found.actions == 0]) == {-0.25, 1.75}
    assert set(found.advantages[found.actions == 1]) == {0.75}
    assert_allclose(found.weights, jax.nn.softmax(found.advantages), rtol=1e-5)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (EVERY_STEP, {-2.25, 0.75}),
        ({"resampling": "ess", "ess_threshold": 0.1}, {-0.25, 0.75, 1.75}),
    ],
    ids=str,
)
def test_advantages_stop_at_the_first_resampling(settings, expected):
    found = search(simulator("probe/detour"), [0.25, -2], search_depth=2, **settings)
    assert set(found.advantages) == expected


def test_a_time_limit_bootstraps_and_ends_the_particle():
    found = search(
        simulator("probe/counter"),
        [10, 20, 30, 40],
        search_depth=6,
        resample_period=9,
        search_gamma=0.9,
    )
    assert_allclose(found.advantages, 31.87 - 10, rtol=1e-5)


class Fork(Probe):
    """The first choice leads to state 1 or 2, where only choice 0 or only choice 1 is free."""

    name = "fork"

    def move(self, state, choice, key):
        wrong = (state > 0) & (choice != state - 1)
        return jnp.where(state == 0, 1 + choice, state), -100.0 * wrong, False


def test_a_resampled_particle_acts_as_its_ancestor_would():
    logits = [[0, 0], [99, 0], [0, 99]]
    found = search(
        Simulator(Fork()), [0, 0, 1], logits, num_particles=64, search_depth=2, **EVERY_STEP
    )
    assert 32 < (found.actions == 1).sum() < 64  # So some particles did change sides.
    assert_allclose(found.weights, 1 / 64, rtol=1e-5)  # A single -100 would show here.


def test_no_illegal_action_is_searched_at_any_depth_even_with_pure_noise():
    for seed in range(2):
        key = jax.random.PRNGKey(seed)
        found = search(simulator("probe/masked"), [0] * 4, noise=1.0, key=key, num_particles=256)
        assert 0 not in found.actions
        assert found.advantages.min() >= 0
        assert found.weights.sum() == pytest.approx(1)
        assert 1 < effective_sample_size(found.weights) < 256


def test_the_effective_sample_size():
    weights = jnp.array([[1, 0, 0, 0], [0.5, 0, 0.5, 0], [0.25] * 4])
    assert_allclose(effective_sample_size(weights), [1, 2, 4])


def test_root_noise_mixes_probabilities_and_follows_its_concentration():
    policy = Categorical.from_logits(jnp.array([0.0, 50, -50]), jnp.array([False, True, True]))
    with_noise = jax.jit(jax.vmap(lambda key: policy.with_noise(key, 0.4, 2.0)))
    noisy = with_noise(jax.random.split(KEY, 4000))
    probs = np.exp(noisy.log_probs)
    assert_allclose(probs.mean(0), [0, 0.8, 0.2], atol=0.01)
    assert_allclose(probs[:, 2].var(), 0.4**2 / 20, rtol=0.1)  # Beta(2, 2) has variance 1/20.


class Coin(Detour):
    def move(self, state, choice, key):
        return state + 1, jax.random.bernoulli(key), True


def test_particles_toss_their_own_coins():
    sim = Simulator(Coin())
    found = search(sim, [0, 0], num_particles=1000, search_depth=1)
    for action in (0, 1):
        assert found.advantages[found.actions == action].mean() == pytest.approx(0.5, abs=0.1)


def test_no_particle_foresees_the_real_coin():
    sim = Simulator(Coin())
    trainer = Trainer(small("spo", sim.spec, buffer_size=1024, warmup_steps=2000), sim)
    steps = trainer.run(32)[0].buffer_state.experience
    tossed = steps.advantages + steps.search_value[..., None]
    assert_allclose((tossed == steps.reward[..., None]).mean((0, 1)), 0.5, atol=0.07)


def test_the_simulator_is_given_squashed_actions():
    """Were they only clipped, every wide sample would give the whole torque."""
    sim = simulator("gymnax/pendulum")
    state, _ = jax.jit(sim.reset)(KEY)
    policy = SquashedGaussian(jnp.ones((8, 1)), jnp.ones((8, 1)))
    root = Root(jax.tree.map(lambda x: x[0], policy), 0.0, state)
    model = simulator_recurrent_fn(sim, lambda _: (policy, 0.0))
    config = SearchConfig(num_particles=8, search_depth=1)
    found = jax.jit(lambda: smc_policy(root, model, KEY, config=config, temperature=1.0))()
    rewards = jax.jit(jax.vmap(lambda u: sim.step(state, jnp.tanh(u), KEY)[1].reward))(
        found.actions
    )
    assert_allclose(found.advantages, rewards, rtol=1e-6)


def test_a_lone_pair_of_samples_can_teach_the_scale():
    policy = SquashedGaussian(jnp.zeros(1000), jnp.ones(1000))
    pairs = policy.stratified_sample(KEY, 2)
    assert_allclose([pairs.sum(), pairs.var(), np.abs(pairs).std()], [0, 1, 0.6], atol=0.1)


def test_the_greedy_action_has_the_most_weight_in_all():
    weights = jnp.array([0.4, 0.3, 0.3])
    discrete = Categorical.from_logits(jnp.zeros(3), jnp.ones(3, bool))
    assert discrete.weighted_mode(jnp.array([0, 2, 2]), weights) == 2
    continuous = SquashedGaussian(jnp.zeros(1), jnp.ones(1))
    assert_array_equal(continuous.weighted_mode(jnp.array([[5.0], [6], [7]]), weights), [5])
