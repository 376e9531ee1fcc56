"""Stand-ins for GPUs and TPUs that are not there, for which their real compilers can compile."""

import importlib.util
import math
import os
import re
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from stoix_like.core.errors import UsageError, first_line, require_extra, unknown

TPU_GIB = {"v4": 32, "v5e": 16, "v5p": 95, "v6e": 32}  # Of a chip, as Google documents it.
MAX_CHIPS, MAX_CARDS = 4096, 16
JAX_SHARE = 0.75  # Of a GPU's memory, which JAX takes unless XLA_PYTHON_CLIENT_MEM_FRACTION is set.
# Without these libtpu complains, writes logs, and locks other processes out.
_WITHOUT_CHIPS = {
    "TPU_ACCELERATOR_TYPE": "v5litepod-1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


class Card(NamedTuple):
    """What XLA needs to know of an NVIDIA GPU, under its own names for these figures."""

    generation: int  # The major number of its compute capability.
    device_memory_size: int
    memory_bandwidth: int
    core_count: int
    fpus_per_core: int
    clock_rate_ghz: float
    l2_cache_size: int
    shared_memory_per_core: int


GPUS = {  # The SXM forms.
    "h100": Card(9, 84_942_979_072, 3_352_320_000_000, 132, 128, 1.98, 50 * 2**20, 228 * 2**10),
    "a100": Card(8, 85_100_068_864, 2_039_040_000_000, 108, 64, 1.41, 40 * 2**20, 164 * 2**10),
    "a100_40gb": Card(8, 42_298_834_944, 1_555_200_000_000, 108, 64, 1.41, 40 * 2**20, 164 * 2**10),
}
_OF_EVERY_CARD = {
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}


class Target(NamedTuple):
    """The hardware that `compile_for` names."""

    devices: list[Any]
    capacity: int  # The bytes that a program may use on each.


def target_of(name: str) -> Target:
    """The GPUs of one host, such as `h100` or `a100:8`, or a TPU slice such as `v5e:2x4`."""
    kind, _, size = name.partition(":")
    if kind not in (*GPUS, *TPU_GIB):
        raise unknown("accelerator", kind, [*GPUS, *TPU_GIB])
    return _gpus(name, kind, size or "1") if kind in GPUS else _slice(name, kind, size)


def _gpus(name: str, kind: str, count: str) -> Target:
    if count not in map(str, range(1, MAX_CARDS + 1)):
        raise UsageError(f"compile_for={name} must have from 1 to {MAX_CARDS} cards, as {kind}:8.")
    if not importlib.util.find_spec("jax_cuda13_plugin"):
        require_extra("cuda", "jax_cuda12_plugin", f"compile_for={name}")
    card, share = GPUS[kind], float(os.getenv("XLA_PYTHON_CLIENT_MEM_FRACTION", JAX_SHARE))
    figures = card._asdict() | _OF_EVERY_CARD
    figures["shared_memory_per_block_optin"] = card.shared_memory_per_core - 2**10
    extension = "ACCELERATED_FEATURES" if (major := figures.pop("generation")) >= 9 else "NONE"
    listed = " ".join(f"{key}: {value}" for key, value in figures.items())
    description = f"""
        platform_name: "CUDA" device_description_str: "NVIDIA {kind.upper()}"
        dnn_version_info {{ major: 9 minor: 10 }}
        gpu_device_info {{
            {listed} cuda_compute_capability {{ major: {major} feature_extension: {extension} }}
        }}"""
    devices = _described(name, "", "cuda", target_config=description, topology=f"1x1x{count}")
    return Target(devices, int(share * card.device_memory_size))


def _slice(name: str, kind: str, size: str) -> Target:
    if not re.fullmatch(r"\d{1,4}(x\d{1,4}){1,2}", size):
        raise UsageError(f"compile_for={name} is not a slice such as v5e:2x4 or v4:2x2x1.")
    sides = [int(side) for side in size.split("x")]
    if len(sides) != (count := 2 if kind.endswith("e") else 3):
        raise UsageError(f"a {kind} slice has {count} sides, and compile_for={name} does not.")
    if not 0 < math.prod(sides) <= MAX_CHIPS:
        raise UsageError(f"compile_for={name} must have from 1 to {MAX_CHIPS:,} chips.")
    require_extra("tpu", "libtpu", f"compile_for={name}")
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"  # Or libtpu would look for a cloud's metadata server.
    for variable, value in _WITHOUT_CHIPS.items():
        os.environ.setdefault(variable, value)
    options: dict[str, Any] = {"chip_config_name": "megacore"} if kind == "v4" else {}  # As run.
    if min(sides[:2]) == 1:
        options["chips_per_host_bounds"] = (*sides, 1)[:3]
    return Target(_described(name, name, "tpu", **options), TPU_GIB[kind] * 2**30)


def _described(name: str, *arguments: str, **options: Any) -> list[Any]:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)  # Only real chips can read it back.
    try:
        return list(topologies.get_topology_desc(*arguments, **options).devices)
    except jax.errors.JaxRuntimeError as error:
        raise UsageError(f"JAX cannot compile for {name}: {first_line(error)}") from error
