"""The searches that estimate values, on tasks small enough to know what they must find."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from envs.suites.probe import Probe
from stoix_like.cli.arguments import parse_options
from stoix_like.config import layers
from stoix_like.core.settings import parse
from stoix_like.core.simulator import Simulator
from stoix_like.networks.distributions import Categorical, MultiCategorical, SquashedGaussian
from stoix_like.search import halving
from stoix_like.search.base import RecurrentFnOutput, Root, SearchConfig, simulator_recurrent_fn
from stoix_like.search.gumbel import gumbel_policy
from stoix_like.search.halving import halving_policy
from stoix_like.search.smc import smc_policy
from systems.spo import SPO
from tests.support import KEY, run_status, simulator

SEARCHES = {
    "smc": functools.partial(smc_policy, temperature=0.5),
    "halving": functools.partial(halving_policy, temperature=0.5),
    "gumbel": gumbel_policy,
}


def search(name, sim, values, keys=1, **settings):
    """From the task's start with a uniform policy, for each key. `values` is a table by state."""

    def prediction_fn(obs):
        state = obs.agent_view[..., 0].astype(int)
        value = jnp.array(values, float).at[state].get(mode="fill", fill_value=jnp.nan)
        return Categorical.from_logits(jnp.zeros(obs.action_mask.shape), obs.action_mask), value

    def run(key):
        state, first = sim.reset(key)
        root, model = (
            Root(*prediction_fn(first.observation), state),
            simulator_recurrent_fn(sim, prediction_fn),
        )
        return SEARCHES[name](root, model, key, config=parse(SearchConfig, settings))

    return jax.device_get(jax.jit(jax.vmap(run))(jax.random.split(KEY, keys)))


class Gamble(Probe):
    """Choice 0 pays 1. Choice 1 pays 5 one time in ten, which shows only a step later."""

    name = "gamble"

    def move(self, state, choice, key):
        prize = jnp.where(state == 1, 1.0, 5.0 * jax.random.bernoulli(key, 0.1))
        return jnp.where(state == 0, 1 + choice, state), prize * (state > 0), state > 0


def test_a_gamble_with_a_higher_best_and_a_lower_mean_is_passed_over():
    def weight_on_safe(name, **settings):
        sizes = {"num_particles": 256, "search_depth": 2, **settings}
        found = search(name, Simulator(Gamble()), [0, 0, 0], keys=32, **sizes)
        return (found.weights * (found.actions == 0)).sum(1)

    assert weight_on_safe("smc").mean() < 0.1
    assert weight_on_safe("halving", scenarios=64).mean() > 0.6
    assert (weight_on_safe("halving", scenarios=1) > 0.5).mean() > 0.75  # Luck is never picked out.


@pytest.mark.parametrize("name", ["halving", "gumbel"])
def test_the_detour_is_found_and_nothing_past_its_end_gets_through(name):
    found = search(name, simulator("probe/detour"), [0, 0], num_particles=4, search_depth=5)
    assert found.weights[0, 0] > 0.7
    assert 1.3 < found.value[0] <= 2


@pytest.mark.parametrize("name", ["halving", "gumbel"])
def test_an_illegal_action_has_no_weight_and_is_never_played(name):
    found = search(name, simulator("probe/masked"), [0] * 4, keys=8, num_particles=4)
    assert not found.weights[:, 0].any()
    assert found.advantages.min() >= 0
    assert_allclose(found.weights.sum(1), 1, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "expected"), [("halving", (19 + 26.2 + 4 * 31.87) / 6), ("gumbel", None)]
)
def test_a_time_limit_bootstraps(name, expected):
    sizes = {"num_particles": 2, "search_depth": 6, "search_gamma": 0.9}
    (value,) = search(name, simulator("probe/counter"), [10, 20, 30, 40], **sizes).value
    assert value == pytest.approx(expected, rel=1e-5) if expected else 19 < value < 31.87


def in_a_made_up_world(name, prior, **settings):
    """Its rewards, values and policies are fixed, uneven functions of the actions so far."""

    def world(keys, actions, states):
        states = 0.7 * states + actions.reshape(len(states), -1).sum(-1) + 1
        policy = prior(jnp.sin(states[:, None] * jnp.arange(1, 7)))
        return RecurrentFnOutput(jnp.cos(3 * states), states > 9, policy, jnp.sin(states)), states

    root = Root(prior(jnp.cos(jnp.arange(6.0))), jnp.float32(0.2), jnp.float32(0))
    config = parse(
        SearchConfig, {"num_particles": 4, "search_depth": 3, "search_gamma": 0.9} | settings
    )
    return jax.device_get(jax.jit(lambda: SEARCHES[name](root, world, KEY, config=config))())


def categorical(logits):
    return Categorical.from_logits(logits, jnp.ones(logits.shape, bool))


GOLDEN = {
    "smc": ([1, 1, 1, 1], [0.2608, 0.3446, 0.0501, 0.3446]),
    "halving": ([0, 1, 2, 3, 4, 5], [0.0109, 0.2098, 0.0185, 0.0104, 0.0014, 0.7490]),
    "gumbel": ([0, 1, 2, 3, 4, 5], [0.0693, 0.8629, 0.0071, 0.0229, 0.0012, 0.0367]),
}


@pytest.mark.parametrize("name", SEARCHES)
def test_golden_outputs(name):
    found = in_a_made_up_world(name, categorical, resample_period=1)
    assert found.actions.tolist() == GOLDEN[name][0]
    assert_allclose(found.weights, GOLDEN[name][1], atol=1e-4)


def test_first_actions_that_lead_to_one_state_keep_their_prior():
    def world(keys, actions, steps):
        """Every action but the first is paid by its number."""
        policy, never = categorical(jnp.zeros((2, 2))), jnp.zeros(2, bool)
        return RecurrentFnOutput(1.0 * actions * steps, never, policy, jnp.zeros(2)), steps + 1

    root = Root(categorical(jnp.arange(2.0)), jnp.float32(0), jnp.int32(0))
    config = parse(SearchConfig, {"num_particles": 2, "search_depth": 6})
    found = jax.jit(lambda: SEARCHES["halving"](root, world, KEY, config=config))()
    assert_allclose(found.weights, jax.nn.softmax(jnp.arange(2.0)), atol=1e-6)


def test_a_hopeful_critic_gives_no_weight_to_actions_that_were_not_tried():
    def world(keys, actions, states):
        nothing = jnp.zeros(2)
        return RecurrentFnOutput(
            -1.0 * actions, nothing > 0, categorical(jnp.zeros((2, 4))), nothing
        ), states

    root = Root(categorical(-5 * jnp.arange(4.0)), jnp.float32(1), jnp.int32(0))
    config = parse(SearchConfig, {"num_particles": 2, "search_depth": 1})
    found = halving_policy(root, world, KEY, config=config, temperature=1e-3, greedy=True)
    assert found.weights[0] > 0.99


def test_parents_are_drawn_by_their_weights():
    weights = jnp.array([[0, 0.2, 0, 0.8], [0.5, 0.5, 0, 0], [0, 0, 1, 0], [0.1, 0.2, 0.3, 0.4]])
    drawn = jax.jit(jax.vmap(halving._drawn, (0, None)))(jax.random.split(KEY, 4000), weights)
    shares = np.eye(4)[drawn].mean(0)
    assert_allclose(shares, weights, atol=0.03)
    assert not shares[weights == 0].any()


@pytest.mark.parametrize(
    "prior",
    [
        lambda x: SquashedGaussian(x[..., :1], 1 + 0 * x[..., :1]),
        lambda x: MultiCategorical(categorical(x.reshape(*x.shape[:-1], 2, 3))),
    ],
    ids=["continuous", "several choices"],
)
def test_drawn_actions_are_weighted_by_their_values(prior):
    found = in_a_made_up_world("halving", prior, num_particles=8, search_depth=1)
    played = prior(jnp.zeros(6)).squash(found.actions).sum(-1) + 1
    values = np.cos(3 * played) + 0.9 * np.sin(played)
    assert_allclose(found.weights, jax.nn.softmax(values / 0.5), atol=1e-5)


@pytest.mark.parametrize(
    ("words", "told"),
    [
        ("env=gymnax/pendulum system.search=gumbel", "needs one discrete choice"),
        ("env=gymnax/acrobot system.search=halving system.scenarios=3", "multiple of"),
    ],
)
def test_refusals(words, told, capsys):
    assert run_status("spo", *words.split()) == 2
    assert told in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "chosen"),
    [
        ("env=gymnax/cartpole", "smc"),
        ("env=gymnax/breakout", "halving"),
        ("env=gymnax/breakout system.resample_period=2", "smc"),
        ("env=gymnax/freeway system.resampling=ess", "smc"),
        ("env=jumanji/Maze-v0", "halving"),
        ("env=jumanji/Maze-v0 system.ess_threshold=0.3", "smc"),
    ],
)
def test_a_preset_chooses_the_search_that_reads_the_typed_keys(words, chosen):
    assert layers.resolve_settings(SPO, parse_options(words.split())).system.search == chosen
