"""Replay: a Flashbax ring of steps for each environment, from which sequences are drawn."""

import math
from dataclasses import KW_ONLY, dataclass

import jax
import jax.numpy as jnp
from flashbax.buffers import trajectory_buffer
from jax import Array

from stoix_like.core.collectives import per_device_size
from stoix_like.core.settings import setting
from stoix_like.core.system import SystemConfig
from stoix_like.core.types import Key, Tree


@dataclass(frozen=True)
class ReplayConfig(SystemConfig):
    """The settings that the off-policy systems share."""

    buffer_size: int = setting(100_000, "Steps kept in replay.", least=1, split=True)
    warmup_steps: int = setting(512, "Steps collected before learning starts.", least=0)
    updates: int = setting(32, "Gradient steps after each rollout.", least=1)
    batch_size: int = setting(128, "Sequences in each gradient step.", least=1, split=True)
    sequence_length: int = setting(1, "Steps of each sequence that are trained on.", least=1)
    tau: float = setting(
        0.05, "Share of the way that the target network moves at an update.", above=0, most=1
    )
    _: KW_ONLY
    await_reward: bool = setting(False, "Count `warmup_steps` from the first reward that is not 0.")
    recency: float | None = setting(
        None,
        "Draw the newest step in replay exp(this) times as often as the oldest.",
        above=0,
        most=50,
    )

    @property
    def window_length(self) -> int:
        """How many steps a sampled sequence has in all."""
        return self.sequence_length

    def least_sizes(self, num_envs: int) -> dict[str, int]:
        """Each environment's ring must hold a whole rollout and a whole sequence."""
        return {"buffer_size": max(self.rollout_length, self.window_length) * num_envs}


@dataclass(frozen=True)
class Replay:
    """Sizes are global. A device adds to, and samples from, the rings of its own environments."""

    config: ReplayConfig
    num_envs: int

    @property
    def warmup_rollouts(self) -> int:
        """How many rollouts come before the one that completes `warmup_steps` and a sequence."""
        config = self.config
        per_env = max(config.warmup_steps / self.num_envs, config.window_length)
        return math.ceil(per_env / config.rollout_length) - 1

    def init(self, step: Tree) -> Tree:
        """Empty rings [environments, capacity, ...] for steps like `step` [...]."""
        length = math.ceil(self.config.buffer_size / self.num_envs)
        state = trajectory_buffer.init(step, self.num_envs, length)
        # Flashbax starts with a weakly typed index, and with memory that JAX need not clear.
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), state)

    def add(self, state: Tree, steps: Tree) -> Tree:
        """Appends `steps` [T, environments], overwriting the oldest."""
        return trajectory_buffer.add(state, _swap_axes(steps))

    def is_warm_since_a_reward(self, state: Tree) -> Array:
        """Whether a whole warm-up has passed since some reward other than 0, on this device."""
        reward = state.experience.reward
        capacity = reward.shape[1]
        wait = min(self.warmup_rollouts * self.config.rollout_length, capacity // 2)
        age = (state.current_index - 1 - jnp.arange(capacity)) % capacity
        return ((reward != 0) & (age >= wait)).any()

    def sample(self, state: Tree, key: Key) -> Tree:
        """Draws this device's share of a batch, as sequences [T, B]."""
        count, length = per_device_size(self.config.batch_size), self.config.window_length
        if self.config.recency:
            return _sample_recent(state, key, count, length, self.config.recency)
        return _swap_axes(trajectory_buffer.sample(state, key, count, length, period=1).experience)


def _sample_recent(state: Tree, key: Key, count: int, length: int, recency: float) -> Tree:
    """Sequences [length, count] whose density falls as exp(-recency age), for ages from 0 to 1."""
    rings, capacity = jax.tree.leaves(state.experience)[0].shape[:2]
    starts = jnp.where(state.is_full, capacity, state.current_index) - length + 1
    for_ring, for_age = jax.random.uniform(key, (2, count))
    age = -jnp.log1p(for_age * math.expm1(-recency)) / recency
    back = jnp.minimum((age * starts).astype(int), starts - 1) + length
    times = (state.current_index - back + jnp.arange(length)[:, None]) % capacity
    ring = jnp.minimum((for_ring * rings).astype(int), rings - 1)
    return jax.tree.map(lambda x: x[ring, times], state.experience)


def _swap_axes(tree: Tree) -> Tree:
    """Swaps [T, B] and [B, T] in every leaf, as Flashbax has time second."""
    return jax.tree.map(lambda x: x.swapaxes(0, 1), tree)
