"""Trains V-MPO on a Gymnasium environment of your own: python examples/gymnasium_task.py"""

from typing import Any

import gymnasium as gym
import numpy as np

import stoix_like


class Thermostat(gym.Env):
    """Hold a room at 294 K with a heater of up to 2,000 W. No unit has to be rescaled."""

    observation_space = gym.spaces.Box(250, 350, (1,))
    action_space = gym.spaces.Box(0, 2000, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)  # Draw from `np_random` alone, and a resume is exact.
        self.kelvin, self.steps = self.np_random.uniform(285, 300), 0
        return self.seen(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        self.kelvin += float(action[0]) / 500 - (self.kelvin - 280) / 10
        self.steps += 1
        error = abs(self.kelvin - 294)
        return self.seen(), -error, False, self.steps == 30, {"is_success": error < 1}

    def seen(self) -> np.ndarray:
        return np.array([self.kelvin], np.float32)


if __name__ == "__main__":
    run = stoix_like.train("vmpo", env=Thermostat, total_steps=100_000, run_dir="runs/thermostat")
    print(f"success rate: {run.metrics[-1]['eval/success_rate']:.0%}")
    print(f"at 290 K the heater is set to {run.policy([290.0])[0]:.0f} W")
