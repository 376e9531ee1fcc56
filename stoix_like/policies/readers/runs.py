"""Reads the policy in one of our own runs or checkpoints. Only the parameters are loaded."""

import dataclasses

import jax
import numpy as np
from etils.epath import Path

from stoix_like.config import catalogue, layers, population
from stoix_like.config.schema import RunConfig
from stoix_like.core import user_code
from stoix_like.core.environment import EnvSpec
from stoix_like.core.errors import Unreadable, UsageError
from stoix_like.core.settings import settings_with
from stoix_like.core.system import Mode, System
from stoix_like.networks.statistics import Normaliser
from stoix_like.policies.readers.settings import saved_settings
from stoix_like.policies.request import Request
from stoix_like.policies.saved import SavedNetwork, SavedPolicy
from stoix_like.rl.actor_critic import ActorCritic
from stoix_like.rl.params import Params
from stoix_like.storage import checkpoints, files
from stoix_like.storage.progress import read_progress
from stoix_like.storage.run_directory import RunDirectory


class MemberDiverged(UsageError):
    """The member that was asked for had diverged by that checkpoint."""


def is_checkpoint(path: Path) -> bool:
    """Whether `path` is one of our checkpoints. A foreign one may have a `progress` item too."""
    if run_around(path):
        return True
    file = path / "progress/metadata"
    return file.exists() and "checksums" in files.read_document(file)


def read_run(directory: RunDirectory, request: Request) -> SavedPolicy:
    """Opens the requested checkpoint of a run, by default the newest that is not damaged."""
    if directory.member(0).path.exists():
        return _read_member(directory, request)
    folder, faults = directory.checkpoints, dict[int, str]()
    if step := chosen_step(directory, request):
        saved = _read(folder / str(step), request)
    else:
        saved, faults = checkpoints.newest_readable(folder, lambda x: _read(x, request))
    notes = [f"{fault}. Step {saved.step} is used instead." for fault in faults.values()]
    notes += saved_settings(directory).warnings
    return dataclasses.replace(saved, notes=(*notes, *saved.notes))


def chosen_step(directory: RunDirectory, request: Request) -> int | None:
    """The step of the requested checkpoint, or None for the newest that can be read."""
    folder, asks_for_best = directory.checkpoints, (request.checkpoint or "").lower() == "best"
    best = checkpoints.best_step(folder, directory.metrics) if asks_for_best else None
    return request.choose_step(directory.path, checkpoints.saved_steps(folder), best)


def _read_member(directory: RunDirectory, request: Request) -> SavedPolicy:
    """Opens a member of a population whose members were trained one after another."""
    count = len(population.members_in(directory.read_config() or {}))
    own = directory.member(request.choose_member(directory.path, count))
    saved = read_run(own, dataclasses.replace(request, member=None))
    return dataclasses.replace(saved, notes=(*saved.notes, *_member_note(request, count)))


def _member_note(request: Request, count: int) -> tuple[str, ...]:
    note = f"This is member 0 of {count:,}. Choose another with member=."
    return (note,) if request.member is None and count > 1 else ()


def read_checkpoint(path: Path, request: Request) -> SavedPolicy:
    """Opens one checkpoint, which may have been copied out of its run."""
    saved, run = _read(path, request), run_around(path)
    request.refuse_choice(path, saved.step)
    notes = saved_settings(run).warnings if run else ()
    return dataclasses.replace(saved, notes=(*notes, *saved.notes))


def network_of(system: System, config: RunConfig, params: Params) -> SavedNetwork | None:
    """The network that a system acts with, or None if the system is not an `ActorCritic`."""
    if not isinstance(system, ActorCritic):
        return None
    stats = params.observation_stats
    policy, critic = system.network_class.split_weights(system.acting_weights(params, Mode()))
    return SavedNetwork(
        config.network,
        weights=policy,
        normaliser=stats and jax.device_get(Normaliser.of(stats)),
        observation_stats=stats,
        value_stats=params.value_stats,
        critic_weights=critic,
        critic_settings=settings_with(config.system, "defines_critic"),
    )


def run_around(checkpoint: Path) -> RunDirectory | None:
    """The run directory that a checkpoint lies in, if any."""
    whole = files.absolute(checkpoint)
    inside = whole.name.isdecimal() and whole.parent.name == "checkpoints"
    run = whole.parent.parent
    return RunDirectory(run) if inside and (run / "run.json").exists() else None


def _read(checkpoint: Path, request: Request) -> SavedPolicy:
    """Rebuilds the system from its own settings, and restores the chosen member's parameters."""
    request.refuse_network(checkpoint)
    progress = read_progress(checkpoint)
    with files.reraise_as(f"{checkpoint} does not describe its run", Unreadable):
        name, spec = str(progress["system"]), EnvSpec.from_json(progress["spec"])
        settings = dict(progress["config"])
    user_code.require_allowed([name], request.allow, checkpoint)
    kind = catalogue.find_system(name)
    config = layers.parse_run(kind, settings, {"system": request.search_settings(kind)})
    user_code.require_allowed([config.network.module], request.allow, checkpoint)
    members = population.members_of(config)
    index = request.choose_member(checkpoint, len(members))
    for x in (x for x in progress["diverged"] if x["member"] == index):
        raise MemberDiverged(
            f"member {index} of {checkpoint} diverged: {x['cause']} at step {x['step']}."
            " Choose another member, or an earlier checkpoint."
        )
    own = {k: x for k, x in members[index].floats.items() if k not in request.search_settings(kind)}
    config = population.alone(config, members[index]._replace(floats=own))
    system = kind(config.system, config.network, spec, config.num_envs)
    shapes = jax.eval_shape(system.init, np.zeros(2, np.uint32)).params
    axis = (len(members),) if members[1:] else ()  # A population's leading axis.
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(axis + x.shape, x.dtype), shapes)
    params = checkpoints.restore(checkpoint, {"params": shapes})["params"]
    params = jax.tree.map(lambda x: np.array(x[index]), params) if axis else params
    if isinstance(params, Params) and not request.ema:
        params = params._replace(ema_ac_params=None)
    return SavedPolicy(
        system,
        params,
        network_of(system, config, params),
        system=config.system.name,
        env=config.env,
        step=progress["step"],
        averaged=isinstance(params, Params) and params.ema_ac_params is not None,
        seed=config.seed,
        evaluation=config.eval,
        notes=_member_note(request, len(members)),
    )
