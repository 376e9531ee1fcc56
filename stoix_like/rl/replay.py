"""Replay: a Flashbax ring of steps for each environment, read as windows."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flashbax.buffers import trajectory_buffer

from stoix_like.core.collectives import device_share
from stoix_like.core.errors import UsageError
from stoix_like.core.records import Key, Tree
from stoix_like.core.settings import setting
from stoix_like.core.system import SystemConfig


@dataclass(frozen=True)
class ReplayConfig(SystemConfig):
    buffer_size: int = setting(100_000, "Steps kept in replay.", least=1, split=True)
    warmup_steps: int = setting(512, "Steps collected before learning starts.", least=0)
    updates: int = setting(32, "Gradient steps after each rollout.", least=1)
    batch_size: int = setting(128, "Windows per gradient step.", least=1, split=True)
    sequence_length: int = setting(1, "Steps of each window that are trained on.", least=1)
    tau: float = setting(0.05, "How far the target moves when it is updated.", above=0, most=1)


@dataclass(frozen=True)
class Replay:
    """Sizes are global. A device adds to, and samples from, the rings of its own environments."""

    size: int
    num_envs: int
    rollout_length: int
    window_length: int

    def __post_init__(self) -> None:
        needed = max(self.rollout_length, self.window_length) * self.num_envs
        if self.size < needed:
            raise UsageError(
                f"system.buffer_size={self.size} is too small: it must hold a rollout and a window"
                f" for each of num_envs={self.num_envs} environments, which is {needed} steps."
            )

    def init(self, step: Tree) -> Tree:
        """Empty rings for steps like `step`."""
        state = trajectory_buffer.init(step, self.num_envs, math.ceil(self.size / self.num_envs))
        # Flashbax starts with a weakly typed index, and with memory that JAX need not clear.
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), state)

    def add(self, state: Tree, steps: Tree) -> Tree:
        """`steps` is [time, environments]."""
        return trajectory_buffer.add(state, _swap_axes(steps))

    def sample(self, state: Tree, key: Key, count: int) -> Tree:
        """This device's share of `count` windows, as [time, windows]."""
        sample = trajectory_buffer.sample(
            state, key, device_share(count), self.window_length, period=1
        )
        return _swap_axes(sample.experience)

    def rollouts_to_fill(self, steps: int) -> int:
        """How many rollouts it takes to add `steps` steps, and at least one whole window."""
        per_env = max(steps / self.num_envs, self.window_length)
        return math.ceil(per_env / self.rollout_length)


def _swap_axes(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: x.swapaxes(0, 1), tree)
