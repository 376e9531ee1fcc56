"""The first of a run's three stages: its settings are resolved, and fitted to its devices.

Nothing is written here, and no suite is imported unless `init_from` or a preset needs the task, so
a mistake is told quickly.
"""

import dataclasses
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax

from stoix_like.config import catalogue, layers, population
from stoix_like.config.presets import Layer
from stoix_like.config.schema import ActorsConfig, EnvConfig, RunConfig
from stoix_like.core.environment import EnvSpec
from stoix_like.core.errors import Unreadable, UsageError
from stoix_like.core.settings import flatten_keys, replaced, settings_with
from stoix_like.core.system import System
from stoix_like.platform import cluster, cpu, debugging, hosts
from stoix_like.policies.readers.settings import SavedSettings, saved_settings
from stoix_like.storage import files
from stoix_like.storage.progress import steps_in
from stoix_like.storage.run_directory import RunDirectory

if TYPE_CHECKING:  # Orbax is imported only once the settings have been found valid.
    from stoix_like.policies.saved import SavedPolicy

SMALL_WIDTH = 64  # Up to here, handing an operation to other threads takes longer than it does.


@dataclass(frozen=True)
class ResolvedRun:
    """What a run is to do, and on which devices."""

    system: type[System]
    config: RunConfig
    learning_devices: list[Any]
    acting_devices: list[Any]  # Those of Sebulba's actors, in this process.
    groups: int  # The learning devices form this many groups, each with its own members.
    source: "SavedPolicy | None"  # What `init_from` names, until the run has a checkpoint.
    notices: list[str]
    make_task: Callable[[EnvConfig], catalogue.Task]  # It keeps one that a preset had to see.
    saved_spec: EnvSpec | None  # How the run's checkpoint reads the task, once it has one.
    warnings: Sequence[str]


def resolve(
    system: type[System],
    overrides: Layer,
    devices: Sequence[Any] | None = None,
    owns_process: bool = False,
) -> ResolvedRun:
    """Joins the run's cluster, if it has one, and resolves its settings. Collective.

    Args:
        system: The algorithm.
        overrides: What the user gave, as nested plain values.
        devices: Those to use, if not all of JAX's.
        owns_process: Whether the process exists for this run alone. Only then are a CPU's cores
            shared out to suit the run, since that cannot be undone once JAX has started.
    """
    place = {key: overrides[key] for key in ("run_dir", "cluster") if key in overrides}
    where = layers.parse_run(system, place)
    if devices is None:
        cpu.skip_absent_tpu()
        cluster.join(where.cluster)
    arguments = (system, overrides, where.run_dir, devices, owns_process and cpu.is_only_platform())
    return hosts.raise_together(lambda: _resolve(*arguments))


def _resolve(
    system: type[System], overrides: Layer, run_dir: str | None, devices: Any, arrange_cores: bool
) -> ResolvedRun:
    saved, progress, warnings = _saved(RunDirectory.at(run_dir)) if run_dir else SavedSettings(None)
    given = layers.parse_given(system, overrides, saved)
    members = len(population.members_of(given))
    separable = hosts.count() == 1 and catalogue.suite_of(given.env.name).jax
    if arrange_cores and separable:  # A population gets a device on each core.
        cpu.make_devices(_largest_divisor(members, len(cpu.cores())))

    source = _open_source(given, overrides) if given.init_from and saved is None else None
    inherited = source.inherited_settings(given.system.name) if source else None
    make_task = catalogue.task_cache()
    config = layers.resolve_settings(system, overrides, saved, inherited, make_task)
    if config.init_from and saved is not None:  # Its network is among the saved settings already.
        source = _open_source(config, overrides)
    if arrange_cores and separable and _is_small(config):
        cpu.use_one_thread_per_device()
    values = {"config": config.as_saved()}  # As a checkpoint will hold them, in half of its room.
    files.require_readable(
        files.path_of("config.yaml"), values, 2 * len(json.dumps(values, default=str))
    )

    learning, acting = _divide(devices or jax.devices(), config.actors)
    if debugging.is_on() and hosts.count() > 1:
        raise UsageError("JAX_DISABLE_JIT and JAX_DEBUG_NANS need a run of one process.")
    aided = ["With JAX_DISABLE_JIT or JAX_DEBUG_NANS it uses one device."] if learning[1:] else []
    learning, aided = (learning[:1], aided) if debugging.is_on() else (learning, [])
    groups = math.gcd(members, len(learning)) if separable else 1
    count = each = len(learning) // groups
    if saved is not None:  # Its sizes cannot change any more.
        count = _largest_divisor(math.gcd(*settings_with(config, "split").values()), each)
    config, notices = _fit_sizes(config, count, overrides, saved or {})
    if count < each:
        misfit = f"sizes do not divide over {each} devices"
        if hosts.count() > 1:
            raise UsageError(f"this run's {misfit}. Resume it on {count}.")
        notices.append(f"This run's {misfit}, so it uses {count}.")
    learning = learning[: groups * count]
    with files.reraise_as(f"the checkpoint in {run_dir} does not describe its task", Unreadable):
        spec = EnvSpec.from_json(progress["spec"]) if progress else None
    found = (source, [*aided, *notices], make_task, spec, warnings)
    return ResolvedRun(system, config, learning, acting, groups, *found)


def _saved(directory: RunDirectory) -> SavedSettings:
    """The settings of the run that is there, unless it has lost its checkpoints."""
    saved = saved_settings(directory)
    if not (steps_in(directory.checkpoints) or directory.member(0).path.exists()):
        directory.require_nothing_lost(directory.read_info() or {})
    return saved


def _open_source(given: RunConfig, overrides: Layer) -> "SavedPolicy | None":
    """None once the run has a checkpoint of its own, when `init_from` may be long gone."""
    from stoix_like.policies.readers import opening
    from stoix_like.policies.request import StartRequest
    from stoix_like.storage.checkpoints import saved_steps

    if given.run_dir and saved_steps(RunDirectory.at(given.run_dir).checkpoints):
        return None
    told = "network.activation" in dict(flatten_keys(overrides))
    network = {"activation": given.network.activation} if told else {}
    env = layers.preset_env(given.env.name)
    env = dataclasses.replace(env, kwargs=env.kwargs | given.env.kwargs)
    path, request = str(given.init_from), StartRequest(allow=given.allow, network=network)
    return opening.open_policy(path, request, lambda _: (env, catalogue.make_task(env)))


def _is_small(config: RunConfig) -> bool:
    network = config.network
    widths = (*network.torso, *network.action_head, *network.critic_head)
    return max(widths, default=0) <= SMALL_WIDTH and not (network.module or config.init_from)


def _largest_divisor(number: int, limit: int) -> int:
    return max(count for count in range(1, limit + 1) if number % count == 0)


def _fit_sizes(config: RunConfig, devices: int, *fixed: Layer) -> tuple[RunConfig, list[str]]:
    """Raises sizes until they suit the devices and `num_envs`, unless they are set in `fixed`."""
    fixed_keys = {key for layer in fixed for key, _ in flatten_keys(layer)}
    notices = []
    for key, size in settings_with(config, "split").items():
        least = config.system.least_sizes(config.num_envs).get(key.removeprefix("system."), 0)
        if size < least:
            fitting, fault = least, f"is too small for num_envs={config.num_envs}"
        elif size % devices:
            fitting, fault = size + -size % devices, f"does not divide over {devices} devices"
        else:
            continue
        if key in fixed_keys:
            raise UsageError(f"{key}={size} {fault}. The next that fits is {key}={fitting}.")
        notices.append(f"{key}={size} {fault}, so it is rounded up to {fitting}.")
        config = replaced(config, key, fitting)
    return config, notices


def _divide(devices: Sequence[Any], actors: ActorsConfig) -> tuple[list[Any], list[Any]]:
    """The learner's devices, and this process's actors'. Each process divides its own alike."""
    if actors.on_cpu:
        if actors.devices:
            raise UsageError("actors.on_cpu=true and actors.devices cannot both apply.")
        if "cpu" not in (jax.config.values["jax_platforms"] or "cpu"):
            raise UsageError("add cpu to JAX_PLATFORMS, or give actors.on_cpu=false.")
        return list(devices), jax.local_devices(backend="cpu")[:1]
    by_process: dict[int, list[Any]] = {}
    for device in devices:
        by_process.setdefault(device.process_index, []).append(device)
    own = by_process[hosts.index()]
    learning = [x for x in devices if by_process[x.process_index].index(x) not in actors.devices]
    if not learning or max(actors.devices, default=0) >= len(own):
        raise UsageError(
            f"actors.devices={list(actors.devices)} must be among the {len(own)} devices,"
            " counted from 0, and leave one for the learner."
        )
    return learning, [own[number] for number in actors.devices] or own[:1]
