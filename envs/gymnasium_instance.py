"""One Gymnasium environment. Worker processes import this, so it imports no JAX."""

import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from .success import reported_success


def hush_mujoco() -> None:
    """It would repeat each warning for every instance, and write it to ./MUJOCO_LOG.TXT."""

    def warn(text: str) -> None:
        if "is deprecated" not in text:  # Those are about Gymnasium's own models.
            warnings.warn(f"MuJoCo: {text}", stacklevel=1)

    if (mujoco := sys.modules.get("mujoco")) and not mujoco.get_mju_user_warning():
        mujoco.set_mju_user_warning(warn)


class GymnasiumInstance:
    """None of Gymnasium's vector environments is used, as each episode needs a seed of its own."""

    def __init__(self, make: Callable[[], Any]) -> None:
        hush_mujoco()
        self.env = make()

    def reset(self, seed: int) -> tuple:
        observation, info = self.env.reset(seed=int(seed))
        return observation, 0.0, False, False, info.get("action_mask"), None

    def step(self, action: np.ndarray) -> tuple:
        observation, reward, terminated, truncated, info = self.env.step(action)
        success = reported_success(info)
        reward = reward.item() if isinstance(reward, np.ndarray) else reward
        ends = bool(terminated), bool(truncated)
        mask = info.get("action_mask")
        return observation, reward, *ends, mask, None if success is None else bool(success)

    def close(self) -> None:
        self.env.close()
