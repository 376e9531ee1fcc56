"""The shipped presets on the suites' own tasks."""

from pathlib import Path

import gymnasium
import jax
import numpy as np
import pytest
import yaml
from PIL import Image

from stoix_like.config import presets
from stoix_like.config.catalogue import find_system
from stoix_like.runtime.anakin import episodes
from tests.support import (
    AS_A_USER,
    KEY,
    ROOT,
    TINY,
    assert_same_bits,
    built,
    command,
    finish,
    info,
    launch,
    lines,
    mpo_command,
    saved_state,
    scores,
    simulator,
)

slow = pytest.mark.slow


def task_ids():
    from stoix_like.envs.suites.brax import brax_envs
    from stoix_like.envs.suites.gymnax import gymnax

    # MNISTBandit downloads its images.
    ids = [f"gymnax/{name}" for name in gymnax.registered_envs if "MNIST" not in name]
    return ids + [f"brax/{name}" for name in brax_envs._envs]


def test_every_preset_applies_to_the_tasks_that_it_names():
    tasks = [*task_ids(), "playground/CartpoleBalance"]
    tasks += sorted((f"gymnasium/{name}" for name in gymnasium.registry), key=len)
    tasks += ["python/mine:Task", "dmc/cheetah-run", "atari/Pong", "craftax/Craftax-Pixels-v1"]
    tasks += ["jumanji/Snake-v1", "jumanji/Sokoban-v0", "jumanji/RubiksCube-v0"]
    tasks += ["jumanji/Game2048-v1"]
    for file in (ROOT / "configs/presets").iterdir():
        for entry in yaml.safe_load(file.read_text()):
            for pattern in entry["envs"]:
                named = (task for task in tasks if task.lower().startswith(pattern.rstrip("*")))
                task = list(named)[-1] if pattern == "*" else next(named)
                for part in entry.keys() - {"envs", "if_continuous", "except"}:
                    assert entry[part] in presets.tuned_layers(file.stem, task, part), pattern


def classic_cases():
    budgets = {"mpo": 100_000, "spo": 60_000, "vmpo": 300_000, "ppo": 300_000}
    for name, budget in budgets.items():
        for task, threshold in (("cartpole", 475), ("acrobot", -100), ("pendulum", -200)):
            steps = 10_000 if (name, task) == ("mpo", "pendulum") else budget
            yield name, task, threshold, steps


@slow
@pytest.mark.parametrize(("name", "task", "threshold", "budget"), list(classic_cases()))
def test_the_short_command_learns(name, task, threshold, budget):
    words = [f"env=gymnax/{task}", f"stop_at_return={threshold}", "run_dir=run"]
    code, _, err = finish(launch("-m", f"systems.{name}", *words, env=AS_A_USER))
    assert (code, err) == (0, "")
    assert lines("run")[-1]["eval/return"] >= threshold
    assert info("run")["step"] <= budget


@slow
@pytest.mark.parametrize(
    "task",
    [
        ["env=brax/fast"],
        ["env=brax/inverted_pendulum"],
        ["env=brax/inverted_pendulum", "env.kwargs.backend=mjx"],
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
@pytest.mark.parametrize(
    "task",
    ["LunarLanderContinuous-v3", "HalfCheetah-v5", "Taxi", "FrozenLake", "MountainCar", "Reacher"],
)
def test_a_gymnasium_run_resumes_exactly(task, capfd):
    words = [*TINY, f"env=gymnasium/{task}", "network.critic_head=[8]", "eval.max_steps=20"]
    words.append("anneal_steps=999")
    assert mpo_command(*words, "run_dir=whole") == 0
    assert mpo_command(*words, "run_dir=parts", "total_steps=128") == 0
    assert mpo_command(*words, "run_dir=parts") == 0
    assert not capfd.readouterr().err
    assert sorted(path.name for path in Path().iterdir()) == ["parts", "whole"]
    assert_same_bits(saved_state("parts"), saved_state("whole"))


def test_a_playground_task_has_its_own_spaces_and_pays_as_it_should():
    task = simulator("playground/cartpolebalance", episode_length=100, action_repeat=2)
    assert (task.spec.id, task.spec.time_limit) == ("playground/CartpoleBalance", 50)
    assert task.spec.signature == "observations of shape (5,) and 1 continuous actions"
    state, _ = jax.jit(type(task).reset, static_argnums=0)(task, KEY)
    _, after = jax.jit(task.step)(state, np.zeros(1, np.float32), KEY)
    assert 1.8 < after.reward <= 2


@slow
def test_warp_plays_a_task_with_contacts_as_mjx_does():
    def heights(task):
        def step(state, _):
            state, after = episodes.step(task, state, np.zeros((3, 4), np.float32))
            return state, after.observation.agent_view[:, 0]

        return jax.lax.scan(step, episodes.start(task, KEY, 3)[0], length=60)[1]

    tasks = (
        simulator("playground/HopperStand", impl=x, episode_length=50) for x in ("jax", "warp")
    )
    mjx, warp = (jax.jit(heights, static_argnums=0)(task) for task in tasks)
    assert -1.5 < warp.min() < -0.5  # It has fallen onto the floor, and not through it.
    np.testing.assert_allclose(warp[np.r_[:5, 49:55]], mjx[np.r_[:5, 49:55]], atol=0.02)


@slow
@pytest.mark.parametrize("task", ["brax/hopper", "playground/CartpoleBalance"])
def test_a_rigid_body_is_filmed(task, capsys):
    words = [*TINY, f"env={task}", "network.critic_head=[8]", "eval.max_steps=20", "total_steps=1"]
    assert mpo_command(*words, "run_dir=run") == 0
    scores(capsys, "run", "video=a.gif")
    with Image.open("a.gif") as film:
        assert film.n_frames > 5
        assert np.asarray(film.convert("L"))[40:].std() > 5
    if task.startswith("brax"):
        scores(capsys, "run", "video=a.html")
        assert "viewer" in Path("a.html").read_text()


@slow
@pytest.mark.parametrize("task", ["fast", "reacher"])
def test_spo_searches_through_brax(task):
    sizes = ["system.search_depth=3", "system.resample_period=2", "system.num_particles=4"]
    words = [*TINY, *sizes, f"env=brax/{task}", "env.kwargs.episode_length=30", "eval.search=true"]
    assert command("spo", *words, "system.sequence_length=4", "run_dir=run") == 0
    assert saved_state("run")["buffer_state"]["experience"]["advantages"].std(-1).max() > 0


@slow
def test_evaluating_on_another_brax_task_uses_that_tasks_preset(capsys):
    words = [*TINY, "env=brax/halfcheetah", "network.critic_head=[8]", "eval.max_steps=2"]
    assert mpo_command(*words, "total_steps=1", "run_dir=run") == 0
    assert scores(capsys, "run", "env=brax/walker2d")["backend"] == "spring"


@slow
@pytest.mark.parametrize("suite", ["gymnax", "brax"])
def test_a_search_can_be_built_for_every_task(suite):
    tasks = [task for task in task_ids() if task.startswith(suite)]
    assert len(tasks) >= 12
    for task in tasks:
        experiment = built(find_system("spo"), {"env": task.upper()}, jax.devices()[:1])
        after, _ = experiment.runtime.lower_advance().out_info
        assert jax.tree.structure(after) == jax.tree.structure(experiment.runtime.abstract_state)
        assert experiment.config.env.name == task


@slow
@pytest.mark.parametrize("task", task_ids())
def test_every_task_of_gymnax_and_brax_trains(task):
    words = [*TINY, f"env={task}", "network.critic_head=[8]", "eval.max_steps=5"]
    # There is no gradient until the first reward, which takes a while in a maze.
    maze = task.removeprefix("gymnax/") in ("FourRooms-misc", "MetaMaze-misc", "FrozenLake-misc")
    assert mpo_command(*words, f"total_steps={8192 if maze else 128}", "run_dir=run") == 0
    assert max(line.get("train/grad_norm", 0) for line in lines("run")) > 0
