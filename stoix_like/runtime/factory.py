"""Picks the runtime and the evaluator that suit a task."""

from collections.abc import Sequence
from typing import Any

from jax.sharding import Mesh

from stoix_like.config.schema import ActorsConfig
from stoix_like.core.environment import HostTask
from stoix_like.core.errors import UsageError
from stoix_like.core.simulator import Simulator
from stoix_like.core.system import Mode, Player
from stoix_like.runtime.anakin.evaluator import AnakinEvaluator
from stoix_like.runtime.anakin.learner import Anakin
from stoix_like.runtime.base import Runtime
from stoix_like.runtime.evaluator import Evaluator
from stoix_like.runtime.population import SINGLE_AGENT, PopulationAxis
from stoix_like.runtime.sebulba.evaluator import SebulbaEvaluator
from stoix_like.runtime.sebulba.learner import Sebulba

DEFAULT_MAX_STEPS = 10_000  # Caps an evaluation's episodes, if the task has no time limit.


def make_runtime(
    task: Simulator | HostTask, actors: ActorsConfig, acting_devices: Sequence[Any], **fields: Any
) -> Runtime:
    """Sebulba for a host task, and Anakin for a JAX one. `fields` are those of `Runtime`."""
    if isinstance(task, HostTask):
        return Sebulba(task=task, config=actors, acting_devices=acting_devices, **fields)
    if actors != ActorsConfig():
        raise UsageError(
            f"actors.* cannot apply: {task.spec.id} runs inside the learner's program."
        )
    return Anakin(simulator=task, **fields)


def make_evaluator(
    player: Player,
    task: Simulator | HostTask,
    mesh: Mesh,
    episodes: int,
    mode: Mode,
    max_steps: int | None,
    actors: ActorsConfig,
    population: PopulationAxis = SINGLE_AGENT,
) -> Evaluator:
    """The evaluator for this kind of task. Episodes are capped at `max_steps`, if it is given."""
    cap = max_steps or task.spec.time_limit or DEFAULT_MAX_STEPS
    if isinstance(task, HostTask):
        return SebulbaEvaluator(player, mesh, episodes, mode, cap, task, actors)
    return AnakinEvaluator(player, mesh, episodes, mode, cap, task, population)
