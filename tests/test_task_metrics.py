"""A task's own metrics, clipped rewards and an evaluation's own arguments, on both runtimes."""

import csv
from pathlib import Path

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from stoix_like import Discrete, EnvSpec, Numbers, Outcome
from stoix_like.core import task_metrics
from tests import support
from tests.support import TINY, lines, mpo_run, saved_state, scores, tool_command

KINDS = ("last", "mean", "sum", "max")


def report(count, gain):
    """Over its three steps the cost is 2, 3 and 1 times `gain`."""
    cost = gain * (count % 3 + 1)
    return {"cost": dict.fromkeys(KINDS, cost), "vector": cost * np.ones(2)}


class InJax:
    def __init__(self, gain=1):
        self.gain, self.spec = gain, EnvSpec("a", "b", Numbers((1,)), Discrete(2), time_limit=3)

    def reset(self, key):
        return jnp.int32(0), Outcome(jnp.zeros(1))

    def step(self, count, action, key):
        return count + 1, Outcome(count[None] + 1.0, 5.0, metrics=report(count + 1, self.gain))


class OnHost(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 3, (1,)), gym.spaces.Discrete(2)

    def __init__(self, gain=1):
        self.gain = gain

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.count += 1
        info = report(self.count, self.gain) | {"text": "not a number", "code": lambda: 0}
        return np.float32([self.count]), 5.0, False, self.count == 3, info


def words_for(task):
    words = [*TINY, f"env=python/tests.test_task_metrics:{task}", "total_steps=128"]
    return [*words, "allow=tests.test_task_metrics", *["actors.workers=0"] * (task == "OnHost")]


@pytest.mark.parametrize("task", [pytest.param("InJax", marks=pytest.mark.slow), "OnHost"])
def test_metrics_reach_the_log_an_evaluation_and_a_report(task, capsys):
    asked = [f"env.metrics.cost.{kind}={kind}" for kind in KINDS]
    asked += ["env.metrics.absent=sum"] * (task == "OnHost")
    more = ["eval.env_kwargs.gain=10", "env.reward_clip=1", "run_dir=run"]
    assert mpo_run(*words_for(task), *asked, *more) == 0
    expected = dict(zip((f"cost.{kind}" for kind in KINDS), (1, 2, 6, 3), strict=True))
    training, evaluation = lines("run")
    for name, value in expected.items():
        assert_allclose(
            [training[f"train/{name}"], evaluation[f"eval/{name}"]], [value, 10 * value], 1e-5
        )
    assert (training.get("train/absent", 0), evaluation.get("eval/absent", 0)) == (
        (None, None) if task == "OnHost" else (0, 0)
    )
    assert (training["train/return"], evaluation["eval/return"]) == (15, 15)
    assert saved_state("run")["buffer_state"]["experience"]["reward"].max() == 1

    found = scores(capsys, "run", "allow=tests.test_task_metrics", "env.metrics.cost.sum=last")
    assert (found["metrics"]["cost.max"], found["metrics"]["cost.sum"]) == (30, 10)
    if task == "InJax":
        assert tool_command("report", "run") == 0
        assert (
            next(csv.DictReader(Path("report/scores.csv").read_text().splitlines()))[
                "eval/cost.sum"
            ]
            == "60"
        )
        assert '<td>cost.sum</td><td class="number">60.0' in Path("report/report.html").read_text()


def test_a_step_that_does_not_report_is_left_out_of_every_reduction():
    metrics, tallies = {kind: kind for kind in KINDS}, task_metrics.blank(KINDS)
    for value in (np.nan, -4, np.inf, -2, -3, np.nan):
        tallies = task_metrics.added(metrics, tallies, np.full(4, value))
    assert task_metrics.totals(tallies).tolist() == [-3, -3, -9, -2]


@pytest.mark.parametrize(
    ("task", "word", "told"),
    [
        ("InJax", "env.metrics.cost.mean=average", "Choose from: last, mean"),
        ("InJax", "env.metrics.cost.meen=sum", "Did you mean 'cost.mean'"),
        ("InJax", "env.metrics.return=sum", "needs another name"),
        ("InJax", "env.metrics.vector=sum", "must be one number"),
        ("OnHost", "env.metrics.text=sum", "must be one number"),
        ("OnHost", "eval.env_kwargs.gian=2", "gian"),
    ],
)
def test_refusals(task, word, told, capsys):
    assert mpo_run(*words_for(task), word) == 2
    assert told in capsys.readouterr().err
    assert not list(Path().iterdir())


def test_a_search_refuses_clipped_rewards(capsys):
    assert support.run_status("spo", "env=gymnax/cartpole", "env.reward_clip=1") == 2
    assert "true rewards" in capsys.readouterr().err
