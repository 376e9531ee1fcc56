"""One Gymnasium environment. Worker processes import this, so it imports no JAX."""

from collections.abc import Callable
from typing import Any

import numpy as np

from stoix_like.platform.patches import hush_mujoco

from ..adapting import reported_success


class GymnasiumInstance:
    """A Gymnasium environment as a `HostEnvironment`.

    Gymnasium's vector environments are not used, as each episode needs a seed of its own.
    """

    def __init__(self, make: Callable[[], Any]) -> None:
        hush_mujoco()
        self.env = make()

    def reset(self, seed: int) -> tuple:
        """Starts the episode of this seed, and returns the fields of an `Outcome`."""
        observation, info = self.env.reset(seed=int(seed))
        return observation, 0.0, False, False, info.get("action_mask"), None

    def step(self, action: np.ndarray) -> tuple:
        """Plays an action in the task's own units, and returns the fields of an `Outcome`."""
        observation, reward, terminated, truncated, info = self.env.step(action)
        success = reported_success(info)
        reward = reward.item() if isinstance(reward, np.ndarray) else reward
        ends = bool(terminated), bool(truncated)
        mask = info.get("action_mask")
        return observation, reward, *ends, mask, None if success is None else bool(success)

    def close(self) -> None:
        """Closes the environment."""
        self.env.close()
