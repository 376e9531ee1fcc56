"""Reward scaling: a divisor that keeps every return within a fixed support (Lee et al. 2025).

Each environment keeps the sum G <- gamma G + r over its episode. The divisor is the deviation of
these sums, or more if the largest of them would otherwise lie beyond `PEAK`. Unlike PopArt it has
no shift and does not read the critic, so a termination is always worth 0 and no atom ever moves.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from stoix_like.core.accelerator import linear_recurrence, on_accelerator
from stoix_like.core.collectives import device_max
from stoix_like.core.types import Agent, Rollout
from stoix_like.networks.statistics import RunningStatistics

PEAK = 5.0  # What the largest sum so far is scaled to, at most.


class RewardScale(NamedTuple):
    """The statistics of the discounted sums of rewards, over all devices."""

    sums: RunningStatistics
    largest: Array  # [] in magnitude

    @classmethod
    def initial(cls) -> Self:
        """The statistics before any reward."""
        return cls(RunningStatistics.initial()._replace(variance=jnp.zeros(())), jnp.zeros(()))

    def updated(self, sums: Array) -> "RewardScale":
        """Takes in this device's discounted sums [...], and those of the others."""
        largest = jnp.maximum(self.largest, device_max(jnp.abs(sums).max()))
        return RewardScale(self.sums.updated(sums), largest)

    @property
    def divisor(self) -> Array:
        """What a return is divided by, as []."""
        return jnp.maximum(self.sums.deviation(floor=0), self.largest / PEAK)


def with_reward_scale(agent: Agent, num_envs: int) -> Agent:
    """A new agent with a replay, whose critic's units are to come from a `RewardScale`."""
    replay = agent.buffer_state.replace(discounted_sum=jnp.zeros(num_envs))
    params = agent.params._replace(value_stats=RewardScale.initial())
    return agent._replace(params=params, buffer_state=replay)


def with_rewards(agent: Agent, rollout: Rollout, gamma: Array | float) -> Agent:
    """Updates such an agent's scale with a rollout [T, B]."""
    sums = discounted_sums(agent.buffer_state.discounted_sum, rollout, gamma)
    params = agent.params._replace(value_stats=agent.params.value_stats.updated(sums))
    replay = agent.buffer_state.replace(discounted_sum=sums[-1])
    return agent._replace(params=params, buffer_state=replay)


def discounted_sums(before: Array, rollout: Rollout, gamma: Array | float) -> Array:
    """G after each step of a rollout [T, B], from the sums [B] `before` it."""
    if on_accelerator():
        kept = jnp.where(rollout.obs.step_count == 0, 0, gamma)
        return linear_recurrence(rollout.reward.at[0].add(kept[0] * before)[::-1], kept[::-1])[::-1]

    def add(total: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        reward, step_count = step
        total = jnp.where(step_count == 0, 0, gamma * total) + reward
        return total, total

    return jax.lax.scan(add, before, (rollout.reward, rollout.obs.step_count))[1]
