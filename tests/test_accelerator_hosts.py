"""What surrounds an accelerator: its caches, its cluster, its memory and its large checkpoints."""

import os
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from etils import epath

from stoix_like.cli import tools
from stoix_like.config import layers
from stoix_like.core.errors import RunError
from stoix_like.experiment.loop import Loop
from stoix_like.platform import cluster, compilation, costs, patches
from stoix_like.storage import checkpoints, trees
from stoix_like.sweep import ledger
from stoix_like.sweep.engines import slurm
from systems.mpo import MPO
from tests.support import (
    TINY,
    assert_same_bits,
    built,
    copy_of,
    cut_short,
    mpo_run,
    saved_state,
    scores,
    steps_saved,
    tool_command,
    untimed_lines,
)


def test_determinism_asks_only_a_gpu_for_other_kernels():
    (added,) = compilation.options_for("gpu", True).keys() - compilation.options_for("gpu", False)
    assert added == "xla_gpu_exclude_nondeterministic_ops"
    assert not compilation.options_for("cpu", True)
    options = compilation.options_for("gpu", True)  # XLA refuses an option that it does not know.
    assert compilation.start(jax.jit(abs).lower(-1), options=options).result()(-1) == 1


@pytest.mark.parametrize(
    ("preset", "devices", "overlaps"),
    [("accelerator", 1, True), ("accelerator", 2, False), ("cpu", 1, False)],
)
def test_the_accelerator_preset_overlaps_kernels_on_one_gpu(preset, devices, overlaps, monkeypatch):
    options_for = compilation.options_for
    monkeypatch.setattr(compilation, "options_for", lambda _, *rest: options_for("gpu", *rest))
    given = {"env": "gymnax/cartpole", "preset": preset}
    options = built(MPO, given, jax.devices()[:devices]).runtime.options
    assert (compilation.OVERLAP.items() <= options.items()) == overlaps
    assert compilation.start(jax.jit(abs).lower(-1), options=options).result()(-1) == 1


def test_gpus_on_several_processes_cache_only_in_a_bucket_and_without_their_tuning(monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    before = dict(jax.config.values)
    with patches.for_a_run():
        assert "in a bucket" in compilation.enable_cache()
        assert not jax.config.values["jax_enable_compilation_cache"]
    with patches.for_a_run():
        jax.config.update("jax_compilation_cache_dir", "gs://research/cache")  # Never opened.
        assert compilation.enable_cache() is None
        assert jax.config.values["jax_persistent_cache_enable_xla_caches"] == "none"
    assert jax.config.values == before


def test_a_lone_tpu_vm_trains_though_jax_is_in_use_and_a_slice_is_refused(monkeypatch):
    jax.devices()  # So JAX refuses to join, before it looks for any cluster.
    monkeypatch.setattr(cluster, "running_on_one", lambda environment: True)
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    with patches.for_a_run():
        cluster.join(cluster.ClusterConfig())
        monkeypatch.setattr(jax, "process_count", lambda: 2)
        with pytest.raises(RunError, match="before any JAX"):
            cluster.join(cluster.ClusterConfig())


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, False),
        ({"CUDA_VISIBLE_DEVICES": "0"}, True),
        ({"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_GPUS_PER_TASK": "2"}, True),
        ({"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_STEP_NUM_NODES": "4"}, True),
    ],
)
def test_a_slurm_task_takes_all_gpus_that_it_sees_unless_it_shares_them(variables, expected):
    step = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NUM_NODES": "1"}
    assert cluster.owns_its_gpus(step | variables) == expected


def test_a_job_is_submitted_without_the_coordinators_own_job(monkeypatch):
    variables = {"SLURM_CPU_BIND": "mask", "SLURM_CONF": "slurm.conf", "SBATCH_ACCOUNT": "lab"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with slurm._outside_any_job():
        assert variables.keys() - os.environ.keys() == {"SLURM_CPU_BIND"}
    assert variables.items() <= os.environ.items()


@pytest.mark.parametrize(
    ("verb", "left"), [("inspect", "cpu"), ("export", "cpu"), ("evaluate", "")]
)
def test_verbs_that_only_read_files_leave_the_accelerator_to_the_run(verb, left, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "")
    monkeypatch.setattr(sys, "argv", ["stoix-like", verb, "run"])
    monkeypatch.setattr(tools, "run_and_exit", lambda command: None)
    tools.main()
    assert os.environ["JAX_PLATFORMS"] == left


def test_host_tasks_act_on_the_cpu_unless_they_are_given_devices():
    given = {"env": "gymnasium/CartPole-v1", "preset": "accelerator"}
    assert layers.resolve_settings(MPO, given).actors.on_cpu
    assert not layers.resolve_settings(MPO, given | {"actors": {"devices": [0]}}).actors.on_cpu


def test_a_program_whose_peak_does_not_fit_is_refused(monkeypatch, capsys):
    monkeypatch.setattr(costs, "peak_bytes", lambda program: 10**15)
    assert mpo_run(*TINY, "run_dir=run") == 2
    assert "the learner's program needs 4,000,000.0 GB" in capsys.readouterr().err


def test_a_checksum_on_the_device_is_that_of_the_host(monkeypatch):
    values = np.random.default_rng(0).normal(size=(50, 3)) * 100
    tree = {x: jax.numpy.asarray(values, x) for x in ("float32", "bfloat16", "int8", "bool")}
    on_host = trees.checksums(tree)
    monkeypatch.setattr(trees, "is_summed_in_place", lambda array: True)
    assert trees.checksums(tree) == on_host


def test_a_finished_sweep_reads_back_only_checkpoints_that_were_touched(monkeypatch):
    book, read, contents = ledger.Ledger(epath.Path(copy_of("sweep"))), [], ledger._contents
    job, inputs, _ = book.read_order(next(Path("sweep/ledger").glob("train*")).name)
    book.write_record(job, inputs)
    monkeypatch.setattr(ledger, "_contents", lambda x: read.append(str(x)) or contents(x))
    assert book.intact(job, inputs)
    assert read
    assert not any("checkpoints" in path for path in read)
    file = next(Path("sweep").glob("runs/*/checkpoints/*/state/_METADATA"))
    file.write_text(file.read_text().swapcase())
    assert not book.intact(job, inputs)


def test_best_checkpoints_without_replay_are_evaluated_but_never_resumed_from(monkeypatch, capsys):
    words = [*TINY, "eval.every_steps=64", "checkpoint.keep_best=9", "checkpoint.every_steps=192"]
    assert mpo_run(*words, "run_dir=whole") == 0
    words.append("checkpoint.replay_in_best=false")
    with monkeypatch.context() as patch:
        advance = Loop._advance
        patch.setattr(Loop, "_advance", lambda x, y: advance(x, y) if x.step < 256 else 1 / 0)
        assert mpo_run(*words, "run_dir=run") == 1
    light = [x for x in steps_saved("run") if "buffer_state" not in saved_state("run", x)]
    assert (steps_saved("run"), light) == ([64, 128, 192, 256], [128, 256])
    assert scores(capsys, "run")["step"] == 256

    cut_short(shutil.copytree("run", Path("hurt")) / "checkpoints/192")
    for run in ("run", "hurt"):
        assert mpo_run(*words, f"run_dir={run}") == 0
        assert_same_bits(saved_state(run), saved_state("whole"))
        assert untimed_lines(run) == untimed_lines("whole")
    assert sorted(x.name for x in Path("hurt/damaged").glob("[0-9]*")) == ["128", "192", "256"]
    assert tool_command("inspect", "run/checkpoints/128") == 0


def test_a_best_checkpoint_stays_until_a_resume_would_keep_a_better_one():
    writer = checkpoints.CheckpointWriter(
        epath.Path("checkpoints"), 1, 1, checkpoints.Scores({}, set())
    )
    kept = []
    for step, score, light in [(1, 5, False), (2, 1, False), (3, 9, True), (3, 9, False)]:
        writer.note_returns(step, [score])
        writer.save(step, {"x": np.ones(1)}, {"for_evaluation": light})
        writer.settle()
        kept.append(steps_saved("."))
    assert kept == [[1], [1, 2], [1, 2, 3], [3]]
