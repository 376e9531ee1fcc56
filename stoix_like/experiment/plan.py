"""All that is decided, and can be refused, before a run compiles or writes anything."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from stoix_like.core.errors import UsageError
from stoix_like.core.records import Tree
from stoix_like.core.settings import walk
from stoix_like.core.system import Mode, System
from stoix_like.experiment import catalogue, resolve, sinks
from stoix_like.experiment.config import RunConfig
from stoix_like.experiment.presets import Layer
from stoix_like.experiment.run_directory import RunDirectory
from stoix_like.runtime.anakin import Anakin
from stoix_like.runtime.evaluator import Evaluator
from stoix_like.runtime.placement import make_mesh


@dataclass(frozen=True)
class Plan:
    config: RunConfig
    runtime: Anakin
    evaluator: Evaluator
    notices: list[str]

    @property
    def devices(self) -> list[Any]:
        return list(self.runtime.mesh.devices.flat)

    @property
    def title(self) -> str:
        system, config = self.runtime.system, self.config
        return f"{type(system).__name__} on {config.env.name}, seed {config.seed}"

    @property
    def evaluated(self) -> str:
        """Who plays in an evaluation, for a system that could play in two ways."""
        if not self.runtime.system.searches:
            return ""
        return " with search" if self.config.eval.search else " of the bare network"

    def overview(self) -> dict[str, str]:
        config, spec, state = self.config, self.runtime.simulator.spec, self.runtime.abstract_state
        shape = " x ".join(map(str, spec.observation_shape)) or "1"
        task = [f"observations {shape}", f"actions {spec.actions}"]
        task += [f"time limit {spec.time_limit:,}"] if spec.time_limit else []
        task += [f"{spec.backend} back end"] if spec.backend else []
        sizes = [(key, size) for key, size, declared in walk(config) if declared.get("split")]
        actions = "greedy" if config.eval.greedy else "sampled"
        torso = " x ".join(map(str, config.network.torso))
        return {
            "task": ", ".join(task),
            "devices": f"{len(self.devices)} x {self.devices[0].device_kind}",
            "sizes": ", ".join(f"{key.rpartition('.')[2]} {size:,}" for key, size in sizes),
            "network": f"{'shared torso' if config.network.shared else 'two torsos'} {torso};"
            f" learner state {_bytes(state) / 1e6:,.1f} MB",
            "evaluation": f"{config.eval.episodes:,} {actions} episodes{self.evaluated}",
        }


def configure(
    system: type[System], typed: Layer, devices: int | None = None
) -> tuple[RunConfig, list[str]]:
    """The resolved settings, and notices about them. No suite is imported for this."""
    run_dir = resolve.parse_run(system, {"run_dir": typed.get("run_dir")}).run_dir
    saved = RunDirectory.at(run_dir).read_config() if run_dir else None
    config = resolve.resolve(system, typed, saved)
    return resolve.fit_sizes(config, devices or jax.device_count(), typed, saved or {})


def make_plan(system: type[System], typed: Layer, devices: Sequence[Any] | None = None) -> Plan:
    config, notices = configure(system, typed, (devices and len(devices)) or None)
    sinks.require_extras(config.log)
    simulator = catalogue.make_simulator(config.env)
    config = resolve.replaced(config, "env.name", simulator.spec.id)
    mesh = make_mesh(devices or jax.devices())
    instance = system(config.system, config.network, simulator.spec, config.num_envs)
    runtime = Anakin(instance, simulator, mesh, config.anneal_steps or config.total_steps)
    evaluator = Evaluator(
        instance,
        simulator,
        mesh,
        config.eval.episodes,
        Mode(greedy=config.eval.greedy, search=config.eval.search),
        config.eval.max_steps,
    )
    if config.system.anneal and (config.anneal_steps or math.inf) < config.total_steps:
        notices.append(f"Annealing ends at step {config.anneal_steps:,}: nothing is learnt after.")
    plan = Plan(config, runtime, evaluator, notices)
    _require_room(plan)
    return plan


def _require_room(plan: Plan) -> None:
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    room = sum((device.memory_stats() or {}).get("bytes_limit", 0) for device in plan.devices)
    needed, room = _bytes(plan.runtime.abstract_state), room or host
    if needed > room:
        raise UsageError(
            f"the learner state needs {needed / 1e9:,.1f} GB, and there are {room / 1e9:.1f}."
            " Lower system.buffer_size, num_envs or the network's widths."
        )


def _bytes(tree: Tree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
