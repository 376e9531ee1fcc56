"""One task of the DeepMind Control Suite. Worker processes import this, so it imports no JAX."""

import importlib
import math
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np

from stoix_like.platform.patches import dm_control_without_opengl, silent_mujoco


def import_suite() -> ModuleType:
    """`dm_control.suite`, which looks for no display unless `MUJOCO_GL` names a back end."""
    dm_control_without_opengl()
    return importlib.import_module("dm_control.suite")


class DMCInstance:
    """A task as a `HostEnvironment`. Its observation is the suite's parts in one flat vector."""

    def __init__(self, domain: str, task: str, repeat: int, options: Mapping[str, Any]) -> None:
        """Loads the task, in which each action will be played `repeat` times."""
        self._repeat, suite = repeat, import_suite()
        with silent_mujoco():
            self.env = suite.load(
                domain, task, {**options, "random": 0}, {"flat_observation": True}
            )

    @property
    def time_limit(self) -> int | None:
        """The number of decisions in an episode."""
        steps = self.env._step_limit  # noqa: SLF001  The suite has no public way to it.
        return math.ceil(steps / self._repeat) if math.isfinite(steps) else None

    def reset(self, seed: int) -> tuple:
        """Starts the episode of this seed, and returns the fields of an `Outcome`."""
        self.env.task.random.seed(int(seed))
        return self.env.reset().observation["observations"], 0.0, False, False, None, None

    def step(self, action: np.ndarray) -> tuple:
        """Repeats an action, and returns the fields of an `Outcome` with the rewards' sum."""
        reward = 0.0
        for _ in range(self._repeat):
            step = self.env.step(action)
            reward += step.reward
            if step.last():
                break
        terminated = step.discount == 0
        truncated = step.last() and not terminated
        return step.observation["observations"], reward, terminated, truncated, None, None

    def close(self) -> None:
        """Frees the simulator."""
        self.env.physics.free()
