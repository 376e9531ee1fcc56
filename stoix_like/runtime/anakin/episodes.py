"""A batch of JAX environments that reset automatically and track their episodes' returns."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from stoix_like.core.simulator import Simulator
from stoix_like.core.types import EpisodeMetrics, Key, Observation, TimeStep, Tree
from stoix_like.runtime.anakin.resets import Restart, on_demand, split_each


class EpisodeState(NamedTuple):
    """The state of a batch of environments. Every leaf starts with [environments]."""

    env_state: dict[str, Tree]  # The simulator's state, and under "key" the source of its noise.
    key: Key  # The source of randomness for resets.
    running_count_episode_return: Array
    running_count_episode_length: Array
    episode_return: Array  # This and the length are those of the latest finished episode.
    episode_length: Array

    @property
    def simulator_state(self) -> dict[str, Tree]:
        """The states as the simulator takes them, without their random keys."""
        return {name: value for name, value in self.env_state.items() if name != "key"}


class Extras(NamedTuple):
    """What a time step adds, since after an episode's end its observation starts the next one."""

    episode_metrics: EpisodeMetrics
    next_obs: Observation  # The true successor.


def start(simulator: Simulator, key: Key, num_envs: int) -> tuple[EpisodeState, TimeStep]:
    """Resets `num_envs` environments, and returns their states and first time steps [B]."""
    first_keys, reset_keys, step_keys = jax.random.split(key, (3, num_envs))
    state, timestep = jax.vmap(simulator.reset)(first_keys)
    score, length = jnp.zeros(num_envs), jnp.zeros(num_envs, jnp.int32)
    extras = Extras(EpisodeMetrics(score, length, timestep.last), timestep.observation)
    episodes = EpisodeState({**state, "key": step_keys}, reset_keys, score, length, score, length)
    return episodes, timestep._replace(extras=extras)


def step(
    simulator: Simulator, episodes: EpisodeState, action: Array, restart: Restart | None = None
) -> tuple[EpisodeState, TimeStep]:
    """Steps every environment, and resets those whose episode has ended.

    Args:
        simulator: The task.
        episodes: The states, [B].
        action: [B, ...] indices from 0, or vectors in [-1, 1].
        restart: How the resets are computed, if not `on_demand`.
    """
    step_keys, noise = split_each(episodes.env_state["key"])
    state, timestep = jax.vmap(simulator.step)(episodes.simulator_state, action, noise)
    ended, own_metrics = timestep.last, simulator.metrics(state)
    carry = (state, timestep.observation, episodes.key)
    state, obs, reset_keys = (restart or on_demand(simulator))(ended, carry)

    score = episodes.running_count_episode_return + timestep.reward
    length = episodes.running_count_episode_length + 1
    episodes = EpisodeState(
        env_state={**state, "key": step_keys},
        key=reset_keys,
        running_count_episode_return=jnp.where(ended, 0, score),
        running_count_episode_length=jnp.where(ended, 0, length),
        episode_return=jnp.where(ended, score, episodes.episode_return),
        episode_length=jnp.where(ended, length, episodes.episode_length),
    )
    success = timestep.extras
    metrics = EpisodeMetrics(episodes.episode_return, episodes.episode_length, ended, success)
    extras = Extras(metrics._replace(metrics=own_metrics), next_obs=timestep.observation)
    return episodes, timestep._replace(observation=obs, extras=extras)
