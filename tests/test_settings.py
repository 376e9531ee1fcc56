"""How settings are read, and how mistakes in them are told."""

import sys
from pathlib import Path

import jax
import pytest
import yaml

from stoix_like.config import catalogue, layers
from stoix_like.core.suite import find_task, short_name
from stoix_like.experiment import run_info
from stoix_like.experiment.build import build
from stoix_like.experiment.resolve import resolve as resolve_run
from systems.mpo import MPO
from tests.support import ROOT, mpo_command, tool_command

CARTPOLE = "env=gymnax/cartpole"


def resolved(capsys, *words):
    assert mpo_command(*words, "--cfg", "job") == 0
    return yaml.safe_load(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("words", "told"),
    [
        ("system.learning_rat=1", "'system.learning_rat'. Did you mean 'system.learning_rate'?"),
        ("+system.misspelt=1", "unknown key 'system.misspelt'"),
        ("++sede=1", "'seed'"),
        ("gamma=0.9", "'system.gamma'"),
        ("system=mppo", "unknown system 'mppo'. Did you mean 'mpo' or 'ppo'?"),
        ("env=gymnax/cartpol", "Did you mean 'cartpole'?"),
        ("env=gymnx/cartpole", "Did you mean 'gymnax'?"),
        ("env=cartpole", "env=gymnax/cartpole"),
        ("env=", "env.name"),
        ("network=seperate", "Did you mean 'separate'?"),
        ("system=spo", "python -m systems.spo"),
        ("eval.search=true", "needs a system that searches"),
        ("preset=gpu", "preset"),
        ("system.critic=categorcal", "Did you mean 'categorical'?"),
        ("env.kwargs.gravty=1", "Did you mean 'gravity'?"),
        ("env.kwargs.gravity=strong", "env.kwargs.gravity=strong cannot be made"),
        ("env.kwargs.max_steps_in_episode=0", "time limit of 0"),
        ("env=brax/hopper env.kwargs.backend=sprung", "backend"),
        ("num_envs=-4", "num_envs must be at least 1, not -4"),
        ("network.torso=[64,0]", "network.torso must be at least 1"),
        ("total_steps=1.5", "whole number"),
        ("total_steps=many", "whole number"),
        ("seed=true", "whole number"),
        ("system.gamma=nan", "finite"),
        ("system.gamma=1.5", "at most 1"),
        ("system.anneal=2", "true or false"),
        ("eval=3", "eval is a group of settings"),
        ("seed.x=3", "seed"),
        ("system.support=[3,1]", "[LOW,HIGH]"),
        ("system.critic=categorical system.returns=retrace", "hl_gauss"),
        ("env=gymnax/pendulum network.critic_head=[]", "hidden layer"),
        ("num_envs=6", "num_envs=6 does not divide over 4 devices"),
        ("system.batch_size=30", "system.batch_size=32"),
        ("system.buffer_size=8 system.n_step=9", "The next that fits is system.buffer_size=144"),
        ("env=gymnax/pong system.buffer_size=2e9", "GB"),
        ("run_dir=file/run", "run_dir=file/run cannot be written"),
        ("run_dir=file", "run_dir=file cannot be written"),
        ("run_dir=ftp://host/run", "neither a local path nor"),
        ("init_from=nowhere", "nowhere does not exist"),
        ("actors.threads=2", "actors.* cannot apply"),
        ("actors.devices=[4]", "among the 4 devices"),
        ("network.module=torso", "MODULE:CLASS"),
        ("network.module=json:loads", "not a flax.linen module"),
        ("env=gymnasium/cartpol", "Did you mean 'cartpole'?"),
        ("env=gymnasium/nowhere:Task-v0", "No module named 'nowhere'"),
        ("env=gymnasium/cartpole env.kwargs.gravty=1", "gravty"),
        ("env=gymnasium/cartpole actors.threads=99", "more than num_envs"),
        ("env=python/json:JSONDecoder", "not an environment"),
        ("network.torso=64,64", "[64,64]"),
        ("seed", "KEY=VALUE"),
        ("seed=[1", "cannot be read"),
        ("seed=${nothing}", "nothing"),
        ("seed=" + "[" * 99, "nested more than 8"),
        ("--multirun seed=0,1 hydra/launcher=joblib", "stoix-like sweep"),
        ("--seed=3", "unknown flag"),
        ("--config-dir nowhere", "nowhere"),
        ("--multirun num_envs=4,6", "num_envs=6"),
        ("--multirun seed=range(5000)", "at most 1,000 jobs"),
    ],
)
def test_a_mistake_is_told_in_one_line_and_nothing_is_written(words, told, capsys):
    Path("file").touch()
    assert mpo_command(CARTPOLE, *words.split()) == 2
    out, err = capsys.readouterr()
    assert told in err
    assert (out, len(err.splitlines())) == ("", 1)
    assert list(Path().iterdir()) == [Path("file")]


def test_a_missing_task_or_verb_is_a_mistake(capsys):
    assert (mpo_command(), tool_command(), tool_command("evaluat")) == (2, 2, 2)
    err = capsys.readouterr().err
    assert "env=SUITE/NAME" in err
    assert "Did you mean 'evaluate'?" in err


def test_a_missing_extra_comes_with_its_install_command(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert mpo_command(CARTPOLE, "log.wandb=true") == 2
    assert 'pip install ".[wandb]"' in capsys.readouterr().err


def test_a_folder_with_other_peoples_files_is_not_overwritten(capsys):
    Path("config.yaml").write_text("mine")
    assert mpo_command(CARTPOLE, "run_dir=.") == 2
    assert "not a run" in capsys.readouterr().err
    assert Path("config.yaml").read_text() == "mine"


@pytest.mark.parametrize("given", ["1e6", "1_000_000", "1000000", "'1e6'"])
def test_ways_to_write_a_million(given, capsys):
    assert repr(resolved(capsys, CARTPOLE, f"total_steps={given}")["total_steps"]) == "1000000"


@pytest.mark.parametrize("name", ["007", "1e3", "true", "a,b", "it's [mine]"])
def test_a_run_name_stays_text(name, capsys):
    assert resolved(capsys, CARTPOLE, f"run_dir={name}")["run_dir"] == name


def test_presets_apply_by_task_then_family_and_yield_to_what_is_given(capsys):
    assert (
        resolved(capsys, "env=GYMNAX/CartPole-v1")["system"] == resolved(capsys, CARTPOLE)["system"]
    )
    assert (
        resolved(capsys, CARTPOLE)["total_steps"]
        != resolved(capsys, "env=gymnax/snake")["total_steps"]
    )
    assert resolved(capsys, "env=brax/ant")["env"]["kwargs"] == {"backend": "spring"}
    given = resolved(capsys, "env.kwargs.backend=positional", "env=brax/ant", "network=separate")
    assert (given["env"]["kwargs"], given["network"]["shared"]) == (
        {"backend": "positional"},
        False,
    )
    assert given["preset"] == "cpu"
    assert resolved(capsys, "env=brax/ant", "preset=accelerator")["num_envs"] > given["num_envs"]


@pytest.mark.parametrize(
    ("task", "envs"), [("tests.tasks:Detour", 16), ("benchmarks.scaled:CartPole", 128)]
)
def test_a_task_of_ones_own_gets_an_accelerators_sizes_only_if_it_is_in_jax(task, envs):
    config = layers.resolve_settings(MPO, {"env": f"python/{task}", "preset": "accelerator"})
    assert (config.num_envs, config.overlap_kernels) == (envs, True)


def test_a_grid_is_compiled_with_full_effort():
    vmpo, given = catalogue.find_system("vmpo"), {"env": "gymnax/cartpole"}
    assert layers.resolve_settings(vmpo, given).compile_effort == "low"
    grid = {"grid": {"system": {"gamma": [0.9, 0.99]}}}
    assert layers.resolve_settings(vmpo, given | grid).compile_effort == "full"


def test_every_preset_is_valid():
    for file in (ROOT / "configs/presets").iterdir():
        system = MPO if file.stem == "every_system" else catalogue.find_system(file.stem)
        for entry in yaml.safe_load(file.read_text()):
            sections = {"settings", "cpu", "accelerator", "large", "quick", "memory", "offline"}
            sections |= {"one_action", "many_actions", *(key for key in entry if "=" in key)}
            assert set(entry) <= {"envs", "if_continuous", "except", *sections}
            for preset in sections:
                assert layers.parse_run(system, entry.get("settings", {}), entry.get(preset, {}))


def test_a_presets_size_is_rounded_up_to_the_devices_with_a_notice():
    chosen = resolve_run(MPO, {"env": "gymnax/cartpole"}, jax.devices()[:3])
    assert (chosen.config.num_envs, chosen.config.system.batch_size) == (18, 129)
    assert (
        "num_envs=16 does not divide over 3 devices, so it is rounded up to 18." in chosen.notices
    )


def test_a_presets_buffer_grows_to_hold_the_environments():
    chosen = resolve_run(MPO, {"env": "gymnax/cartpole", "num_envs": 20_000})
    assert chosen.config.system.buffer_size == 160_000
    assert "too small for num_envs=20000" in chosen.notices[0]


def test_files_of_the_users_own(capsys):
    files = {
        "experiment/slow": "# @package _global_\nsystem: {learning_rate: 3e-5}\nseed: 4",
        "network/wide": "torso: [512]",
        "env/heavy": "name: gymnax/pendulum\nkwargs: {g: 20}",
    }
    for name, text in files.items():
        Path("mine", name).parent.mkdir(parents=True)
        Path("mine", f"{name}.yaml").write_text(text, "utf-8-sig", newline="\r\n")
    words = ["--config-dir", "mine", "+experiment=slow", "network=wide", "env=heavy", "seed=5"]
    config = resolved(capsys, *words)
    assert (config["system"]["learning_rate"], config["seed"]) == (3e-5, 5)
    assert (config["network"]["torso"], config["env"]["kwargs"]) == ([512], {"g": 20})
    assert config["total_steps"] == resolved(capsys, "env=gymnax/pendulum")["total_steps"]


def test_ids_that_share_their_first_word_are_different_tasks():
    ids = ["Navix-Empty-5x5-v0", "Navix-DoorKey-8x8-v0", "Breakout-MinAtar"]
    assert [short_name(x) for x in ids] == ["navix-empty-5x5", "navix-doorkey-8x8", "breakout"]
    assert [find_task("a", x, ids) for x in ("navix-doorkey-8x8", "breakout")] == ids[1:]


def test_every_minatar_game_has_its_preset_and_records_its_sticky_actions():
    games = [resolve_run(MPO, {"env": f"gymnax/{x}-MinAtar"}) for x in ("Seaquest", "Breakout")]
    assert games[0].config.system == games[1].config.system
    assert run_info.provenance(build(games[0]), ())["env"]["sticky_actions"] == 0
