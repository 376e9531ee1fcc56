"""The records that pass between environments, systems and runtimes.

Their field names are the paths of a checkpoint. A field that is None adds no path.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from jax import Array

Tree: TypeAlias = Any
Key: TypeAlias = Array  # Raw uint32 key data, which plain Orbax can read back.
Metrics: TypeAlias = Mapping[str, Array | float]

FIRST, MID, LAST = 0, 1, 2


class Observation(NamedTuple):
    agent_view: Array  # float32: the observation's numbers, in their own shape or else in a row
    action_mask: Array | None  # [A] bool, true where legal; None unless actions are `Discrete`
    step_count: Array  # [] steps since the episode began
    categories: Array | None = None  # [parts] int32: its discrete parts, from 0
    images: tuple[Array, ...] | None = None  # its images, as they came
    memory: Tree = None  # what a recurrent agent recalls of the episode's earlier steps


class TimeStep(NamedTuple):
    step_type: Array  # [] FIRST, MID or LAST
    reward: Array  # []
    discount: Array  # [] 0 where the task really ended, else 1
    observation: Observation
    extras: Tree = None

    @property
    def last(self) -> Array:
        return self.step_type == LAST

    @property
    def terminated(self) -> Array:
        return self.discount == 0

    @property
    def truncated(self) -> Array:
        return self.last & ~self.terminated


class EpisodeMetrics(NamedTuple):
    episode_return: Array  # [] of the latest finished episode
    episode_length: Array  # []
    is_terminal_step: Array  # [] whether that episode finished on this very step
    success: Array | None = None  # [] on that step 1 or 0, or -1 if the task did not say


class Rollout(NamedTuple):
    """Fresh experience. Every field starts with [time, environments]."""

    obs: Observation
    extras: Tree  # What `System.act` asked to have recorded.
    reward: Array
    terminated: Array
    truncated: Array  # Cut short by a time limit; never together with `terminated`.
    next_obs: Observation  # The true successor, also where a reset followed.
    info: EpisodeMetrics


class Agent(NamedTuple):
    """The part of the learner state that a system owns."""

    params: Tree  # All that acting needs. The same on every device.
    opt_states: Tree  # The same on every device.
    buffer_state: Tree = None  # Arrays start with [environments]; scalars are shared.


class LearnerState(NamedTuple):
    """All that training needs in order to go on. No leaf has a device axis."""

    params: Tree
    opt_states: Tree
    buffer_state: Tree
    key: Key
    env_state: Tree  # Every leaf starts with [environments].
    timestep: TimeStep  # Likewise.
