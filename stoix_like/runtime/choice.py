"""Picks the runtime and the evaluator that suit a task."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from stoix_like.core.environment import HostTask
from stoix_like.core.errors import UsageError
from stoix_like.core.simulator import Simulator
from stoix_like.core.system import Mode, Player, System
from stoix_like.runtime import hosts
from stoix_like.runtime.actors_config import ActorsConfig
from stoix_like.runtime.anakin import Anakin
from stoix_like.runtime.base import Runtime
from stoix_like.runtime.evaluator import Evaluator
from stoix_like.runtime.host_evaluator import HostEvaluator
from stoix_like.runtime.members import ALONE, Members
from stoix_like.runtime.sebulba import Sebulba
from stoix_like.runtime.simulated_evaluator import SimulatedEvaluator

DEFAULT_MAX_STEPS = 10_000  # Of an evaluation's episode, in a task that has no time limit.


def divide(devices: Sequence[Any], actors: ActorsConfig) -> tuple[list[Any], list[Any]]:
    """The learner's devices, and this process's actors'. Each process divides its own alike."""
    if actors.on_cpu:
        if actors.devices:
            raise UsageError("actors.on_cpu=true and actors.devices cannot both apply.")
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


def runtime(
    system: System,
    task: Simulator | HostTask,
    mesh: Mesh,
    anneal_steps: int,
    actors: ActorsConfig,
    acting_devices: Sequence[Any],
    members: Members = ALONE,
) -> Runtime:
    if isinstance(task, HostTask):
        return Sebulba(system, task, mesh, anneal_steps, actors, acting_devices)
    if actors != ActorsConfig():
        raise UsageError(
            f"actors.* cannot apply: {task.spec.id} runs inside the learner's program."
        )
    return Anakin(system, task, mesh, anneal_steps, members)


def evaluator(
    player: Player,
    task: Simulator | HostTask,
    mesh: Mesh,
    episodes: int,
    mode: Mode,
    max_steps: int | None,
    actors: ActorsConfig,
    members: Members = ALONE,
) -> Evaluator:
    cap = max_steps or task.spec.time_limit or DEFAULT_MAX_STEPS
    if isinstance(task, HostTask):
        return HostEvaluator(player, mesh, episodes, mode, cap, task, actors)
    return SimulatedEvaluator(player, mesh, episodes, mode, cap, task, members)
