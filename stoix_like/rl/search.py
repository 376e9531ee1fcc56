"""Sequential Monte Carlo search through the real simulator, from one state.

Macfarlane et al. 2024, "SPO: Sequential Monte Carlo Policy Optimisation".
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from stoix_like.core.records import Key, Observation, Tree
from stoix_like.core.settings import setting
from stoix_like.core.simulator import Simulator, World
from stoix_like.core.system import SystemConfig
from stoix_like.networks.distributions import Distribution, systematic


@dataclass(frozen=True)
class SearchConfig(SystemConfig):
    num_particles: int = setting(
        16, "Simulated futures in each search.", least=2, most=65_536, acting=True
    )
    search_depth: int = setting(4, "Steps in each of them.", least=1, most=1000, acting=True)
    search_gamma: float = setting(1.0, "Discount within a search.", least=0, most=1, acting=True)
    resampling: Literal["periodic", "ess"] = setting(
        "periodic", "Resample on a schedule, or when few particles hold the weight.", acting=True
    )
    resample_period: int = setting(4, "Steps between `periodic` resamplings.", least=1, acting=True)
    ess_threshold: float = setting(
        0.5, "`ess` resamples below this effective fraction.", least=0, most=1, acting=True
    )


class Found(NamedTuple):
    actions: Array  # [N, *action] the first action of each final particle
    weights: Array  # [N] of those particles; they sum to 1
    # [N] scores up to the first resampling, while the particles still follow the prior.
    # After one they no longer belong to `actions`.
    advantages: Array


class _Particles(NamedTuple):
    """All that a particle inherits from its ancestor. Every leaf starts with [N]."""

    state: Tree
    root_action: Array
    value: Array
    alive: Array


class _Progress(NamedTuple):
    particles: _Particles
    action: Array  # [N, *action] the next to be played
    score: Array  # [N] summed TD errors since the last resampling
    advantage: Array  # [N]
    resampled: Array  # [] whether there has been one


@dataclass(frozen=True)
class Search:
    config: SearchConfig
    guide: Callable[[Observation], tuple[Distribution, Array]]  # The value is a return.
    temperature: Array | float  # In returns too.

    def __call__(self, world: World, prior: Distribution, value: Array, key: Key) -> Found:
        """`prior` and `value` are those of the world's present state."""
        count, depth = self.config.num_particles, self.config.search_depth
        keys = jax.random.split(key, depth + 1)
        actions, zeros = prior.spread(keys[0], count), jnp.zeros(count)
        copies = jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), world.state)
        particles = _Particles(copies, actions, value + zeros, jnp.ones(count, bool))
        start = _Progress(particles, actions, zeros, zeros, jnp.bool(False))
        step = functools.partial(self._step, world.simulator, prior.squash)
        end, _ = jax.lax.scan(step, start, (jnp.arange(depth), keys[1:]))
        return Found(end.particles.root_action, self._weights(end.score), end.advantage)

    def _step(
        self, simulator: Simulator, squash: Callable, now: _Progress, turn: tuple[Array, Key]
    ) -> tuple[_Progress, None]:
        config, before, (depth, key) = self.config, now.particles, turn
        keys = jax.random.split(key, config.num_particles + 2)
        state, timestep = jax.vmap(simulator.step)(before.state, squash(now.action), keys[2:])
        policy, value = self.guide(timestep.observation)
        value = jnp.where(timestep.terminated, 0, value)
        error = timestep.reward + config.search_gamma * value - before.value
        # Selected, not multiplied: past its end a particle may hold NaN.
        gain = jnp.where(before.alive, config.search_gamma**depth * error, 0)
        score, advantage = now.score + gain, now.advantage + jnp.where(now.resampled, 0, gain)
        particles = _Particles(state, before.root_action, value, before.alive & ~timestep.last)

        resampled = now.resampled
        if config.resampling == "ess" or config.resample_period < config.search_depth:
            weights = self._weights(score)
            due = self._due(weights, depth + 1)
            drawn = systematic(keys[0], weights, len(score))
            ancestors = jnp.where(due, drawn, jnp.arange(len(score)))
            particles, policy = jax.tree.map(lambda x: x[ancestors], (particles, policy))
            score, resampled = jnp.where(due, 0, score), resampled | due
        return _Progress(particles, policy.sample(keys[1]), score, advantage, resampled), None

    def _due(self, weights: Array, steps: Array) -> Array:
        """Never after the last step, where resampling would only add noise to the weights."""
        config = self.config
        if config.resampling == "ess":
            due = effective_size(weights) < config.ess_threshold * len(weights)
        else:
            due = steps % config.resample_period == 0
        return due & (steps < config.search_depth)

    def _weights(self, score: Array) -> Array:
        return jax.nn.softmax((score - score.max()) / self.temperature)


def effective_size(weights: Array) -> Array:
    """From 1, where one particle on the last axis has all the weight, to their number."""
    return 1 / (weights**2).sum(-1)
