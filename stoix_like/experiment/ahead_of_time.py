"""`compile_for`: the real compiler says what a run needs of GPUs or TPUs that are not there."""

from dataclasses import dataclass

import jax
from jax.stages import Compiled
from rich.filesize import decimal

from stoix_like.config import layers
from stoix_like.config.presets import Layer
from stoix_like.core.accelerator import ACTING, ITERATIONS, UPDATES
from stoix_like.core.errors import RunError, first_line
from stoix_like.core.system import System
from stoix_like.experiment.build import Experiment, build
from stoix_like.experiment.callbacks.console import overview
from stoix_like.experiment.resolve import resolve
from stoix_like.platform import compilation, costs
from stoix_like.platform.kernels import Launches, Schedule
from stoix_like.platform.signals import Interrupts
from stoix_like.platform.targets import target_of
from stoix_like.platform.terminal import Console

_ADVICE = "Take more devices, or lower system.buffer_size, num_envs, num_seeds or the widths."


@dataclass(frozen=True)
class Needs:
    """What a run needs of each device."""

    state_bytes: int
    peak_bytes: int
    flops_per_iteration: int
    collectives: list[costs.Collective]
    launches: dict[str, Launches]  # On a GPU: by what they are counted in.


def compile_for(system: type[System], overrides: Layer) -> None:
    """Prints what the run needs, and writes nothing. Raises `RunError` if it would not fit."""
    name = str(
        layers.parse_run(system, {"compile_for": overrides["compile_for"]}).compile_for
    ).lower()
    devices, capacity = target_of(name)
    experiment, console = build(resolve(system, overrides, devices)), Console()
    console.table(f"{experiment.title}, for {name}", overview(experiment))
    for notice in [*experiment.notices, "Compiling..."]:
        console.say(notice)
    needs = needs_of(experiment)
    console.table(
        f"Compiled for {name}, and not run. On each device:", _rows(experiment, needs, capacity)
    )
    if needs.peak_bytes > capacity:
        raise RunError(f"the run does not fit {name}. {_ADVICE}")


def needs_of(experiment: Experiment) -> Needs:
    """Compiles the learner's program, and reads its memory, FLOPs, collectives and kernels."""
    runtime = experiment.runtime
    traced = runtime.trace_advance()
    with Interrupts().handled() as interrupts:
        try:
            program = interrupts.wait(compilation.start(traced.lower(), options=runtime.options))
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
        launches=_launches(program) if experiment.devices[0].platform == "gpu" else {},
    )


def _launches(program: Compiled) -> dict[str, Launches]:
    """A program has no loop for what it does only once, or for what the host does."""
    schedule = Schedule(program.as_text() or "")
    loops = {"an update": UPDATES, "an acting step": ACTING, "an iteration": ITERATIONS}
    found = {where: schedule.of_loop(name) for where, name in loops.items()}
    found["an iteration"] = found["an iteration"] or schedule.of_program()
    return {where: launches for where, launches in found.items() if launches}


def _rows(experiment: Experiment, needs: Needs, capacity: int) -> dict[str, str]:
    steps, flops = experiment.runtime.steps_per_iteration, needs.flops_per_iteration
    exchanges = (
        f"{x.places} x {x.kind}, of up to {decimal(x.largest_bytes)}" for x in needs.collectives
    )
    rows = {
        "memory": f"{decimal(needs.peak_bytes)} of {decimal(capacity)}"
        f" ({needs.peak_bytes / capacity:.1%}), with {decimal(needs.state_bytes)} of learner state",
        "FLOPs": f"{flops / steps:.3g} per step of the run, in matrix products and convolutions",
        "collectives": "\n".join(exchanges) or "none",
    }
    if launches := needs.launches:
        rows["kernels"] = ", ".join(f"{x.kernels:,} in {where}" for where, x in launches.items())
        trips = launches["an iteration"].round_trips
        rows["round trips"] = f"{trips:,} to the host in an iteration"
    return rows
