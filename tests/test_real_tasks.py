"""The shipped presets on the suites' own tasks."""

import jax
import pytest

from stoix_like.experiment.plan import make_plan
from systems.mpo import MPO
from tests.support import (
    TINY,
    assert_same_bits,
    finish,
    info,
    launch,
    lines,
    mpo_command,
    saved_state,
)

slow = pytest.mark.slow


def task_ids():
    from stoix_like.envs.brax import brax_envs
    from stoix_like.envs.gymnax import gymnax

    # MNISTBandit downloads its images.
    ids = [f"gymnax/{name}" for name in gymnax.registered_envs if "MNIST" not in name]
    return ids + [f"brax/{name}" for name in brax_envs._envs]


@pytest.mark.parametrize(
    ("task", "threshold", "budget"),
    [
        ("cartpole", 475, 100_000),
        pytest.param("acrobot", -100, 100_000, marks=slow),
        pytest.param("pendulum", -200, 10_000, marks=slow),
    ],
)
def test_the_short_command_learns(task, threshold, budget):
    words = [f"env=gymnax/{task}", f"stop_at_return={threshold}", "run_dir=run"]
    as_a_user = {"JAX_NUM_CPU_DEVICES": "1", "XLA_FLAGS": ""}
    code, _, err = finish(launch("-m", "systems.mpo", *words, env=as_a_user))
    assert (code, err) == (0, "")
    assert lines("run")[-1]["eval/return"] >= threshold
    assert info("run")["step"] <= budget


@pytest.mark.parametrize(
    "task",
    [
        ["env=brax/fast"],
        pytest.param(["env=brax/inverted_pendulum"], marks=slow),
        pytest.param(["env=brax/inverted_pendulum", "env.kwargs.backend=mjx"], marks=slow),
    ],
    ids=" ".join,
)
def test_a_brax_run_resumes_exactly(task):
    words = [
        *TINY,
        *task,
        "network.critic_head=[8]",
        "env.kwargs.episode_length=30",
        "anneal_steps=999",
    ]
    assert mpo_command(*words, "run_dir=whole") == 0
    assert mpo_command(*words, "run_dir=./parts", "total_steps=160") == 0
    assert mpo_command(*words, "run_dir=./parts") == 0
    assert_same_bits(saved_state("parts"), saved_state("whole"))


@slow
@pytest.mark.parametrize("suite", ["gymnax", "brax"])
def test_the_learner_can_be_built_for_every_task(suite):
    tasks = [task for task in task_ids() if task.startswith(suite)]
    assert len(tasks) >= 12
    for task in tasks:
        plan = make_plan(MPO, {"env": task.upper()}, jax.devices()[:1])
        after, _ = plan.runtime.lower_advance().out_info
        assert jax.tree.structure(after) == jax.tree.structure(plan.runtime.abstract_state)
        assert plan.config.env.name == task
