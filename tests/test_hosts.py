"""One run over several real processes, which meet on loopback."""

import signal
import socket
from pathlib import Path

import jax
import numpy as np
import pytest

from stoix_like.platform.cluster import running_on_one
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
    steps_saved,
    tool_command,
    untimed_lines,
    wait_for,
)

WALK = ["env=gymnasium/tests.tasks:Walk-v0", "actors.workers=0"]
ENDLESS = ["total_steps=1e9", "eval.every_steps=0", "checkpoint.every_seconds=0.5"]


def pair(*words, second=(), **options):
    """Two processes with two devices each."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        keys = [f"cluster.coordinator=127.0.0.1:{probe.getsockname()[1]}", "cluster.processes=2"]
    words = ["-m", "systems.mpo", *TINY, "anneal_steps=320", "run_dir=run", *keys, *words]
    two = {"JAX_NUM_CPU_DEVICES": "2"}
    return [
        launch(*words, "cluster.timeout=10", "cluster.process=0", env=two),
        launch(*words, "cluster.timeout=10", "cluster.process=1", *second, env=two, **options),
    ]


def assert_agrees_with_one_process(*words):
    assert mpo_run(*TINY, *words, "run_dir=one") == 0
    for ours, theirs in zip(
        *(jax.tree.leaves(saved_state(x)) for x in ("run", "one")), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
    assert untimed_lines("run") == [pytest.approx(x, 1e-4, 1e-5) for x in untimed_lines("one")]


@pytest.mark.usefixtures("unrolled_threefry")
def test_two_processes_agree_with_one_and_save_together():
    (status, shown, _), (other_status, other_shown, _) = map(finish, pair())
    assert (status, other_status) == (0, 0)
    assert "4 x cpu in 2 processes" in shown
    assert "Finished" in shown
    assert "Finished" not in other_shown
    assert_agrees_with_one_process()


@pytest.mark.slow
def test_a_signal_to_one_process_stops_both_and_the_run_resumes_on_one():
    assert [finish(x)[0] for x in pair()] == [0, 0]
    first, second = pair(*ENDLESS)
    wait_for(lambda: steps_saved("run")[-1] > 320, second)
    second.send_signal(signal.SIGTERM)  # Only one hears of the preemption.
    assert [finish(x)[0] for x in (first, second)] == [143, 143]
    step = steps_saved("run")[-1]
    assert (info("run")["status"], info("run")["step"]) == ("interrupted", step)
    assert mpo_run("run_dir=run", f"total_steps={step + 64}") == 0
    assert (info("run")["processes"], lines("run")[-1]["step"]) == (1, step + 64)


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_when_one_is_killed_the_other_exits_and_the_run_resumes(victim):
    both = pair(*ENDLESS)
    wait_for(lambda: steps_saved("run"), both[0])
    both[victim].kill()
    assert [finish(x, timeout=60)[0] != 0 for x in both] == [True, True]
    step = steps_saved("run")[-1]
    assert mpo_run("run_dir=run", f"total_steps={step + 64}") == 0
    assert info("run")["step"] == step + 64


@pytest.mark.slow
@pytest.mark.parametrize("words", [WALK, ["num_seeds=3"]], ids=["gymnasium", "population"])
@pytest.mark.usefixtures("unrolled_threefry")
def test_a_resume_over_two_processes_agrees_with_one_unbroken(words):
    for steps in (128, 320):
        assert [finish(x)[0] for x in pair(*words, f"total_steps={steps}")] == [0, 0]
    assert_agrees_with_one_process(*words)


@pytest.mark.slow
def test_damage_in_one_processs_shard_sends_both_to_the_older_checkpoint():
    large = ["num_envs=4096", "system.buffer_size=65536", "total_steps=65536"]  # Or it is inlined.
    assert [finish(x)[0] for x in pair(*large, "checkpoint.every_steps=1")] == [0, 0]
    whole = saved_state("run")
    for file in Path("run/checkpoints/65536/state/ocdbt.process_1/d").iterdir():
        file.write_bytes(b"")
    (status, _, told), (other_status, _, _) = map(finish, pair(*large))
    assert (status, other_status) == (0, 0)
    assert "step 32768 is used" in told
    assert_same_bits(saved_state("run"), whole)


@pytest.mark.slow
def test_each_process_reads_its_share_of_a_dataset_and_resumes_exactly():
    assert mpo_run(*TINY, "run_dir=teacher") == 0
    assert tool_command("record", "teacher", "dataset=shown-v0", "episodes=9") == 0
    words = ["dataset=shown-v0", "dataset.statistics=quantiles"]
    for more in ("total_steps=128", "total_steps=320", "run_dir=unbroken"):
        assert [finish(x)[0] for x in pair(*words, more)] == [0, 0]
    assert_same_bits(saved_state("run"), saved_state("unbroken"))
    assert mpo_run("run_dir=run", "total_steps=384") == 0  # On one, with the same checksum.
    assert mpo_run(*TINY, *words, "run_dir=one") == 0
    ours, theirs = (saved_state(x)["params"]["observation_stats"] for x in ("run", "one"))
    assert ours["variance"] == pytest.approx(theirs["variance"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("second", "cause"),
    [("seed=1", "process 1 has 1"), ("run_dir=elsewhere", "shared file system")],
)
def test_processes_that_differ_are_all_refused(second, cause):
    for status, _, told in map(finish, pair(second=[second])):
        assert status == 2
        assert cause in told


@pytest.mark.slow
def test_a_process_that_waits_in_vain_says_so():
    first, second = pair("cluster.start_timeout=3", second=["cluster.process=2"])
    assert finish(second)[0] == 2
    status, _, told = finish(first)
    assert status == 1
    assert "did not all reach" in told


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, False),
        ({"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4"}, False),  # A batch script, before its srun.
        ({"SLURM_STEP_NUM_TASKS": "1"}, False),
        ({"SLURM_STEP_NUM_TASKS": "2"}, True),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, False),  # No chips.
        ({"TPU_ML_PLATFORM": "JAX"}, True),
        (
            {"TPU_ML_PLATFORM": "JAX", "TPU_WORKER_HOSTNAMES": "a,b", "TPU_SKIP_MDS_QUERY": "1"},
            True,
        ),
        ({"TPU_ML_PLATFORM": "JAX", "TPU_WORKER_HOSTNAMES": "localhost"}, False),
        ({"TPU_ML_PLATFORM": "JAX", "TPU_VISIBLE_CHIPS": "0"}, False),
        ({"TPU_ML_PLATFORM": "JAX", "JAX_PLATFORMS": "cpu"}, False),
    ],
)
def test_a_cluster_is_looked_for_only_on_one(variables, expected):
    assert running_on_one(variables) == expected


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("cluster.processes=2", "cluster.coordinator and cluster.process"),
        ("cluster.processes=2 cluster.process=0 cluster.coordinator=localhost", "HOST:PORT"),
        ("cluster.processes=2 cluster.process=2 cluster.coordinator=localhost:1", "below"),
    ],
)
def test_a_mistake_is_refused(words, cause, capsys):
    assert mpo_command(*TINY, *words.split()) == 2
    assert cause in capsys.readouterr().err
