"""The second of a run's three stages: its parts are built. Nothing is compiled or written yet."""

import functools
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from stoix_like.config import catalogue, population
from stoix_like.config.catalogue import Task
from stoix_like.config.population import Member
from stoix_like.config.schema import RunConfig
from stoix_like.core.errors import Diverged, UsageError, require_extra
from stoix_like.core.settings import replaced
from stoix_like.core.simulator import Simulator
from stoix_like.core.system import Mode
from stoix_like.core.types import LearnerState, Tree
from stoix_like.data.loader import Loader, sequence_spec_for
from stoix_like.experiment.resolve import ResolvedRun
from stoix_like.networks.statistics import RunningStatistics
from stoix_like.platform import compilation, hosts
from stoix_like.platform.costs import size_in_bytes
from stoix_like.platform.placement import learners, make_mesh, place_like
from stoix_like.rl.actor_critic import ActorCritic
from stoix_like.rl.reward_scale import RewardScale
from stoix_like.runtime import factory
from stoix_like.runtime.base import Runtime
from stoix_like.runtime.check import findings, reading
from stoix_like.runtime.evaluator import Evaluator
from stoix_like.runtime.offline import Offline
from stoix_like.runtime.population import SINGLE_AGENT, PopulationAxis
from stoix_like.runtime.prefetcher import Prefetcher

if TYPE_CHECKING:  # Orbax is imported only once the settings have been found valid.
    from stoix_like.policies.saved import SavedPolicy


MAX_NAMED = 8  # Members, in a message.


@dataclass(frozen=True)
class Experiment:
    """The parts of a run. None of them is changed from outside once it is built."""

    config: RunConfig
    task: Task
    runtime: Runtime
    evaluator: Evaluator
    source: "SavedPolicy | None"  # The policy that `init_from` names.
    loader: Loader | None  # Of a run with a dataset.
    notices: list[str]
    warnings: list[str]

    @property
    def devices(self) -> list[Any]:
        """The learner's devices."""
        return list(self.runtime.mesh.devices.flat)

    @functools.cached_property
    def members(self) -> list[Member]:
        """The agents that are trained. A run without a population has one."""
        return population.members_of(self.config)

    @property
    def seeds(self) -> Tree:
        """The members' seeds, or the only one, as the runtime and the evaluator take them."""
        return [x.seed for x in self.members] if self.members[1:] else self.members[0].seed

    @property
    def is_sequential(self) -> bool:
        """Whether several members must train one after another, as they cannot share a program."""
        return len(self.members) > 1 and not self.runtime.population.shape

    @property
    def grid_points(self) -> dict[str, list[int]]:
        """The numbers of the members at each point of the grid, by that point's label."""
        points: dict[str, list[int]] = {}
        for index, member in enumerate(self.members):
            label = ", ".join(f"{name}={value:g}" for name, value in member.floats.items())
            points.setdefault(label, []).append(index)
        return points

    @property
    def title(self) -> str:
        """The system, the task and the seeds, for a heading."""
        seeds = population.seeds_of(self.config)
        who = f"{len(seeds):,} seeds" if seeds[1:] else f"seed {seeds[0]}"
        if (points := len(self.members) // len(seeds)) > 1:
            who = f"{points:,} settings x {who}"
        return f"{type(self.runtime.system).__name__} on {self.config.env.name}, {who}"

    def warm_started(self, state: LearnerState) -> LearnerState:
        """A new learner state with the weights of `init_from`, or with a dataset's statistics."""
        params, running = state.params, getattr(state.params, "observation_stats", None)
        if self.source:
            from stoix_like.policies import transfer

            shapes = self.runtime.population.member_shapes(params)
            params = transfer.initial_params(self.source, self.runtime.system, params, shapes)
        elif self.loader and running and self.config.dataset.statistics != "running":
            fixed = RunningStatistics.fixed(*self.loader.statistics)
            fixed = fixed.like(running)
            params = params._replace(observation_stats=place_like(running, fixed))
        if self.loader and isinstance(scale := getattr(params, "value_stats", None), RewardScale):
            largest = np.maximum(hosts.local(scale.largest), self.loader.largest_sum)
            params = params._replace(
                value_stats=scale._replace(largest=place_like(scale.largest, largest))
            )
        return self.runtime.with_params(state, params)

    def about_member(self, member: int, text: object) -> str:
        """`text`, led by the member's number and settings."""
        return f"member {member} ({self.members[member]}): {text}"

    def divergence(self, causes: Mapping[int, object]) -> Diverged:
        """The error that tells of these members' divergence."""
        if len(self.members) == 1:
            return Diverged(str(causes[0]))
        named = [self.about_member(*pair) for pair in sorted(causes.items())[:MAX_NAMED]]
        heading = f"{len(causes):,} of {len(self.members):,} members diverged; run.json lists them."
        return Diverged("\n".join([heading, *named]))

    @property
    def evaluation_note(self) -> str:
        """Says whether evaluations search, for a system that could, and is empty otherwise."""
        if not self.runtime.system.searches:
            return ""
        return " with search" if self.config.eval.search else " of the bare network"

    @property
    def user_modules(self) -> list[str]:
        """The user's modules that must be allowed when this run is opened."""
        system, config = catalogue.system_name(type(self.runtime.system)), self.config
        names = (system, *config.env.code, config.network.module or "")
        return sorted({name.partition(":")[0] for name in names if ":" in name})


def build(resolved: ResolvedRun) -> Experiment:
    """Makes the task, the system, the runtime and the evaluator, or raises `UsageError`."""
    for extra, module in (("tensorboard", "tensorboardX"), ("wandb", "wandb")):
        if getattr(resolved.config.log, extra):
            require_extra(extra, module, f"log.{extra}=true")
    task, source = resolved.make_task(resolved.config.env), resolved.source
    resolved.system.require_task(task, "Use mpo, vmpo or ppo, or a gymnax or Brax task.")
    config = replaced(resolved.config, "env.name", task.spec.id)  # As the suite spells it.
    task, warnings, _ = _checked(task, config, resolved)
    if config.env.reward_clip and resolved.system.searches:
        raise UsageError("env.reward_clip cannot apply to a search, which sees the true rewards.")
    scored = task
    if (held_out := config.eval.env_of(config.env)) != config.env:
        scored = resolved.make_task(held_out)
        whose = "without eval.env_kwargs its policy"
        scored = reading.applied(scored, reading.as_saved(scored.spec, task.spec, whose))

    first, *others = members = population.members_of(config)
    system_config = population.alone(config, first).system
    system = resolved.system(system_config, config.network, task.spec, config.num_envs)
    varied = {name: [x.floats[name] for x in members] for name in first.floats}
    together = others and isinstance(task, Simulator)
    axis = PopulationAxis((len(members),), varied) if together else SINGLE_AGENT
    mesh = make_mesh(resolved.learning_devices, resolved.groups)

    loader = prefetcher = None
    if config.dataset.name:
        sequences = sequence_spec_for(system, config.dataset, learners(mesh))
        seeds = [x.seed for x in (members if together else [first])]
        loader = Loader(config.dataset, task.spec, sequences, seeds)
        prefetcher = Prefetcher(loader.batches, loader.shapes, mesh, axis)
    fields: dict[str, Any] = {"system": system, "mesh": mesh, "population": axis}
    fields |= {"anneal_steps": config.anneal_steps or config.total_steps, "prefetcher": prefetcher}
    fields["reward_clip"] = config.env.reward_clip
    platform, overlap = mesh.devices.flat[0].platform, config.overlap_kernels and mesh.size == 1
    fields["options"] = compilation.options_for(
        platform, config.deterministic, config.compile_effort, overlap
    )
    if config.dataset.offline:
        runtime: Runtime = Offline(updates=sequences.updates, **fields)
    else:
        runtime = factory.make_runtime(task, config.actors, resolved.acting_devices, **fields)
    mode = Mode(greedy=config.eval.greedy, search=config.eval.search)
    evaluator = factory.make_evaluator(
        system, scored, mesh, config.eval.episodes, mode, config.eval.max_steps, config.actors, axis
    )

    notices = [*resolved.notices, *findings.notices(task), *_notices(config, runtime, source)]
    if not config.compile_for:
        require_room(runtime, "the learner state", size_in_bytes(runtime.abstract_state))
    return Experiment(
        config, task, runtime, evaluator, source, loader, notices, [*resolved.warnings, *warnings]
    )


def _checked(task: Task, config: RunConfig, resolved: ResolvedRun) -> findings.Findings:
    """Checks the task, read as the run's checkpoint or `init_from` reads it, or else anew."""
    hidden, has_our_network = config.env.critic_only, issubclass(resolved.system, ActorCritic)
    if hidden and not has_our_network:
        raise UsageError("env.critic_only needs a system that is a stoix_like.ActorCritic.")
    standardises = config.system.normalise_observations
    if saved := resolved.saved_spec:
        spec = reading.as_saved(task.spec, saved, f"the run in {config.run_dir}")
    elif source := resolved.source:
        spec = reading.as_saved(task.spec, source.player.spec, f"init_from={config.init_from}")
        spec = reading.for_new_run(spec, spec.critic_only if hidden is None else hidden, False)
    else:
        hidden = hidden if has_our_network else ()
        spec = reading.for_new_run(task.spec, hidden, standardises and has_our_network)
    num_envs = 0 if config.dataset.offline else config.num_envs // hosts.count()
    if num_envs > (most := config.env.max_instances or num_envs):
        raise UsageError(f"num_envs={config.num_envs} is more than env.max_instances={most}.")
    searches = resolved.system.needs_simulator()
    use = (config.actors, config.eval.episodes, num_envs, searches, standardises, bool(saved))
    return findings.check(task, spec, findings.Use(*use))


def _notices(config: RunConfig, runtime: Runtime, source: "SavedPolicy | None") -> Iterator[str]:
    if source:
        from stoix_like.policies import transfer

        yield from source.notes
        shapes = runtime.population.member_shapes(runtime.abstract_state.params)
        yield transfer.check_source(source, config, runtime.system, shapes)
    to_zero = config.system.anneal and not config.system.anneal_to
    if to_zero and (config.anneal_steps or math.inf) < config.total_steps:
        yield (
            f"Annealing ends at step {config.anneal_steps:,}: nothing is learnt after. To lengthen"
            f" it, which raises the learning rate again, add anneal_steps={config.total_steps}."
        )
    if not config.checkpoint.replay and runtime.abstract_state.buffer_state is not None:
        yield "Warning: checkpoints leave out the replay, so a resume will not be exact."


def require_room(runtime: Runtime, what: str, needed: int) -> None:
    """Refuses a run if `what` needs more bytes than all of its devices have."""
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    devices = runtime.mesh.local_devices
    room = sum((device.memory_stats() or {}).get("bytes_limit", 0) for device in devices)
    if needed > (room := (room or host) * hosts.count()):
        raise UsageError(
            f"{what} needs {needed / 1e9:,.1f} GB, and there are {room / 1e9:.1f}."
            " Lower system.buffer_size, num_envs, num_seeds or the network's widths."
            + " Or give overlap_kernels=false."
            * bool(compilation.OVERLAP.keys() & runtime.options)
        )
