"""Many seeds and settings in one program: each member is its own run, and harms no other."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import stoix_like
from stoix_like.platform import cpu
from tests.support import (
    TINY,
    assert_same_bits,
    finish,
    info,
    launch,
    lines,
    mpo_command,
    mpo_run,
    saved_state,
    scores,
    steps_saved,
    tool_command,
    untimed_lines,
)

# Members 0 to 3 are sound, and 4 and 5 diverge.
SIX = [
    *TINY,
    "seed=5",
    "num_seeds=2",
    "grid.system.learning_rate=[1e-3,3e-2,1e30]",
    "anneal_steps=320",
    "eval.greedy=false",  # Or such untrained members would score alike.
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("population") / "run"
    assert mpo_command(*SIX, f"run_dir={folder}") == 1
    return folder


def evaluations(run):
    return [line for line in lines(run) if "eval/return" in line]


def test_each_member_has_its_own_lines_and_one_nan_spoils_no_other(run):
    last = [(x["member"], x["seed"]) for x in evaluations(run) if x["step"] == 320]
    assert last == [(0, 5), (1, 6), (2, 5), (3, 6)]
    assert (info(run)["status"], info(run)["step"]) == ("failed", 320)
    assert [(x["member"], x["step"]) for x in info(run)["diverged"]] == [(4, 96), (5, 96)]
    for leaf in jax.tree.leaves(saved_state(run)["params"]):
        assert np.isfinite(leaf[:4]).all()
    assert mpo_run(*SIX, f"run_dir={run}") == 1  # It stays so, and trains no further.
    assert steps_saved(run)[-1] == 320


def test_a_member_trains_as_it_would_alone(run, monkeypatch):
    """Of four devices, two have the first three members and two have the others."""
    two = jax.devices()[:2]
    monkeypatch.setattr(jax, "devices", lambda *_: two)
    assert (
        mpo_run(*TINY, "seed=6", "system.learning_rate=3e-2", "eval.greedy=false", "run_dir=alone")
        == 0
    )
    together, alone = saved_state(run), saved_state("alone")
    for ours, theirs in zip(*map(jax.tree.leaves, (together, alone)), strict=True):
        np.testing.assert_allclose(ours[3], theirs, rtol=1e-3, atol=1e-4)
    own = [x for x in untimed_lines(run) if x.pop("member") == 3]
    assert own == [pytest.approx(x, rel=1e-3, abs=1e-4) for x in untimed_lines("alone")]


def test_a_resume_is_exact_with_diverged_members(run):
    assert mpo_run(*SIX, "total_steps=128", "run_dir=run") == 1
    assert mpo_run("total_steps=320", "run_dir=run") == 1
    assert_same_bits(saved_state("run"), saved_state(run))
    assert untimed_lines("run") == untimed_lines(run)


def test_a_member_is_evaluated_and_exported_alone(run, capsys):
    logged = {x["member"]: x["eval/return"] for x in evaluations(run)}
    assert len(set(logged.values())) > 1
    for member, mean in logged.items():
        assert scores(capsys, run, f"member={member}", "greedy=false")[
            "mean_return"
        ] == pytest.approx(mean)
    assert "member 0 of 6" in scores(capsys, run)["notes"][0]
    assert tool_command("export", run, "member=3", "out=export") == 0
    assert scores(capsys, "export", "greedy=false")["mean_return"] == pytest.approx(logged[3])
    assert stoix_like.load_policy(run, member=2)(np.zeros((7, 4))).shape == (7,)
    for path, member, cause in [
        (run, 4, "diverged"),
        (run, 6, "0 to 5"),
        ("export", 1, "one agent"),
    ]:
        assert tool_command("evaluate", path, f"member={member}") == 2
        assert cause in capsys.readouterr().err


def test_stopping_waits_for_every_member_and_the_best_goes_by_their_mean(run):
    by_step = {}
    for line in evaluations(run):
        by_step.setdefault(line["step"], []).append(line["eval/return"])
    assert max(by_step, key=lambda step: (np.mean(by_step[step]), step)) in steps_saved(run)
    goal = float(np.mean(by_step[128]))
    assert min(by_step[128]) < goal
    assert mpo_run(*SIX, f"stop_at_return={goal}", "run_dir=run") == 1  # Two members diverged.
    assert [x["member"] for x in info("run")["diverged"]] == [4, 5]
    assert info("run")["step"] == min([x for x in by_step if min(by_step[x]) >= goal] + [320])


def test_every_member_starts_from_init_from(run):
    words = [*SIX, "total_steps=32", f"init_from={run}", "run_dir=run"]
    assert mpo_run(*words) == 0
    first, source = (saved_state(x)["params"]["ac_params"] for x in ("run", run))
    for ours, theirs in zip(*map(jax.tree.leaves, (first, source)), strict=True):
        assert (ours == theirs[0]).all()


@pytest.mark.slow
def test_a_population_gets_a_device_for_each_core_and_resumes_on_others():
    env = {"JAX_NUM_CPU_DEVICES": "-1"}
    status, shown, _ = finish(
        launch("-m", "systems.mpo", *TINY, "num_seeds=2", "run_dir=run", env=env)
    )
    assert (status, "in 2 groups" in shown) == (0, len(cpu.cores()) > 1)
    assert mpo_run("run_dir=run", "total_steps=384") == 0


def test_on_gymnasium_members_train_one_after_another(capsys):
    words = [*TINY, "env=gymnasium/tests.tasks:Walk-v0", "anneal_steps=320", "actors.workers=0"]
    words += ["seeds=[7,3]", "total_steps=128", "run_dir=run"]
    assert mpo_run(*words) == 0
    assert [(x["member"], x["seed"]) for x in evaluations("run")] == [(0, 7), (1, 3)]
    result = scores(capsys, "run", "member=1", "allow=tests.tasks")
    assert (result["seed"], result["mean_return"]) == (3, evaluations("run")[1]["eval/return"])
    before = untimed_lines("run")
    shutil.move("run/members/1", "elsewhere")
    assert mpo_run(*words) == 2
    assert "member 1 has been trained" in capsys.readouterr().err
    shutil.move("elsewhere", "run/members/1")
    assert mpo_run(*words) == 0
    assert capsys.readouterr().out.count("Already finished") == 2
    assert (untimed_lines("run"), info("run")["status"]) == (before, "finished")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("num_seeds=0", "at least 1"),
        ("seeds=[1,2] num_seeds=2", "one or the other"),
        ("seeds=[1,1]", "1 twice"),
        ("seed=4294967295 num_seeds=2", "last seed"),
        ("grid.system.updates=[1,2]", "floats only"),
        ("grid.system.gama=[0.9]", "grid.system.gamma"),
        ("grid.system.gamma=[0.9,2]", "at most 1"),
        ("grid.system.gamma=[]", "no values"),
        ("num_seeds=4096 grid.system.gamma=[0.9,0.8]", "at most 4,096 members"),
    ],
)
def test_a_mistake_is_refused(words, cause, capsys):
    assert mpo_command(*TINY, *words.split()) == 2
    assert cause in capsys.readouterr().err
    assert not list(Path().iterdir())
