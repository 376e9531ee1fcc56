"""`compile_for`: the real TPU compiler says what a run needs of a slice that is not there."""

import math
import os
import re
from dataclasses import dataclass
from typing import Any

import jax
from jax.experimental import topologies
from rich.filesize import decimal

from stoix_like.config import layers
from stoix_like.config.presets import Layer
from stoix_like.core.errors import RunError, UsageError, first_line, require_extra, unknown
from stoix_like.core.system import System
from stoix_like.experiment.build import Experiment, build
from stoix_like.experiment.callbacks.console import overview
from stoix_like.experiment.resolve import resolve
from stoix_like.platform import compilation, costs
from stoix_like.platform.signals import Interrupts
from stoix_like.platform.terminal import Console

CAPACITY_GIB = {"v4": 32, "v5e": 16, "v5p": 95, "v6e": 32}  # Of a chip, as Google documents it.
MAX_CHIPS = 4096
# Without these libtpu complains, writes logs, and locks other processes out.
_WITHOUT_CHIPS = {
    "TPU_ACCELERATOR_TYPE": "v5litepod-1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}
_ADVICE = "Take a larger slice, or lower system.buffer_size, num_envs, num_seeds or the widths."


@dataclass(frozen=True)
class Needs:
    """What a run needs of each chip."""

    state_bytes: int
    peak_bytes: int
    flops_per_iteration: int
    collectives: list[costs.Collective]


def compile_for(system: type[System], overrides: Layer) -> None:
    """Prints what the run needs, and writes nothing. Raises `RunError` if it would not fit."""
    name = str(
        layers.parse_run(system, {"compile_for": overrides["compile_for"]}).compile_for
    ).lower()
    experiment, console = build(resolve(system, overrides, devices_of(name))), Console()
    console.table(f"{experiment.title}, for a {name} slice", overview(experiment))
    for notice in [*experiment.notices, "Compiling..."]:
        console.say(notice)
    capacity = CAPACITY_GIB[name.partition(":")[0]] * 2**30
    needs = needs_of(experiment)
    console.table(
        f"Compiled for {name}, and not run. On each chip:", _rows(experiment, needs, capacity)
    )
    if needs.peak_bytes > capacity:
        raise RunError(f"the run does not fit a {name} slice. {_ADVICE}")


def devices_of(name: str) -> list[Any]:
    """Stand-ins for the chips of a slice such as `v5e:2x4`, for which JAX can compile."""
    kind, sides = _parsed(name)
    require_extra("tpu", "libtpu", f"compile_for={name}")
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"  # Or libtpu would look for a cloud's metadata server.
    for variable, value in _WITHOUT_CHIPS.items():
        os.environ.setdefault(variable, value)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)  # Only real chips can read it back.
    options: dict[str, Any] = {"chip_config_name": "megacore"} if kind == "v4" else {}  # As run.
    if min(sides[:2]) == 1:
        options["chips_per_host_bounds"] = (*sides, 1)[:3]
    try:
        return list(topologies.get_topology_desc(name, "tpu", **options).devices)
    except jax.errors.JaxRuntimeError as error:
        raise UsageError(f"compile_for={name} is not a slice: {first_line(error)}") from error


def _parsed(name: str) -> tuple[str, list[int]]:
    if not (match := re.fullmatch(r"(\w+):(\d{1,4}(x\d{1,4}){1,2})", name)):
        raise UsageError(f"compile_for={name} is not a slice such as v5e:2x4 or v4:2x2x1.")
    kind, sides = match[1], [int(side) for side in match[2].split("x")]
    if kind not in CAPACITY_GIB:
        raise unknown("TPU", kind, CAPACITY_GIB)
    if len(sides) != (count := 2 if kind.endswith("e") else 3):
        raise UsageError(f"a {kind} slice has {count} sides, and compile_for={name} does not.")
    if not 0 < math.prod(sides) <= MAX_CHIPS:
        raise UsageError(f"compile_for={name} must have from 1 to {MAX_CHIPS:,} chips.")
    return kind, sides


def needs_of(experiment: Experiment) -> Needs:
    """Compiles the learner's program, and reads its memory, FLOPs and collectives."""
    runtime = experiment.runtime
    traced = runtime.trace_advance()
    with Interrupts().handled() as interrupts:
        try:
            program = interrupts.wait(compilation.start(traced.lower()))
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            said = first_line(error).removeprefix("RESOURCE_EXHAUSTED: ")
            raise RunError(f"the run does not fit. The compiler says: {said}\n{_ADVICE}") from error
    placed = (x for x in jax.tree.leaves(runtime.abstract_state) if x.sharding)
    parts = [jax.ShapeDtypeStruct(x.sharding.shard_shape(x.shape), x.dtype) for x in placed]
    return Needs(
        state_bytes=costs.size_in_bytes(parts),
        peak_bytes=costs.peak_bytes(program),
        flops_per_iteration=costs.product_flops(traced.jaxpr.jaxpr),
        collectives=costs.collectives(program),
    )


def _rows(experiment: Experiment, needs: Needs, capacity: int) -> dict[str, str]:
    steps, flops = experiment.runtime.steps_per_iteration, needs.flops_per_iteration
    exchanges = (
        f"{x.places} x {x.kind}, of up to {decimal(x.largest_bytes)}" for x in needs.collectives
    )
    return {
        "memory": f"{decimal(needs.peak_bytes)} of {decimal(capacity)}"
        f" ({needs.peak_bytes / capacity:.1%}), with {decimal(needs.state_bytes)} of learner state",
        "FLOPs": f"{flops / steps:.3g} per step of the run, in matrix products and convolutions",
        "collectives": "\n".join(exchanges) or "none",
    }
