"""Tests run on four CPU devices, and share one compilation cache with their subprocesses.

With `TEST_ON_GPU=1` they run on the GPUs instead, and skip what needs more than there are.
"""

import contextlib
import gc
import os
import tempfile
from importlib import metadata

import pytest

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
# Tiny programs spend their time being compiled, which these flags make three times as fast.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
if metadata.version("jaxlib").startswith("0.10."):  # Later releases may lack these flags.
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
    os.environ["XLA_FLAGS"] += " --xla_cpu_parallel_codegen_split_count=1"
if ON_GPU := bool(os.getenv("TEST_ON_GPU")):
    os.environ["JAX_PLATFORMS"] = "cuda,cpu"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The workers share the card.
    os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"  # The tolerances are float32's.
    os.environ["XLA_FLAGS"] = "--xla_gpu_exclude_nondeterministic_ops --xla_gpu_autotune_level=0"
    os.environ["XLA_FLAGS"] += " --xla_gpu_enable_dynamic_slice_fusion=false"  # As a run has it.
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
if "PYTEST_XDIST_WORKER" not in os.environ:  # Workers inherit the folder.
    _cache = tempfile.TemporaryDirectory(prefix="stoix-like-tests-")
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", _cache.name)

gc.set_threshold(100_000)  # As the command does.

pytest.register_assert_rewrite("tests.support")


# These start first, the longest at the head, so that the workers end together on short files.
LONGEST = "processes contract api actors ordinary_tasks formats learning runs damage hosts"
LONGEST += " looking_inside engines spo continuous_preset populations datasets callbacks manual"
LONGEST += " bucket tutorial settings memory accelerator_forms spaces search crashes examples dmc"


def pytest_collection_modifyitems(items):
    places = {f"test_{name}": place for place, name in enumerate(LONGEST.split())}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))
    gc.freeze()  # What has been imported is never garbage.


def pytest_sessionfinish():
    gc.freeze()  # Or pytest and Python would search all that is left for garbage, several times.


@pytest.fixture(autouse=True, scope="session")
def threefry_patch():
    """Runs in this process keep JAX's own threefry. Ours is slower without XLA's optimiser."""
    from stoix_like.platform import patches

    patch = patches._unrolled_threefry
    with patches.attribute_replaced(patches, "_unrolled_threefry", contextlib.nullcontext):
        yield patch


@pytest.fixture(autouse=ON_GPU, scope="session")
def cpu_presets():
    """Tests are written for the sizes of these."""
    from stoix_like.config import layers
    from stoix_like.platform import patches

    with patches.attribute_replaced(layers, "_has_accelerator", lambda: False):
        yield


@pytest.fixture
def unrolled_threefry(threefry_patch, monkeypatch):
    """Brings the patch back, for a run that must have the same bits as one in another process.

    The random integers are the same either way, but the floats made from them round differently.
    """
    monkeypatch.setattr("stoix_like.platform.patches._unrolled_threefry", threefry_patch)


@pytest.fixture(autouse=True)
def blank_curves(request, monkeypatch):
    """Spares the default tier's many tiny runs Matplotlib. Those of a shared fixture still draw."""
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr("stoix_like.experiment.callbacks.curve.draw", lambda *_: b"")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
