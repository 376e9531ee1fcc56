"""Tests run on four CPU devices, and share one compilation cache with their subprocesses."""

import gc
import os
import tempfile
from importlib import metadata

import pytest

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
# Tiny programs spend their time being compiled, which these flags make three times as fast.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
if metadata.version("jaxlib").startswith("0.10."):  # Later releases have no such flag.
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
if "PYTEST_XDIST_WORKER" not in os.environ:  # Workers inherit the folder.
    _cache = tempfile.TemporaryDirectory(prefix="stoix-like-tests-")
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", _cache.name)

gc.set_threshold(100_000)  # As the command does.

pytest.register_assert_rewrite("tests.support")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
