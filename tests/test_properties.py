"""Laws that hold for any input, tried on seeded random ones."""

import dataclasses
import itertools
import json
import typing
from pathlib import Path
from random import Random

import jax
import numpy as np
import pytest
import yaml
from numpy.testing import assert_allclose, assert_array_equal

from stoix_like.cli import arguments
from stoix_like.config import catalogue, layers
from stoix_like.core.errors import UsageError
from stoix_like.core.settings import (
    declared_type,
    flatten_keys,
    format_value,
    iter_settings,
    nest_keys,
)
from stoix_like.networks.distributions import systematic_resample
from stoix_like.rl import returns
from stoix_like.rl.replay import Replay, ReplayConfig
from tests.support import KEY, on_devices, tool_command

LENGTH, SEQUENCES = 9, 400


@jax.jit
def targets(reward, terminated, truncated, gamma, next_value, decay):
    """[estimator, time, sequences]: lambda-returns, then 1-step, 4-step and whole returns."""
    ends = (terminated, truncated)
    sums = [returns.n_step(reward, *ends, gamma, n) for n in (1, 4, LENGTH)]
    stepped = [x.reward + x.discount * next_value[x.last, np.arange(SEQUENCES)] for x in sums]
    return jax.numpy.stack(
        [returns.lambda_returns(reward, *ends, gamma, next_value, decay), *stepped]
    )


@pytest.mark.parametrize("seed", range(5))
def test_returns(seed):
    random = np.random.default_rng(seed)
    reward, value, other = random.normal(size=(3, LENGTH, SEQUENCES)).astype(np.float32)
    end, (gamma, decay) = random.integers(7, size=reward.shape), random.uniform(size=2)
    ends = (end == 0, end == 1)
    found = targets(reward, *ends, gamma, value, decay)

    # Lambda runs from the 1-step return to the whole one, and all are linear.
    assert_allclose(targets(reward, *ends, gamma, value, 0.0)[0], found[1], atol=1e-5)
    assert_allclose(targets(reward, *ends, gamma, value, 1.0)[0], found[3], atol=1e-5)
    assert_allclose(targets(3 * reward, *ends, gamma, 3 * value, decay), 3 * found, atol=1e-4)

    # Nothing from a later episode counts, and nor does the value after a termination.
    later = np.cumsum(end < 2, 0) - (end < 2) > 0
    spoilt = np.where(later, other, reward), np.where(later | ends[0], other, value)
    again = targets(spoilt[0], *ends, gamma, spoilt[1], decay)
    assert_allclose(again[:, ~later], found[:, ~later], atol=1e-5)
    assert_allclose(found[:, ends[1]], [(reward + gamma * value)[ends[1]]] * 4, atol=1e-5)


@pytest.mark.parametrize("seed", range(6))
def test_replay_serves_all_that_it_keeps_in_order_and_nothing_else(seed):
    random = Random(seed)
    capacity, envs = random.randint(2, 12), random.randint(1, 3)
    added, length = random.randint(1, capacity), random.randint(1, capacity)
    sizes = {"buffer_size": envs * capacity, "rollout_length": added, "sequence_length": length}
    replay = Replay(ReplayConfig(**sizes, batch_size=600, warmup_steps=0), envs)
    add, sample, offsets = jax.jit(replay.add), on_devices(replay.sample), 1000 * np.arange(envs)
    state = replay.init(np.int32(0))
    for rollout in range(3 * capacity // added + 2):
        newest = (rollout + 1) * added
        state = add(state, np.int32(np.arange(newest - added, newest)[:, None] + 1 + offsets))
        if rollout >= replay.warmup_rollouts:
            sequences = np.asarray(sample(state, jax.random.PRNGKey(rollout)))
            kept = np.arange(max(0, newest - capacity), newest)[:, None] + 1 + offsets
            assert (np.diff(sequences, axis=0) == 1).all()
            assert set(sequences.flat) == set(kept.flat)


@pytest.mark.parametrize(("size", "count"), [(2, 7), (16, 16), (90, 5)])
def test_resampling_is_ordered_unbiased_and_within_one_of_each_share(size, count):
    random, keys = np.random.default_rng(size), jax.random.split(KEY, 2000)
    draw = jax.jit(
        jax.vmap(lambda key, weights: systematic_resample(key, weights, count), (0, None))
    )
    for spikiness in (0.05, 0.5, 50):
        weights = random.dirichlet(np.full(size, spikiness)).astype(np.float32)
        weights[weights < np.median(weights)] *= random.integers(2)
        shares, drawn = count * weights / weights.sum(), np.asarray(draw(keys, weights))
        copies = (drawn[..., None] == np.arange(size)).sum(1)
        assert_array_equal(drawn, np.sort(drawn))
        assert not copies[:, weights == 0].any()
        assert np.abs(copies - shares).max() < 1 + 1e-4
        assert_allclose(copies.mean(0), shares, atol=0.05)


def numbers_of(config):
    """The keys of the system's and the network's plain numbers, with their types and bounds."""
    for key, _, declared in iter_settings(config):
        kind = declared_type(config, key)
        if key.startswith(("system.", "network.")) and kind in (int, float):
            least, above, most = declared.bounds.values()
            yield key, kind, above if least is None else least, most


def spelt(random, value):
    if isinstance(value, bool):
        return random.choice([str(value), str(value).lower(), str(value).upper()])
    if isinstance(value, int):
        return random.choice([f"{value}", f"{value:_}", f"{value}.0", f"{value:.15e}"])
    return format_value(value)


@pytest.mark.parametrize("seed", range(12))
def test_settings_are_what_was_given_however_spelt_and_survive_saving(seed):
    random = Random(seed)
    system = catalogue.find_system(random.choice(list(catalogue.SYSTEMS)))
    defaults = layers.parse_run(system)
    wanted = {"system.anneal": random.random() < 0.5, "total_steps": random.randrange(1, 10**9)}
    wanted["network.torso"] = tuple(random.sample(range(1, 99), random.randint(0, 3)))
    activations = typing.get_args(declared_type(defaults, "network.activation"))
    wanted["network.activation"] = random.choice(activations)
    for key, kind, low, high in random.sample(list(numbers_of(defaults)), 8):
        wanted[key] = (
            random.randint(low + 1, high or 9999) if kind is int else random.uniform(low, high or 9)
        )
    words = [f"{random.choice(['', '+', '++'])}{k}={spelt(random, x)}" for k, x in wanted.items()]
    words.append(f"env=gymnax/{random.choice(['cartpole', 'Pendulum-v1', 'breakout', 'catch'])}")
    random.shuffle(words)

    config = layers.resolve_settings(system, arguments.parse_options(words))
    found = {key: value for key, value, _ in iter_settings(config) if key in wanted}
    assert {k: (x, type(x)) for k, x in found.items()} == {
        k: (x, type(x)) for k, x in wanted.items()
    }
    saved = yaml.safe_load(yaml.safe_dump(json.loads(json.dumps(config.as_saved()))))
    assert layers.resolve_settings(system, {}, saved) == config
    assert nest_keys(dict(flatten_keys(plain := dataclasses.asdict(config)))) == plain


@pytest.mark.parametrize("name", catalogue.SYSTEMS)
def test_a_number_out_of_range_is_refused_by_name(name):
    system, random = catalogue.find_system(name), Random(name)
    for key, kind, low, high in numbers_of(layers.parse_run(system)):
        beyond = [
            low - random.randint(1, 99),
            *[high + random.randint(1, 99) for _ in [high] if high],
        ]
        for value in [*beyond, "nan", "-inf", "two", *[low + 0.5] * (kind is int)]:
            with pytest.raises(UsageError, match=key):
                layers.parse_run(system, nest_keys({key: value}))


@pytest.mark.parametrize("seed", range(12))
def test_a_plan_trains_each_combination_once_whatever_the_order_of_the_file(seed, capsys):
    random = Random(seed)

    def some(*values):
        return random.sample(values, random.randint(1, len(values)))

    def planned():
        def mixed(x):
            if isinstance(x, dict):
                return {key: mixed(x[key]) for key in mixed(list(x))}
            return random.sample(x, len(x)) if isinstance(x, list) else x

        Path("sweep.yaml").write_text(yaml.safe_dump(mixed(sweep), sort_keys=False))
        assert tool_command("sweep", "sweep.yaml", "dry_run=true", "json=true") == 0
        return json.loads(capsys.readouterr().out)

    tried = {"system.gamma": some(0.5, 0.9, 0.99), "system.learning_rate": some(1e-4, 1e-3)}
    tried |= {"num_envs": some(4, 8, 16), "system.anneal": some(True, False)}
    grid = dict(sorted(some(*tried.items())))
    sweep = {"systems": some(*catalogue.SYSTEMS), "envs": some("probe/detour", "probe/counter")}
    sweep |= {"seeds": some(*range(5)), "grid": grid, "max_members": random.randint(5, 12)}
    plan, trained, earlier = planned(), [], set()
    for job in plan["jobs"]:
        assert set(job["depends_on"]) <= earlier
        earlier.add(job["id"])
        if job["kind"] == "train":
            asked = job["settings"]
            axes = asked["grid"] | {key: [value] for key, value in asked["point"].items()}
            who = ([asked["system"]], [asked["env"]], asked["seeds"])
            members = list(itertools.product(*who, *map(axes.get, grid)))
            assert len(members) == job["budget"]["members"] <= sweep["max_members"]
            trained += members
    every = itertools.product(sweep["systems"], sweep["envs"], sweep["seeds"], *grid.values())
    assert sorted(trained) == sorted(every)
    outputs = [x["path"] for job in plan["jobs"] for x in job["outputs"]]
    assert (len(set(outputs)), len(earlier)) == (len(outputs), len(plan["jobs"]))
    assert planned()["hash"] == plan["hash"]
