"""`stoix_like.train`, with users' own objects, and the examples."""

import os
import shlex
import threading
from pathlib import Path

import flax.linen as nn
import gymnasium
import gymnax
import numpy as np
import pytest
from brax import envs as brax_envs

import stoix_like
from stoix_like.cli.exit import status_of
from stoix_like.cli.train import run as run_command
from tests.support import AS_A_USER, ROOT, TINY, finish, info, launch, lines, saved_state, scores

SMALL = {
    "num_envs": 4,
    "total_steps": 128,
    "system": {"epochs": 1, "minibatches": 1},
    "network.critic_head": [],
    "eval": {"episodes": 2, "max_steps": 20},
}


class Wide(nn.Module):
    width: int = 3

    @nn.compact
    def __call__(self, x):
        return nn.tanh(nn.Dense(self.width, name="only")(x))


def test_a_torso_and_a_task_of_ones_own_twice_in_a_process_and_off_the_main_thread():
    def train(**more):
        own = {"env": lambda: gymnasium.make("CartPole-v1"), "torso": Wide(7)}
        runs.append(stoix_like.train("ppo", run_dir=Path("run"), **own | SMALL | more))

    runs = []
    train()
    thread = threading.Thread(target=train, kwargs={"total_steps": 256})
    thread.start()
    thread.join()
    assert [run.step for run in runs] == [128, 256]
    assert runs[1].metrics == lines("run")
    assert runs[1].policy(np.zeros((5, 4))).shape == (5,)
    torso = saved_state("run")["params"]["ac_params"]["params"]["shared_torso"]
    assert torso["module"]["only"]["kernel"].shape == (4, 7)


@pytest.mark.parametrize("suite", ["gymnax", pytest.param("brax", marks=pytest.mark.slow)])
def test_an_environment_object_keeps_its_time_limit(suite):
    env, params = gymnax.make("Pendulum-v1")
    made = {
        "gymnax": (env, params.replace(max_steps_in_episode=7)),
        "brax": brax_envs.create("fast", episode_length=20, action_repeat=3),
    }
    run = stoix_like.train("ppo", env=made[suite], **SMALL, **{"network.torso": [4]})
    assert run.metrics[-1]["eval/length"] == 7


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        ({"env": "gymnax/cartpole", "system": {"gama": 0.9}}, "system.gamma"),
        ({"env": gymnasium.make("CartPole-v1")}, "give a function that makes one"),
        ({"env": brax_envs.Wrapper(brax_envs.create("fast"))}, "would hide how episodes end"),
        ({"env": lambda: 3}, "not an environment"),
        ({"env": "gymnax/cartpole", "seed": object()}, "not plain data"),
    ],
)
def test_a_mistake_is_an_exception_and_writes_nothing(arguments, told):
    with pytest.raises(stoix_like.UsageError, match=told):
        stoix_like.train("mpo", **arguments)
    assert not list(Path().iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("example", ["jax_task", "gymnasium_task"])
def test_an_example_task_is_solved_untuned(example):
    code, out, err = finish(launch(ROOT / f"examples/{example}.py", env=AS_A_USER))
    assert (code, err) == (0, "")
    assert "success rate: 100%" in out


def test_the_example_algorithm_learns_on_four_devices_resumes_and_is_evaluated(capsys, monkeypatch):
    words = ["env=gymnax/cartpole", "stop_at_return=200", "network.torso=[32]", "run_dir=run"]
    code, out, err = finish(launch(ROOT / "examples/new_algorithm.py", *words, "total_steps=256"))
    assert (code, err) == (0, "")
    assert status_of(lambda: stoix_like.load_policy("run", allow="new_algorithm")) == 2
    assert "on PYTHONPATH" in capsys.readouterr().err

    # The script lies in another folder, which the suggested command must name.
    variable, *command = shlex.split(out.partition("  next  ")[2])
    assert command[1:] == ["-m", "stoix_like", "evaluate", "run", "allow=new_algorithm"]
    for folder in variable.removeprefix("PYTHONPATH=").split(os.pathsep):
        monkeypatch.syspath_prepend(os.path.abspath(folder))
    result = scores(capsys, "run", "allow=new_algorithm")
    assert (result["system"], result["mean_return"]) == ("a2c", lines("run")[-1]["eval/return"])

    from new_algorithm import A2C

    run = stoix_like.train(A2C, run_dir="run", total_steps=200_000, stop_at_return=200)
    assert run.metrics[-1]["eval/return"] >= 200
    assert (run.metrics[0]["step"], len(info("run")["devices"])) == (256, 4)


@pytest.mark.slow
def test_the_example_of_a_changed_loss_keeps_the_presets_and_changes_learning(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    from changed_loss import SoftMPO

    words = [*TINY, "grid.system.entropy_weight=[0,10]", "system.learning_rate=0.03", "run_dir=run"]
    assert status_of(lambda: run_command(SoftMPO, words)) == 0
    plain, soft = [line for line in lines("run") if "loss/bonus" in line][-2:]
    assert soft["loss/bonus"] == pytest.approx(-10 * soft["policy/entropy"], rel=1e-4)
    assert soft["policy/entropy"] > plain["policy/entropy"]
    assert "gamma: 0.995" in Path("run/config.yaml").read_text()


def test_an_unknown_key_is_named_before_its_value_is_looked_at():
    with pytest.raises(stoix_like.UsageError, match="unknown key 'callback'"):
        stoix_like.train("ppo", env="gymnax/cartpole", callback=print)
