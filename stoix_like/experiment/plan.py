"""All that is decided, and can be refused, before a run compiles or writes anything."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax

from stoix_like.config import catalogue, resolve
from stoix_like.config.catalogue import Task
from stoix_like.config.presets import Layer
from stoix_like.config.schema import RunConfig
from stoix_like.core import spaces
from stoix_like.core.environment import HostTask
from stoix_like.core.errors import UsageError
from stoix_like.core.records import Tree
from stoix_like.core.settings import walk
from stoix_like.core.system import Mode, System
from stoix_like.experiment import sinks
from stoix_like.runtime import choice
from stoix_like.runtime.base import Runtime
from stoix_like.runtime.evaluator import Evaluator
from stoix_like.runtime.placement import make_mesh
from stoix_like.storage.run_directory import RunDirectory

if TYPE_CHECKING:  # Orbax is imported only once the settings have been found valid.
    from stoix_like.policies.saved import SavedPolicy


@dataclass(frozen=True)
class Plan:
    config: RunConfig
    task: Task
    runtime: Runtime
    evaluator: Evaluator
    source: "SavedPolicy | None"  # Of the first weights.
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

    @property
    def user_modules(self) -> list[str]:
        """Those that must be allowed when this run is opened."""
        system, config = catalogue.system_name(type(self.runtime.system)), self.config
        names = (system, catalogue.code_of(config.env.name), config.network.module or "")
        return sorted({name.partition(":")[0] for name in names if ":" in name})

    def overview(self) -> dict[str, str]:
        config, spec, network = self.config, self.task.spec, self.config.network
        task = [f"observations {spaces.in_words(spec.observations)}", f"actions {spec.actions}"]
        task += [f"time limit {spec.time_limit:,}"] if spec.time_limit else []
        task += [f"{spec.backend} back end"] if spec.backend else []
        sizes = [(key, size) for key, size, declared in walk(config) if declared.get("split")]
        actions = "greedy" if config.eval.greedy else "sampled"
        torso = network.module or " x ".join(map(str, network.torso))
        torso += f" and {network.memory.upper()} {network.memory_size}" if network.memory else ""
        return {
            "task": "; ".join(task),
            "devices": f"{len(self.devices)} x {self.devices[0].device_kind}",
            **self.runtime.overview(),
            "sizes": ", ".join(f"{key.rpartition('.')[2]} {size:,}" for key, size in sizes),
            "network": f"{'shared torso' if network.shared else 'two torsos'} {torso};"
            f" learner state {_bytes(self.runtime.abstract_state) / 1e6:,.1f} MB",
            "evaluation": f"{config.eval.episodes:,} {actions} episodes{self.evaluated}",
        }


@dataclass(frozen=True)
class Configured:
    config: RunConfig
    learning_devices: list[Any]
    acting_devices: list[Any]
    notices: list[str]


def configure(
    system: type[System],
    typed: Layer,
    devices: Sequence[Any] | None = None,
    inherited: Layer | None = None,
) -> Configured:
    """The resolved settings, fitted to the devices. No suite is imported for this."""
    run_dir = resolve.parse_run(system, {"run_dir": typed.get("run_dir")}).run_dir
    saved = RunDirectory.at(run_dir).read_config() if run_dir else None
    config = resolve.resolve(system, typed, saved, inherited)
    learning, acting = choice.divide(devices or jax.devices(), config.actors)
    count = len(learning) if saved is None else resolve.fitting_devices(config, len(learning))
    config, notices = resolve.fit_sizes(config, count, typed, saved or {})
    if count < len(learning):
        notices.append(
            f"This run's sizes do not divide over {len(learning)} devices, so it uses {count}."
        )
    return Configured(config, learning[:count], acting, notices)


def make_plan(system: type[System], typed: Layer, devices: Sequence[Any] | None = None) -> Plan:
    config = (chosen := configure(system, typed, devices)).config
    sinks.require_extras(config.log)
    task = catalogue.make_task(config.env)
    if system.searches and isinstance(task, HostTask):
        raise UsageError(
            f"{config.system.name} searches through copies of a pure JAX simulator, and"
            f" {task.spec.id} is not one. Use mpo, vmpo or ppo, or a gymnax or Brax task."
        )
    if source := _source(config, task, typed):
        from stoix_like.policies import transfer

        inherited = transfer.inherited_settings(source, config.system.name)
        config = (chosen := configure(system, typed, devices, inherited)).config
    config = resolve.replaced(config, "env.name", task.spec.id)
    mesh = make_mesh(chosen.learning_devices)
    instance = system(config.system, config.network, task.spec, config.num_envs)
    schedule = config.anneal_steps or config.total_steps
    mode = Mode(greedy=config.eval.greedy, search=config.eval.search)
    runtime = choice.runtime(instance, task, mesh, schedule, config.actors, chosen.acting_devices)
    evaluator = choice.evaluator(
        instance, task, mesh, config.eval.episodes, mode, config.eval.max_steps, config.actors
    )
    notices = list(chosen.notices)
    if source:
        notices += [*source.notes, transfer.check(source, config, runtime.abstract_state.params)]
    if config.system.anneal and (config.anneal_steps or math.inf) < config.total_steps:
        notices.append(f"Annealing ends at step {config.anneal_steps:,}: nothing is learnt after.")
    if not config.checkpoint.replay and runtime.abstract_state.buffer_state is not None:
        notices.append("Warning: checkpoints leave out the replay, so a resume will not be exact.")
    plan = Plan(config, task, runtime, evaluator, source, notices)
    _require_room(plan)
    return plan


def _source(config: RunConfig, task: Task, typed: Layer) -> "SavedPolicy | None":
    """None once the run has a checkpoint of its own, when `init_from` may be long gone."""
    if not config.init_from:
        return None
    from stoix_like.policies import opening
    from stoix_like.policies.request import StartRequest
    from stoix_like.storage.checkpoints import saved_steps

    if config.run_dir and saved_steps(RunDirectory.at(config.run_dir).checkpoints):
        return None
    network = typed.get("network")
    told = isinstance(network, dict) and "activation" in network
    request = StartRequest(
        allow=config.allow, network={"activation": config.network.activation} if told else {}
    )
    source = opening.open_policy(config.init_from, request, lambda _: (config.env, task))
    if source.player.spec.signature != task.spec.signature:
        raise UsageError(
            f"env={task.spec.id} has {task.spec.signature},"
            f" but init_from={config.init_from} is for {source.player.spec.signature}."
        )
    return source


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
