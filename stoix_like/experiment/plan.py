"""All that is decided, and can be refused, before a run compiles or writes anything."""

import functools
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from stoix_like.config import catalogue, population
from stoix_like.config.catalogue import Task
from stoix_like.config.population import Member
from stoix_like.config.presets import Layer
from stoix_like.config.schema import RunConfig
from stoix_like.core.environment import HostTask
from stoix_like.core.errors import Diverged, UsageError
from stoix_like.core.records import Tree
from stoix_like.core.settings import replaced
from stoix_like.core.simulator import Simulator
from stoix_like.core.system import Mode, System
from stoix_like.data.loader import Loader, lesson_of
from stoix_like.experiment import sinks
from stoix_like.experiment.configuring import configure
from stoix_like.runtime import choice, cpu, hosts
from stoix_like.runtime.base import Runtime
from stoix_like.runtime.costs import size_in_bytes
from stoix_like.runtime.evaluator import Evaluator
from stoix_like.runtime.feed import Feed
from stoix_like.runtime.members import ALONE, Members
from stoix_like.runtime.offline import Offline
from stoix_like.runtime.placement import learners, make_mesh
from stoix_like.storage.run_directory import RunDirectory

if TYPE_CHECKING:  # Orbax is imported only once the settings have been found valid.
    from stoix_like.policies.saved import SavedPolicy


MAX_NAMED = 8  # Members, in a message.


@dataclass(frozen=True)
class Plan:
    config: RunConfig
    task: Task
    runtime: Runtime
    evaluator: Evaluator
    source: "SavedPolicy | None"  # Of the first weights.
    loader: Loader | None
    notices: list[str]

    @property
    def devices(self) -> list[Any]:
        return list(self.runtime.mesh.devices.flat)

    @functools.cached_property
    def members(self) -> list[Member]:
        return population.members_of(self.config)

    @property
    def seeds(self) -> Tree:
        """As the runtime and the evaluator take them."""
        return [x.seed for x in self.members] if self.members[1:] else self.members[0].seed

    @property
    def one_by_one(self) -> bool:
        """Whether there are several members, which cannot share a program."""
        return len(self.members) > 1 and not self.runtime.members.shape

    @property
    def title(self) -> str:
        seeds = population.seeds_of(self.config)
        who = f"{len(seeds):,} seeds" if seeds[1:] else f"seed {seeds[0]}"
        if (points := len(self.members) // len(seeds)) > 1:
            who = f"{points:,} settings x {who}"
        return f"{type(self.runtime.system).__name__} on {self.config.env.name}, {who}"

    def about(self, member: int, text: object) -> str:
        return f"member {member} ({self.members[member]}): {text}"

    def divergence(self, causes: Mapping[int, object]) -> Diverged:
        if len(self.members) == 1:
            return Diverged(str(causes[0]))
        named = [self.about(*pair) for pair in sorted(causes.items())[:MAX_NAMED]]
        heading = f"{len(causes):,} of {len(self.members):,} members diverged; run.json lists them."
        return Diverged("\n".join([heading, *named]))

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


def make_plan(system: type[System], typed: Layer, devices: Sequence[Any] | None = None) -> Plan:
    cpu.unroll_random_numbers()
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
    config = replaced(config, "env.name", task.spec.id)
    mesh = make_mesh(chosen.learning_devices, chosen.groups)
    first, *others = everyone = population.members_of(config)
    instance = system(
        population.alone(config, first).system, config.network, task.spec, config.num_envs
    )
    varied = {name: [x.floats[name] for x in everyone] for name in first.floats}
    members = Members((len(everyone),), varied) if others and isinstance(task, Simulator) else ALONE
    schedule = config.anneal_steps or config.total_steps
    mode = Mode(greedy=config.eval.greedy, search=config.eval.search)
    parts, actors, asked = (instance, task, mesh), config.actors, config.eval
    loader = None
    if config.dataset.name:
        seeds = [x.seed for x in (everyone if members.shape else [first])]
        lesson = lesson_of(instance, config.dataset, learners(mesh))
        loader = Loader(config.dataset, task.spec, lesson, seeds)
    if loader and config.dataset.offline:
        runtime: Runtime = Offline(instance, loader.lesson.updates, mesh, schedule, members)
    else:
        runtime = choice.runtime(*parts, schedule, actors, chosen.acting_devices, members)
    runtime.feed = Feed(loader.batches, loader.shapes, mesh, members) if loader else None
    evaluator = choice.evaluator(*parts, asked.episodes, mode, asked.max_steps, actors, members)
    notices = list(chosen.notices)
    if source:
        shapes = members.one(runtime.abstract_state.params)
        notices += [*source.notes, transfer.check(source, config, shapes)]
    if config.system.anneal and (config.anneal_steps or math.inf) < config.total_steps:
        notices.append(f"Annealing ends at step {config.anneal_steps:,}: nothing is learnt after.")
    if not config.checkpoint.replay and runtime.abstract_state.buffer_state is not None:
        notices.append("Warning: checkpoints leave out the replay, so a resume will not be exact.")
    plan = Plan(config, task, runtime, evaluator, source, loader, notices)
    if not config.compile_for:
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
    devices = plan.runtime.mesh.local_devices
    room = sum((device.memory_stats() or {}).get("bytes_limit", 0) for device in devices)
    needed, room = size_in_bytes(plan.runtime.abstract_state), (room or host) * hosts.count()
    if needed > room:
        raise UsageError(
            f"the learner state needs {needed / 1e9:,.1f} GB, and there are {room / 1e9:.1f}."
            " Lower system.buffer_size, num_envs, num_seeds or the network's widths."
        )
