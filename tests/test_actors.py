"""Sebulba: timing decides nothing, and no environment can take a run down with it."""

import dataclasses
import functools
import os
import threading
from pathlib import Path

import jax
import numpy as np
import pytest

from stoix_like.config.schema import ActorsConfig
from tests import support
from tests.support import (
    TINY,
    assert_same_bits,
    command,
    finish,
    info,
    is_alive,
    launch,
    lines,
    mpo_command,
    mpo_run,
    saved_state,
    scores,
    steps_saved,
    tool_command,
    wait_for,
)

WALK = "gymnasium/tests.tasks:Walk-v0"
SMALL = [*TINY, f"env={WALK}", "anneal_steps=320"]
WATCHED = [*SMALL, "env.kwargs.roll=.", "env.kwargs.at=20", "actors.workers=2", "run_dir=run"]


def walked(actors, **kwargs):
    task = support.simulator(WALK, **kwargs)
    trainer = support.Trainer(support.small("ppo", task.spec), task, actors=actors)
    trainer.programs = programs()
    return trainer.run(12, chunk=5)[0]


@functools.cache
def programs():
    task = support.simulator(WALK)
    return support.Trainer(support.small("ppo", task.spec), task).programs


def test_sleeping_actors_change_no_result_and_the_lag_does():
    actors = ActorsConfig(threads=2, lag=2, workers=0)
    prompt = walked(actors)
    assert_same_bits(walked(actors, fault="dawdle"), prompt)
    assert_same_bits(walked(dataclasses.replace(actors, workers=2), fault="dawdle"), prompt)
    sooner = walked(dataclasses.replace(actors, lag=0))
    assert not np.array_equal(*(jax.tree.leaves(x.params)[1] for x in (sooner, prompt)))


def test_no_actor_touches_an_array_that_spans_devices(monkeypatch):
    """JAX lists an array's shards on first use, and twice over if two threads get there at once."""
    put, spans = jax.device_put, set()

    def watched(tree, *args, **kwargs):
        if threading.current_thread() is not threading.main_thread():
            spans.update(len(x.devices()) for x in jax.tree.leaves(tree) if hasattr(x, "devices"))
        return put(tree, *args, **kwargs)

    task = support.simulator(WALK)
    trainer = support.Trainer(support.small("ppo", task.spec), task, devices=2)
    monkeypatch.setattr(jax, "device_put", watched)
    state, _ = trainer.run(2)
    assert len(jax.tree.leaves(state.params)[0].devices()) == 2
    assert spans <= {1}


def test_actors_on_a_device_of_their_own_and_their_waits(capsys):
    assert mpo_command(*SMALL, "actors.devices=[0,3]", "actors.threads=2", "run_dir=run") == 0
    assert "2 on cpu:0, cpu:3; environments in" in capsys.readouterr().out.replace(
        "TFRT_CPU_", "cpu:"
    )
    assert len(info("run")["devices"]) == 2
    training = [line for line in lines("run") if "train/return" in line]
    assert sum(line["time/actor_wait_s"] + line["time/learner_wait_s"] for line in training) > 0

    assert tool_command("evaluate", "run") == 2
    assert "allow=tests.tasks" in capsys.readouterr().err
    result = scores(capsys, "run", "allow=tests.tasks")
    assert result["mean_return"] == lines("run")[-1]["eval/return"]


def test_an_environment_that_cannot_be_restored_is_said_to_start_anew(capsys):
    words = [*SMALL, "env.kwargs.fault=drift", "actors.workers=0", "run_dir=run"]
    assert mpo_run(*words, "total_steps=128") == 0
    assert mpo_run(*words) == 0
    assert "not deterministic given a seed" in capsys.readouterr().err
    assert info("run")["step"] == 320


def processes():
    return {int(file.name) for file in Path().glob("[0-9]*")} - {os.getpid()}


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        ("throw", "failed in step: ValueError: the wheel came off"),
        ("crash", "its worker process died of SIGSEGV"),
        ("hang", "hangs: its step did not return within actors.timeout=6 seconds"),
        pytest.param("leave", "SystemExit: 3", marks=pytest.mark.slow),
    ],
)
def test_a_fault_ends_the_run_with_its_cause_and_a_good_checkpoint(
    fault, told, capsys, monkeypatch
):
    monkeypatch.setenv("WALK_FAULT", fault)
    assert mpo_run(*WATCHED, *["actors.timeout=6"] * (fault == "hang")) == 1
    assert told in capsys.readouterr().err
    assert (info("run")["status"], steps_saved("run")) == ("failed", [64])
    assert len(processes()) >= 2
    assert not any(map(is_alive, processes()))

    if fault == "crash":
        monkeypatch.delenv("WALK_FAULT")
        assert mpo_run(*WATCHED) == mpo_run(*WATCHED, "run_dir=whole") == 0
        assert_same_bits(saved_state("run"), saved_state("whole"))


@pytest.mark.parametrize(
    ("fault", "told"), [("throw", "in throw"), ("spoil", "observation is nan at step 96")]
)
def test_a_fault_in_this_process_is_explained_too(fault, told, capsys):
    assert mpo_run(*WATCHED, "actors.workers=0", f"env.kwargs.fault={fault}") == 1
    assert told in capsys.readouterr().err


def test_workers_do_not_outlive_a_killed_run():
    process = launch("-m", "systems.mpo", *WATCHED, "env.kwargs.at=0", "env.kwargs.fault=hang")
    wait_for(lambda: len(processes()) >= 2, process)  # A worker, and the helper that it starts.
    process.kill()
    finish(process)  # Its pipes close only when the workers and their helpers have ended too.
    assert not any(map(is_alive, processes()))


@pytest.mark.parametrize(
    ("name", "words", "told"),
    [
        ("spo", [f"env={WALK}"], "searches through copies of a pure JAX simulator"),
        ("mpo", [*TINY, "actors.lag=2"], "actors.* cannot apply"),
        ("mpo", [*SMALL, "actors.threads=5"], "more than num_envs=4"),
        ("mpo", [*SMALL, "actors.devices=[4]"], "among the 4 devices"),
        ("mpo", ["env=gymnasium/CartPol"], "Did you mean 'cartpole'"),
        ("mpo", ["env=gymnasium/nowhere:Env-v0"], "module nowhere cannot be imported"),
        ("mpo", ["env=gymnasium/cartpole", "env.kwargs.mass=3"], "mass"),
    ],
)
def test_refusals(name, words, told, capsys):
    assert command(name, *words) == 2
    assert told in capsys.readouterr().err
    assert not list(Path().iterdir())
