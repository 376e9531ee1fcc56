"""Whole runs through the command line, in this process: what they write, and how they resume."""

import contextlib
import io
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import matplotlib.image
import numpy as np
import orbax.checkpoint as ocp
import pytest
import yaml
from etils import epath
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from stoix_like.runtime.anakin.learner import Anakin
from stoix_like.storage import checkpoints
from stoix_like.storage.run_directory import RunDirectory
from systems.mpo import MPO
from tests import support
from tests.support import (
    TINY,
    assert_same_bits,
    info,
    lines,
    mpo_command,
    saved_state,
    scores,
    steps_saved,
    tool_command,
    train,
    untimed_lines,
)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """An unbroken run with every checkpoint kept, and what it printed."""
    run = tmp_path_factory.mktemp("whole") / "run"
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = mpo_command(
            *TINY, f"run_dir={run}", "checkpoint.every_steps=64", "checkpoint.keep_last=9"
        )
    assert status == 0
    run.with_name("printed").write_text(printed.getvalue())
    return run


@pytest.fixture
def copy(whole):
    return shutil.copytree(whole, Path("copy"))


def evaluations(run):
    return {line["step"]: line["eval/return"] for line in lines(run) if "eval/return" in line}


def test_the_run_directory(whole):
    facts = info(whole)
    assert (facts["format_version"], facts["status"], facts["step"]) == (1, "finished", 320)
    assert facts["devices"] == ["cpu"] * 4
    assert facts["versions"]["jax"] == jax.__version__
    assert facts["env"]["version"] == facts["versions"]["gymnax"]
    assert (facts["env"]["time_limit"], facts["env"]["precision"]) == (500, "highest")
    assert "env=gymnax/cartpole" in facts["command"]
    assert set(facts["git"]) == {"commit", "dirty"}
    assert min(facts["peak_memory_mb"], facts["compile_seconds"]) > 0
    assert steps_saved(whole) == [64, 128, 192, 256, 320]
    assert matplotlib.image.imread(whole / "learning_curve.png").std() > 0
    for file in filter(Path.is_file, whole.rglob("*")):
        assert str(whole.parent).encode() not in file.read_bytes(), file
        assert str(support.ROOT).encode() not in file.read_bytes(), file


def test_the_metrics(whole):
    assert all({"step", "seed", "wall_s"} <= set(line) for line in lines(whole))
    training = [line for line in lines(whole) if "train/return" in line]
    assert [line["step"] for line in training] == list(evaluations(whole)) == [128, 256, 320]
    names = "train/steps_per_s loss/critic loss/policy dual/temperature dual/alpha_policy kl/policy"
    assert {*names.split(), "kl/e_step", "kl/e_step_budget"} <= set(training[0])
    config = yaml.safe_load((whole / "config.yaml").read_text())
    for line in training:  # The first one covers the warm-up, which must not dilute its means.
        assert line["kl/policy_budget"] == config["system"]["epsilon_policy"]
    ends = saved_state(whole, 128)["buffer_state"]["experience"]["done"]
    assert training[0]["train/episodes"] == ends.sum() > 0
    lengths = [np.flatnonzero(row)[-1] + 1 for row in ends if row.any()]
    assert training[0]["train/return"] == pytest.approx(sum(lengths) / ends.sum(), rel=1e-5)


def test_what_a_person_sees(whole):
    printed = whole.with_name("printed").read_text()
    for text in ("seed 0", "4 x cpu", "num_envs 4", "step 128/320", "steps/s", "left", "Finished"):
        assert text in printed
    assert printed.rstrip().endswith(f"-m stoix_like evaluate {whole}")
    assert "\x1b" not in printed


def test_checkpoints_are_laid_out_like_the_reference(whole):
    """Apart from the network's layers, the normalisers, and what only a search stores."""

    def outline(path):
        before, found, _ = path.partition("/params/shared_torso/")
        return before if found else None if "_head/" in path else path

    both = (support.saved_paths(whole), support.REFERENCE_PATHS)
    ours, reference = ({outline(path) for path in paths} for paths in both)
    stored = "learner_state/buffer_state/experience/"
    assert {path.removeprefix(stored).split("/")[0] for path in reference - ours} == {
        *("sampled_actions", "search_value", "search_policy", "advantages", "info")
    }
    extra = {p.removeprefix(stored).removeprefix("learner_state/params/") for p in ours - reference}
    assert {path.split("/")[0] for path in extra} == {
        *("observation_stats", "value_stats", "next_obs", "log_prob")
    }


def test_plain_orbax_reads_a_checkpoint_and_no_leaf_has_a_device_axis(whole):
    manager = ocp.CheckpointManager(
        whole / "checkpoints", options=ocp.CheckpointManagerOptions(read_only=True)
    )
    state = manager.restore(320).state["learner_state"]
    assert state["params"]["dual_params"]["log_temperature"].shape == (1,)
    assert state["buffer_state"]["experience"]["obs"]["agent_view"].shape == (4, 50, 4)
    adam = state["opt_states"]["ac_opt_state"][1][0]
    assert adam["count"] == 18
    assert all(leaf.any() for leaf in jax.tree.leaves((adam["mu"], adam["nu"])))


def test_a_crashed_run_resumes_to_the_same_state_and_lines(whole, copy):
    """Its last checkpoint lies between two lines. Later lines were written, the last in part."""
    for step in (256, 320):
        (copy / f"checkpoints/{step}").rename(copy / f"checkpoints/{step}.orbax-checkpoint-tmp")
    with (copy / "metrics.jsonl").open("a") as file:
        file.write('{"step": 38')
    assert mpo_command(*TINY, "run_dir=./copy") == 0
    assert_same_bits(saved_state(copy), saved_state(whole))
    assert untimed_lines(copy) == untimed_lines(whole)
    assert not list(copy.glob("checkpoints/*tmp"))


def test_evaluating_and_saving_do_not_change_training(whole):
    other = ["eval.every_steps=0", "log.every_steps=32", "checkpoint.every_seconds=1e-9"]
    assert mpo_command(*TINY, *other, "run_dir=20261225") == 0
    assert_same_bits(saved_state("20261225"), saved_state(whole))
    assert steps_saved("20261225") == [288, 320]
    assert len(lines("20261225")) == 11


def test_config_yaml_repeats_the_run(whole):
    assert (
        mpo_command("--config-dir", str(whole), "--config-name", "config", "run_dir=a (2)=é") == 0
    )
    assert_same_bits(saved_state("a (2)=é"), saved_state(whole))


def test_a_finished_run_is_left_alone_and_a_longer_one_keeps_its_schedule(whole, copy, capsys):
    assert mpo_command(*TINY, "run_dir=copy") == 0
    assert "Already finished at step 320" in capsys.readouterr().out
    assert lines(copy) == lines(whole)

    assert mpo_command(*TINY, "run_dir=copy", "total_steps=4e2") == 0
    assert "Annealing ends at step 320" in capsys.readouterr().out
    before, after = saved_state(whole), saved_state(copy)
    assert (info(copy)["step"], after["opt_states"]["ac_opt_state"][1][0]["count"]) == (416, 24)
    torsos = [state["params"]["ac_params"]["params"]["shared_torso"] for state in (before, after)]
    assert_same_bits(*torsos)  # The learning rate reached 0 at step 320, and stays there.


def test_a_resume_with_other_settings_is_refused_by_name(whole, copy, capsys):
    assert mpo_command(*TINY, "run_dir=copy", "seed=1", "system.gamma=0.5", "network=separate") == 2
    message = capsys.readouterr().err
    assert all(key in message for key in ("seed=1", "system.gamma=0.5", "network.shared"))
    assert info(copy) == info(whole)


def test_launches_in_the_same_second_get_folders_of_their_own():
    together = threading.Barrier(8)
    with ThreadPoolExecutor(8) as pool:
        made = pool.map(lambda _: (together.wait(), RunDirectory.fresh("mpo"))[1], range(8))
        assert len({directory.path for directory in made}) == len(list(Path("runs").iterdir())) == 8


def test_a_nan_stops_the_run_and_leaves_the_last_good_checkpoint(capsys):
    words = ["system.learning_rate=1e30", "checkpoint.every_steps=32", "run_dir=run"]
    assert mpo_command(*TINY, *words) == 1
    told = "error: params/value_stats/variance is not finite at step 64.\n"
    assert capsys.readouterr().err == told
    assert (info("run")["status"], steps_saved("run")) == ("failed", [32])
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(saved_state("run")))


def test_a_run_compiles_its_learner_once_and_resumes_on_other_devices(whole, copy, monkeypatch):
    traces = []
    iterate = Anakin._iterate
    monkeypatch.setattr(Anakin, "_iterate", lambda *args: (traces.append(1), iterate(*args))[1])
    train(MPO, {"run_dir": "copy", "total_steps": 500}, devices=2, shared=False)
    assert (len(traces), len(info(copy)["devices"]), info(copy)["step"]) == (1, 2, 512)


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2, 4])
def test_the_environments_own_counters_agree_with_the_log(devices):
    network, system = {"torso": [], "critic_head": []}, {"updates": 1, "batch_size": 4}
    overrides = {
        "env": "probe/endless",
        "total_steps": 10_007,
        "network": network,
        "system": system,
    }
    run = train(MPO, overrides, devices)
    counted = saved_state(run)["env_state"]["env_state"]["probe_env_state"].sum()
    assert counted == lines(run)[-1]["step"] == info(run)["step"] == 10_112  # Rollouts of 128.
    assert run.parent == Path("runs")


def test_evaluate_needs_only_the_path_and_repeats_the_last_evaluation(whole, copy, capsys):
    moved = copy.rename("moved=1")
    result = scores(capsys, moved)
    assert (result["step"], result["mean_return"]) == (320, evaluations(whole)[320])
    assert result["returns"] == result["lengths"]
    assert len(result["returns"]) == 5
    assert result["interval"][0] <= result["mean_return"] <= result["interval"][1]
    earlier = scores(capsys, moved / "checkpoints/128")
    assert earlier == scores(capsys, moved, "checkpoint=128")
    assert (earlier["step"], earlier["mean_return"]) == (128, evaluations(whole)[128])
    assert tool_command("evaluate", moved) == 0
    assert "95% interval" in capsys.readouterr().out


def test_evaluate_finds_the_best_checkpoint_whatever_the_log_says(copy, capsys):
    best = max((x["eval/return"], x["step"]) for x in lines(copy) if "eval/return" in x)[1]
    changed = [
        x | {"eval/return": 99 * (x["step"] != best)} for x in lines(copy) if "eval/return" in x
    ]
    (copy / "metrics.jsonl").write_text("".join(f"{json.dumps(x)}\n" for x in changed))
    assert scores(capsys, copy, "checkpoint=best")["step"] == best


def test_evaluates_options(whole, capsys):
    sampled = [scores(capsys, whole, "greedy=false", "episodes=7", f"seed={s}") for s in (1, 1, 2)]
    assert len(sampled[0]["returns"]) == 7
    assert sampled[0]["returns"] == sampled[1]["returns"] != sampled[2]["returns"]
    assert scores(capsys, whole, "env.kwargs.max_steps_in_episode=3")["lengths"] == [3] * 5


@pytest.mark.parametrize(
    ("words", "told"),
    [
        (["nowhere"], "nowhere does not exist"),
        (["."], "neither a run directory"),
        ([], "one PATH"),
        (["copy", "episdes=3"], "'episodes'"),
        (["copy", "search=true"], "mpo does not"),
        (["copy", "episodes=0"], "at least 1"),
        (["copy", "checkpoint=100"], "64, 128"),
        (["copy", "env=gymnax/acrobot"], "(6,) and 3 discrete actions, but the policy is for"),
    ],
)
def test_evaluate_refuses(copy, capsys, words, told):
    assert tool_command("evaluate", *words) == 2
    assert told in capsys.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "told"),
    [
        ("name: mpo", "name: mppo", "has system.name=mppo for mpo"),
        ("seed: 0", "seed: [", "config.yaml cannot be read"),
        ("shared: true", "shared: false", "has network.shared=false for true"),
    ],
)
def test_a_spoilt_config_is_explained_and_passed_over(copy, capsys, old, new, told):
    (copy / "config.yaml").write_text((copy / "config.yaml").read_text().replace(old, new))
    assert tool_command("evaluate", copy) == 0
    assert told in capsys.readouterr().err


def test_a_run_directory_edited_on_windows_reads_the_same(whole, copy, capsys):
    for name in ("config.yaml", "run.json", "metrics.jsonl"):
        (copy / name).write_text((copy / name).read_text() + "\n", "utf-8-sig", newline="\r\n")
    assert scores(capsys, copy, "checkpoint=best") == scores(capsys, whole, "checkpoint=best")


def test_awkward_leaves_make_the_round_trip():
    state = {
        "rng": jax.random.key(3),
        "none": None,
        "t": (jax.numpy.zeros((4, 0)), jax.numpy.ones(2, bool)),
    }
    writer = checkpoints.CheckpointWriter(epath.Path("ckpt"), 1, 0, checkpoints.Scores({}, set()))
    writer.save(1, state, {})
    writer.settle()
    like = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), state
    )
    restored = checkpoints.restore(epath.Path("ckpt").rename("moved") / "1", like)
    assert restored.pop("rng") == state.pop("rng")
    assert_same_bits(restored, state)


def test_tensorboard_and_offline_weights_and_biases(whole, monkeypatch):
    import wandb

    started, init = [], wandb.init
    monkeypatch.setattr(wandb, "init", lambda **x: started.append(init(**x)) or started[0])
    try:
        words = ["log.tensorboard=true", "log.wandb=true", "log.wandb_tags=[my_tag]"]
        words += [f"log.wandb_{key}=my_{key}" for key in ("entity", "name", "group")]
        assert mpo_command(*TINY, *words, "run_dir=run") == 0
    finally:
        wandb.teardown()
    events = EventAccumulator("run/tensorboard").Reload().Scalars("eval/return")
    assert {event.step: event.value for event in events} == pytest.approx(evaluations(whole))
    (record,) = Path("wandb").glob(f"offline-run-*/run-{info('run')['id']}.wandb")
    assert record.read_bytes().count(b"eval/return_min") >= 3
    assert b"epsilon_policy" in record.read_bytes()
    expected = {"entity": "my_entity", "name": "my_name", "group": "my_group", "tags": ("my_tag",)}
    assert {key: getattr(started[0], key) for key in expected} == expected


def test_multirun_gives_each_job_a_run_directory(whole):
    assert mpo_command("--multirun", *TINY, "seed=0,1", "run_dir=sweep") == 0
    assert untimed_lines("sweep/0") == untimed_lines(whole)
    assert {line["seed"] for line in lines("sweep/1")} == {1}
    assert sorted(path.name for path in Path().iterdir()) == ["sweep"]
