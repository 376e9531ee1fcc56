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
UNSTABLE = 3  # A last step on which the task's numbers were not finite.


class Observation(NamedTuple):
    """What a network sees: a task's observation, with its parts sorted by kind."""

    agent_view: (
        Array  # float32: the numeric parts, in their own shape if there is just one, or flat
    )
    action_mask: Array | None  # [A] bool, true where legal, for each choice in turn; or None
    step_count: Array  # [] steps since the episode began
    categories: Array | None = None  # [parts] int32: its discrete parts, from 0
    images: tuple[Array, ...] | None = None  # its images, as they came
    memory: Tree = None  # the recurrent state before this observation; None without memory


class TimeStep(NamedTuple):
    """The result of a reset or a step, as in dm_env."""

    step_type: Array  # [] FIRST, MID, LAST or UNSTABLE
    reward: Array  # []
    discount: Array  # [] 0 where the task really ended, else 1
    observation: Observation
    extras: Tree = None

    @property
    def last(self) -> Array:
        """Whether the episode ended here, for either reason."""
        return self.step_type >= LAST

    @property
    def terminated(self) -> Array:
        """Whether the task reached a terminal state, which has no future value."""
        return self.discount == 0

    @property
    def truncated(self) -> Array:
        """Whether the episode was cut short, as by a time limit."""
        return self.last & ~self.terminated


class EpisodeMetrics(NamedTuple):
    """The score of an environment's most recently finished episode."""

    episode_return: Array  # [] of the latest finished episode
    episode_length: Array  # []
    is_terminal_step: Array  # [] whether that episode finished on this very step
    success: Array | None = None  # [] on that step 1 or 0, or -1 if the task did not say
    unstable: Array | None = None  # [] whether the step was `UNSTABLE`. It is None for a system.
    metrics: Array | None = None  # [M] the task's own, on that step. It is None for a system.


class Rollout(NamedTuple):
    """The steps collected since the last learning phase. Each field starts with [T, B].

    T is `system.rollout_length`, and B is the number of environments on this device.
    """

    obs: Observation
    extras: Tree  # What `System.act` asked to have recorded.
    reward: Array
    terminated: Array
    truncated: Array  # Cut short by a time limit; never together with `terminated`.
    next_obs: Observation  # The true successor, also where a reset followed.
    info: EpisodeMetrics


class Agent(NamedTuple):
    """The part of the learner state that a system owns."""

    params: Tree  # All that acting needs. It is the same on every device.
    opt_states: Tree  # The same on every device.
    buffer_state: Tree = None  # Arrays start with [environments]; scalars are shared.


class LearnerState(NamedTuple):
    """All that training needs in order to go on. No leaf has a device axis."""

    params: Tree
    opt_states: Tree
    buffer_state: Tree
    key: Key
    env_state: Tree  # Every leaf starts with [environments].
    timestep: TimeStep  # Every leaf starts with [environments].
