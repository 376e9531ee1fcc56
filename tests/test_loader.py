"""The loader, on datasets in which every step says which episode and step it is."""

import itertools
import tracemalloc

import gymnasium as gym
import jax
import minari
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer

from stoix_like.config.schema import DatasetConfig
from stoix_like.core.environment import EnvSpec
from stoix_like.core.errors import UsageError
from stoix_like.core.recordings import SequenceSpec
from stoix_like.core.spaces import Box, Discrete, Numbers
from stoix_like.data.loader import DatasetStatistics, Loader
from tests.support import assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore:.*set to None", "ignore:.*env_spec")
WIDTH = 64
SPEC = EnvSpec("python", "numbered", Numbers((WIDTH,)), Box(np.float32([2]), np.float32([6])))


def episode(number, length):
    """Even ones terminate, and odd ones simply stop."""
    obs = np.zeros((length + 1, WIDTH), np.float32)
    obs[:, 0], obs[:, 1] = number, np.arange(length + 1)
    ends = (np.arange(length) == length - 1) & (number % 2 == 0)
    steps = {"actions": np.full((length, 1), 5, np.float32), "rewards": obs[:-1, 1] + 0.5}
    return {"observations": obs, **steps, "terminations": ends, "truncations": 0 * ends}


def write(episodes, name="numbered-v0", shape=(WIDTH,), high=6):
    kinds = {"observation_space": gym.spaces.Box(-1e9, 1e9, shape)}
    kinds["action_space"] = gym.spaces.Box(2, high, (1,))
    minari.create_dataset_from_buffers(name, [EpisodeBuffer(**x) for x in episodes], **kinds)


def loader(sequence_spec, seeds=(0,), name="numbered-v0", **settings):
    made = Loader(DatasetConfig(name, **settings), SPEC, sequence_spec, seeds)
    made.prepare()
    return made


@pytest.mark.parametrize("memory_mb", [1, 256], ids=["in blocks", "whole"])
def test_an_epoch_has_every_sequence_once_and_none_crosses_an_end(memory_mb):
    lengths = np.random.default_rng(0).choice([1, 2, 3, 50, 700], 60)
    write(itertools.starmap(episode, enumerate(lengths)))
    anchors = [(n, t) for n, length in enumerate(lengths) for t in range(max(length - 2, 0) + 1)]
    sequence_spec = SequenceSpec(updates=1, batch_size=len(anchors), length=7, burn_in=2, trained=2)
    orders = []
    for batch in itertools.islice(loader(sequence_spec, memory_mb=memory_mb).batches(0), 2):
        obs, action, reward, terminated, truncated, next_obs = jax.tree.map(lambda x: x[0], batch)
        number, step = obs.agent_view[..., 0].astype(int), obs.agent_view[..., 1]
        orders.append(list(zip(number[2].tolist(), step[2].tolist(), strict=True)))
        assert sorted(orders[-1]) == anchors
        assert (number == number[0]).all()
        assert (step == np.clip(step[2] + np.arange(-2, 5)[:, None], 0, lengths[number] - 1)).all()
        assert (next_obs.agent_view[..., :2] == np.stack([number, step + 1], -1)).all()
        assert (obs.step_count == step).all() & (reward == step + 0.5).all() & (action == 0.5).all()
        last = step == lengths[number] - 1
        assert (terminated == last & (number % 2 == 0)).all()
        assert (truncated == last & (number % 2 == 1)).all()
    assert anchors != orders[0] != orders[1]
    assert len({number for number, _ in orders[0][:100]}) > 5


@pytest.mark.parametrize("memory_mb", [1, 256], ids=["in blocks", "whole"])
def test_the_order_is_the_seeds_and_can_be_entered_anywhere(memory_mb):
    write(episode(number, 500) for number in range(20))
    sequence_spec = SequenceSpec(updates=3, batch_size=401, length=2)
    first, other = (loader(sequence_spec, [seed], memory_mb=memory_mb) for seed in (0, 1))
    unbroken = list(itertools.islice(first.batches(0), 20))
    for iteration in (1, 8, 19):
        assert_same_bits(next(first.batches(iteration)), unbroken[iteration])
    assert (next(other.batches(0)).reward != unbroken[0].reward).mean() > 0.9


def test_memory_does_not_grow_with_the_dataset():
    def peak(episodes):
        write((episode(number, 1000) for number in range(episodes)), f"of-v{episodes}")
        tracemalloc.start()
        batches = loader(SequenceSpec(4, 64, 5), name=f"of-v{episodes}", memory_mb=2).batches(0)
        for _ in range(100):
            next(batches)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    small, large = peak(16), peak(160)  # 4 and 44 MB
    assert large < 1.2 * small < 8e6


def test_statistics_are_the_moments_or_the_quantiles(monkeypatch):
    views = np.random.default_rng(0).normal(size=(40_000, 3)) * [2, 0, 1] + [1000, 7, 0]
    views[:, 2] = np.arange(40_000) < 40  # So rare that its quantiles coincide.

    def measured(quantiles):
        statistics = DatasetStatistics((3,), quantiles)
        for part in np.split(np.sort(views.astype(np.float32), 0), 100):
            statistics.add(part)
        return np.array(statistics.result())

    deviations = [views[:, 0].std(), 1, views[:, 2].std()]
    np.testing.assert_allclose(measured(False), [views.mean(0), deviations], rtol=1e-5)
    low, high = np.quantile(views[:, 0], [0.01, 0.99])
    expected = [[(low + high) / 2, 7, 0], [(high - low) / 2, *deviations[1:]]]
    np.testing.assert_allclose(measured(True), expected, rtol=1e-4)
    monkeypatch.setattr("stoix_like.data.loader.MAX_SAMPLE_ROWS", 5000)
    np.testing.assert_allclose(measured(True), expected, atol=0.3)


def spoilt(field, change):
    return lambda: write([episode(0, 5), episode(1, 5) | {field: change(episode(1, 5)[field])}])


def with_nan(values):
    values[3] = np.nan
    return values


FAULTS = {
    "episode 1 of .*: observation is nan at step 3": spoilt("observations", with_nan),
    "episode 1 of .*: actions is nan at step 3": spoilt("actions", with_nan),
    "episode 1 of .*: rewards is inf at step 0": spoilt("rewards", lambda x: x * np.inf),
    r"episode 1 of .*: observation has shape \(4, 64\)": spoilt("observations", lambda x: x[2:]),
    r"observation is of shape \(3,\), and the task's is of shape": lambda: write(
        [episode(0, 5)], shape=(3,)
    ),
    r"action is from \[2\] to \[7\]": lambda: write([episode(0, 5)], high=7),
    "is empty": lambda: write([]),
    "Did you mean 'numbered-v1'.*dataset.download=true": lambda: write([], "numbered-v1"),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_bad_dataset_is_refused_and_nothing_is_downloaded(cause, monkeypatch):
    monkeypatch.setattr(minari, "download_dataset", pytest.fail)
    FAULTS[cause]()
    with pytest.raises(UsageError, match=cause):
        loader(SequenceSpec(1, 1, 1))


def test_it_is_downloaded_if_asked_and_may_be_given_as_a_folder(monkeypatch):
    monkeypatch.setattr(minari, "download_dataset", lambda name: write([episode(0, 5)], name))
    fetched = loader(SequenceSpec(1, 1, 1), download=True)
    assert loader(SequenceSpec(1, 1, 1), name="minari/numbered-v0").checksum == fetched.checksum


@pytest.mark.parametrize(("lacking", "first", "last"), [("observation", 0, 3), ("mask", 1, 4)])
def test_a_step_without_its_successor_or_its_mask_is_left_out_and_counted(lacking, first, last):
    spec = EnvSpec("python", "numbered", Numbers((WIDTH,)), Discrete(6), masked=True)
    episodes = [episode(number, 5) | {"actions": np.arange(5)} for number in range(3)]
    masks = np.eye(6, dtype=np.int8)
    for number, x in enumerate(episodes):
        x["observations"] = x["observations"][: 6 - (number == 1 and lacking == "observation")]
        x["infos"] = {"action_mask": masks[number == 1 and lacking == "mask" :]}
    kinds = {
        "observation_space": gym.spaces.Box(-1e9, 1e9, (WIDTH,)),
        "action_space": gym.spaces.Discrete(6),
    }
    minari.create_dataset_from_buffers("cut-v0", [EpisodeBuffer(**x) for x in episodes], **kinds)
    made = Loader(DatasetConfig("cut-v0"), spec, SequenceSpec(1, 14, 1), [0])
    made.prepare()
    assert made.incomplete_steps == 1
    obs, action = jax.tree.map(lambda x: x[0, 0], next(made.batches(0))[:2])
    assert sorted(obs.agent_view[obs.agent_view[:, 0] == 1, 1]) == list(range(first, last + 1))
    assert (obs.action_mask == masks[action]).all() and (obs.agent_view[:, 1] == action).all()
