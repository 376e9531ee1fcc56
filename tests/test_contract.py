"""What every system promises, with both action types and on both runtimes."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from stoix_like.config.catalogue import SYSTEMS, find_system
from stoix_like.core.simulator import WorldModel
from stoix_like.core.system import Mode
from tests import support
from tests.support import KEY, Trainer, assert_same_bits, observation, saved_state, simulator

EVERY = pytest.mark.parametrize("name", SYSTEMS)
ANAKIN, SEBULBA = "probe/", "gymnasium/tests.tasks:"
ACTIONS = ("discrete", "continuous")
STEPS = 10_000  # The length of `Trainer`'s annealing.


def cases(*quick):
    """Each system on each runtime with each action type. Those not named are in the slow tier."""
    every = [
        pytest.param(
            *case,
            marks=() if case in quick else pytest.mark.slow,
            id=f"{case[0]}-{'anakin' if case[1] == ANAKIN else 'sebulba'}-{ACTIONS[case[2]]}",
        )
        for case in itertools.product(SYSTEMS, (ANAKIN, SEBULBA), (False, True))
        if case[:2] != ("spo", SEBULBA)
    ]
    return pytest.mark.parametrize(("name", "suite", "continuous"), every)


@functools.cache
def trainer(name, task, continuous=False, env=()):
    sim = simulator(task, continuous=continuous, **dict(env))
    # As in their presets. Without it, every ReLU of a small V critic can die on these two states.
    network = {"layer_norm": name in ("vmpo", "ppo")}
    settings = {"gamma": 0.9, "learning_rate": 3e-3, "anneal": True}
    return Trainer(support.small(name, sim.spec, network=network, **settings), sim)


def trained(trainer):
    return trainer.run(STEPS // trainer.runtime.steps_per_iteration)[0].params


def value(trainer, params, view):
    """V, or else Q of the greedy action."""
    obs = trainer.system.network.normalise(
        observation(trainer.simulator.spec, view), params.observation_stats
    )
    policy, critic = trainer.system.network.bind(params.ac_params)(obs)
    return params.units.to_value(critic(policy.mode())[0] if callable(critic) else critic)


@cases(("mpo", ANAKIN, True), ("ppo", SEBULBA, False))
def test_truncation_is_bootstrapped(name, suite, continuous):
    forever = trainer(name, f"{suite}forever", continuous)
    params = trained(forever)
    assert_allclose([value(forever, params, view) for view in (0, 1)], [9, 10], atol=0.05)


def assert_solves_the_detour(name, suite, continuous, reward, scale, shift):
    units = {"reward_scale": reward, "observation_scale": scale, "observation_shift": shift}
    detour = trainer(name, f"{suite}detour", continuous, tuple(units.items()))
    params = trained(detour)
    assert detour.play(params).returns[0] == pytest.approx(2 * reward)
    values = [value(detour, params, view) / reward for view in (shift, shift + scale)]
    assert_allclose(values, [1.8, 2], atol=0.12)


@cases(
    ("mpo", ANAKIN, False), ("spo", ANAKIN, True), ("vmpo", SEBULBA, False), ("ppo", ANAKIN, True)
)
def test_the_best_policy_and_its_values_are_found_in_any_units(name, suite, continuous):
    units = (1e-4, 10.0, 1e3) if continuous else (1e4, 1e-3, 0.0)
    assert_solves_the_detour(name, suite, continuous, *units)


@cases()
def test_the_best_policy_and_its_values_are_found_in_plain_units(name, suite, continuous):
    assert_solves_the_detour(name, suite, continuous, 1.0, 1.0, 0.0)


@pytest.mark.parametrize(
    ("name", "suite"),
    [
        *[("mpo", SEBULBA), ("spo", ANAKIN), ("vmpo", ANAKIN)],
        *[pytest.param(name, ANAKIN, marks=pytest.mark.slow) for name in ("mpo", "ppo")],
        *[pytest.param(name, SEBULBA, marks=pytest.mark.slow) for name in ("vmpo", "ppo")],
    ],
)
def test_an_illegal_action_is_never_played(name, suite):
    masked = trainer(name, f"{suite}masked")
    state, metrics = masked.run(60)
    assert metrics["reward"].min() >= 0  # One illegal action would outweigh a whole rollout.
    assert all(np.isfinite(values).all() for values in metrics.values())
    assert masked.play(state.params).returns[0] == 3


def short_run(name, suite, continuous, folder, steps, devices):
    task = suite + ("endless" if suite == ANAKIN else "walk")
    overrides = {
        "env": {"name": task, "kwargs": {"continuous": continuous}},
        "num_envs": 4,
        "system": {**support.SMALL[name], "rollout_length": 16, "anneal": True},
        "network": {"torso": [4], "critic_head": [4], "layer_norm": False},
        "eval": {"every_steps": 128, "episodes": 2, "max_steps": 3},
        "anneal_steps": 999,
    }
    overrides |= {"actors": {"workers": 0}} if suite == SEBULBA else {}
    overrides |= {"total_steps": steps, "run_dir": folder}
    return support.train(find_system(name), overrides, devices)


def steps_taken(suite, folder, state):
    """By the environments' own counters, or by the lengths of the ended and the open episodes."""
    if suite == ANAKIN:
        return state["env_state"]["env_state"]["probe_env_state"].sum()
    logged = [line for line in support.lines(folder) if line.get("train/episodes")]
    ended = sum(round(line["train/episodes"] * line["train/length"]) for line in logged)
    return ended + state["timestep"]["observation"]["step_count"].sum()


@cases(("ppo", SEBULBA, False))
def test_a_resume_is_exact_and_steps_are_counted_alike_on_one_and_four_devices(
    name, suite, continuous
):
    run = functools.partial(short_run, name, suite, continuous)
    whole, alone = run("whole", 300, devices=4), run("alone", 300, devices=1)
    run("parts", 128, devices=4)
    assert_same_bits(saved_state(run("parts", 300, devices=4)), saved_state(whole))
    assert support.untimed_lines("parts") == support.untimed_lines(whole)

    states = [saved_state(folder) for folder in (whole, alone)]
    for folder, state in zip((whole, alone), states, strict=True):
        assert support.lines(folder)[-1]["step"] == 320  # Rollouts of 64.
        assert steps_taken(suite, folder, state) == 320
    optimisers = [state["opt_states"]["ac_opt_state"][1][0] for state in states]
    assert len({int(adam.get("adam", adam)["count"]) for adam in optimisers}) == 1
    assert jax.tree.map(np.shape, states[0]) == jax.tree.map(np.shape, states[1])


@EVERY
def test_a_sampled_continuous_action_is_in_bounds(name):
    sim = simulator("gymnax/reacher")
    system = support.small(name, sim.spec, network={"initial_scale": 10})
    params, (state, first) = jax.jit(lambda: (system.init(KEY).params, sim.reset(KEY)))()

    def act(key):
        return system.act(
            params, first.observation, key, Mode(training=True), WorldModel(sim, state)
        )[0]

    assert 0.99 < jnp.abs(jax.jit(jax.vmap(act))(jax.random.split(KEY, 99))).max() <= 1
