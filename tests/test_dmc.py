"""The DeepMind Control Suite, against dm_control itself."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from stoix_like.envs.suites.dmc_instance import import_suite

from stoix_like.core.errors import UsageError
from tests import support
from tests.support import assert_same_bits, mpo_run, saved_state, simulator, tool_command


def test_a_decision_is_two_of_the_suites_steps_and_the_last_is_truncated():
    task = simulator("dmc/Cartpole-Swingup")
    assert (task.spec.id, task.spec.time_limit) == ("dmc/cartpole-swingup", 500)
    ours, theirs = task.make(), import_suite().load("cartpole", "swingup", {"random": 5})
    ours.reset(5), theirs.reset()
    for decision, action in enumerate(np.random.default_rng(0).uniform(-1, 1, (500, 1)), 1):
        observation, reward, terminated, truncated, *_ = ours.step(action)
        steps = [theirs.step(action) for _ in range(2)]
        assert_array_equal(observation, np.concatenate(list(steps[1].observation.values())))
        assert_allclose(reward, steps[0].reward + steps[1].reward)
        assert (terminated, truncated) == (False, decision == 500)


def test_the_repeat_and_the_tasks_own_arguments_can_be_set():
    assert simulator("dmc/cartpole-balance", action_repeat=3, time_limit=1).spec.time_limit == 34


@pytest.mark.parametrize(
    ("name", "kwargs", "told"),
    [
        ("cheetah", {}, "Did you mean 'cheetah-run'"),
        ("finger-turnhard", {}, "Did you mean 'finger-turn_hard'"),
        ("cheetah-run", {"action_repeat": 0}, "whole number from 1"),
        ("cheetah-run", {"random": 3}, "unknown key under env.kwargs"),
    ],
)
def test_refusals(name, kwargs, told):
    with pytest.raises(UsageError, match=told):
        simulator(f"dmc/{name}", **kwargs)


def assert_depends_on_its_seed_alone(name):
    task = simulator(f"dmc/{name}")
    action = np.minimum(task.spec.actions.high, 1) / 2

    def play(env, seed):
        return [env.reset(seed)[0], *(env.step(action)[0] for _ in range(3))]

    fresh, used = task.make(), task.make()
    other = play(used, 2)
    assert_array_equal(play(used, 1), first := play(fresh, 1), name)
    assert not np.array_equal(first, other), name


def test_an_episode_depends_on_its_seed_alone():
    assert_depends_on_its_seed_alone("finger-turn_hard")


@pytest.mark.slow
def test_every_task_runs_without_a_display():
    for domain, task in import_suite().ALL_TASKS:
        assert_depends_on_its_seed_alone(f"{domain}-{task}")


POLE = ["env=dmc/cartpole-swingup", "env.kwargs.time_limit=0.2", *support.TINY_CONTINUOUS]


def test_the_preset_trains_and_is_filmed():
    assert mpo_run(*POLE, "run_dir=run") == 0
    assert tool_command("evaluate", "run", "episodes=1", "video=pole.gif") == 0
    assert Image.open("pole.gif").n_frames > 5


@pytest.mark.slow
def test_the_preset_resumes_exactly_in_workers():
    assert mpo_run(*POLE, "run_dir=whole") == 0
    assert mpo_run(*POLE, "run_dir=parts", "total_steps=96", "anneal_steps=192") == 0
    assert mpo_run("run_dir=parts", "total_steps=192", "actors.workers=1") == 0
    assert_same_bits(saved_state("whole"), saved_state("parts"))
