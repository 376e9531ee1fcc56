"""Replay: a Flashbax ring of steps for each environment, from which sequences are drawn."""

import functools
import math
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from flashbax.buffers import trajectory_buffer
from jax import Array

from stoix_like.core.collectives import per_device_size
from stoix_like.core.settings import setting
from stoix_like.core.system import SystemConfig
from stoix_like.core.types import Key, Tree
from stoix_like.rl.frames import Frames, FrameState, without_rows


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
    compact_replay: bool = setting(
        False, "Keep each observation and each frame once, and binary ones as bytes."
    )

    @property
    def window_length(self) -> int:
        """How many steps a sampled sequence has in all."""
        return self.sequence_length

    def least_sizes(self, num_envs: int) -> dict[str, int]:
        """Each environment's ring must hold a whole rollout and a whole sequence."""
        return {"buffer_size": max(self.rollout_length, self.window_length) * num_envs}


@chex.dataclass(frozen=True)
class ReplayState(trajectory_buffer.TrajectoryBufferState):
    """Flashbax's state, and what else has an entry for each environment."""

    frames: FrameState | None = None  # The observations, if the replay is compact.
    discounted_sum: Array | None = None  # [environments] for a `RewardScale`.


class _Compact(NamedTuple):
    """A step of a compact replay."""

    step: Tree  # without what `Frames` holds
    row: Array  # of its successor


@dataclass(frozen=True)
class Replay:
    """Sizes are global. A device adds to, and samples from, the rings of its own environments."""

    config: ReplayConfig
    num_envs: int
    frames: Frames | None = None  # If given, it holds the observations of steps with a `next_obs`.

    @property
    def warmup_rollouts(self) -> int:
        """How many rollouts come before the one that completes `warmup_steps` and a sequence."""
        config = self.config
        per_env = max(config.warmup_steps / self.num_envs, config.window_length)
        return math.ceil(per_env / config.rollout_length) - 1

    def init(self, step: Tree) -> Tree:
        """Empty rings [environments, capacity, ...] for steps like `step` [...]."""
        config, frames = self.config, None
        length = math.ceil(config.buffer_size / self.num_envs)
        if self.frames and step.next_obs is not None:
            least = max(config.rollout_length, config.window_length)
            frames = self.frames.init(step.obs, self.num_envs, length, least)
            step = _compact(step, jnp.int32(0))
        state = trajectory_buffer.init(step, self.num_envs, length)
        # Flashbax starts with a weakly typed index, and with memory that JAX need not clear.
        return ReplayState(
            **jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), state), frames=frames
        )

    def add(self, state: Tree, steps: Tree) -> Tree:
        """Appends `steps` [T, environments], overwriting the oldest."""
        if self.frames and state.frames:
            frames, rows = self.frames.add(state.frames, steps.obs, steps.next_obs)
            state, steps = state.replace(frames=frames), _compact(steps, rows)
        return trajectory_buffer.add(state, _swap_axes(steps))

    def is_warm_since_a_reward(self, state: Tree) -> Array:
        """Whether a whole warm-up has passed since some reward other than 0, on this device."""
        reward = (state.experience.step if state.frames else state.experience).reward
        capacity = reward.shape[1]
        wait = min(self.warmup_rollouts * self.config.rollout_length, capacity // 2)
        age = (state.current_index - 1 - jnp.arange(capacity)) % capacity
        return ((reward != 0) & (age >= wait)).any()

    def sample(self, state: Tree, key: Key) -> Tree:
        """Draws this device's share of a batch, as sequences [T, B]."""
        count, length = per_device_size(self.config.batch_size), self.config.window_length
        if not (self.config.recency or state.frames):
            drawn = trajectory_buffer.sample(state, key, count, length, period=1)
            return _swap_axes(drawn.experience)
        ring, times = self._places(state, key, count)
        steps = jax.tree.map(lambda x: x[ring, times], state.experience)
        if not (self.frames and state.frames):
            return steps
        (steps, row), read = steps, functools.partial(self.frames.read, state.frames, ring)
        return steps._replace(obs=read(row - 1, steps.obs), next_obs=read(row, steps.next_obs))

    def _places(self, state: Tree, key: Key, count: int) -> tuple[Array, Array]:
        """The rings [B] and the times [T, B] of sequences that are whole.

        With `recency` their density falls as exp(-recency age), for ages from 0 to 1.
        """
        length, recency = self.config.window_length, self.config.recency
        rings, capacity = jax.tree.leaves(state.experience)[0].shape[:2]
        for_ring, age = jax.random.uniform(key, (2, count))
        ring = jnp.minimum((for_ring * rings).astype(int), rings - 1)
        held = jnp.where(state.is_full, capacity, state.current_index)
        if self.frames and state.frames:
            held = jnp.minimum(held, self.frames.intact(state.frames)[ring])
        starts = held - length + 1
        age = -jnp.log1p(age * math.expm1(-recency)) / recency if recency else age
        back = jnp.minimum((age * starts).astype(int), starts - 1) + length
        return ring, (state.current_index - back + jnp.arange(length)[:, None]) % capacity


def _compact(steps: Tree, rows: Array) -> _Compact:
    obs, next_obs = map(without_rows, (steps.obs, steps.next_obs))
    return _Compact(steps._replace(obs=obs, next_obs=next_obs), rows)


def _swap_axes(tree: Tree) -> Tree:
    """Swaps [T, B] and [B, T] in every leaf, as Flashbax has time second."""
    return jax.tree.map(lambda x: x.swapaxes(0, 1), tree)
