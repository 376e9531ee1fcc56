"""Sequential Monte Carlo search: N particles follow the policy, and are weighted by how they fare.

Macfarlane et al. 2024, "SPO: Sequential Monte Carlo Policy Optimisation".
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from stoix_like.core.accelerator import fold
from stoix_like.core.types import Key, Tree
from stoix_like.networks.distributions import systematic_resample
from stoix_like.search.base import RecurrentFn, Root, SearchConfig, SearchOutput


class _Particles(NamedTuple):
    """All that a particle inherits from its ancestor. Every leaf starts with [N]."""

    embedding: Tree
    root_action: Array
    value: Array
    alive: Array  # whether its episode is still going on


class _Carry(NamedTuple):
    """The state of a search between two steps."""

    particles: _Particles
    action: Array  # [N] or [N, D]: the next to be played
    score: Array  # [N] summed TD errors since the last resampling
    advantage: Array  # [N] likewise up to the first resampling, while particles follow the prior
    resampled: Array  # [] whether there has been one


def smc_policy(
    root: Root,
    recurrent_fn: RecurrentFn,
    key: Key,
    *,
    config: SearchConfig,
    temperature: Array | float,
) -> SearchOutput:
    """Estimates q(a | s), proportional to pi(a | s) exp(A(s, a) / eta), with N particles.

    At depth t a particle's score grows by gamma^t (r_t + gamma V(s_{t+1}) - V(s_t)), and its
    weight is softmax(score / eta). Resampling copies particles in proportion to their weights,
    and sets the scores back to 0.

    Args:
        root: The one state to search from.
        recurrent_fn: Steps N states at once.
        key: A random key.
        config: The number of particles N, the depth and when to resample.
        temperature: [] eta, in returns.

    Returns:
        The first action of each final particle, with the particle's weight.
    """
    count, keys = config.num_particles, jax.random.split(key, config.search_depth + 1)

    def weights_of(score: Array) -> Array:
        """softmax(score / eta), for scores [N]."""
        return jax.nn.softmax((score - score.max()) / temperature)

    def step(now: _Carry, inputs: tuple[Array, Key]) -> tuple[_Carry, None]:
        """Moves every particle one step deeper, and resamples them if that is due."""
        before, (depth, key) = now.particles, inputs
        keys = jax.random.split(key, count + 2)
        after, embedding = recurrent_fn(keys[2:], root.prior.squash(now.action), before.embedding)
        td_error = after.reward + config.search_gamma * after.value - before.value
        # Selected, not multiplied: past the end of its episode a particle may hold NaN.
        gain = jnp.where(before.alive, config.search_gamma**depth * td_error, 0)
        score, advantage = now.score + gain, now.advantage + jnp.where(now.resampled, 0, gain)
        alive = before.alive & ~after.last
        particles = _Particles(embedding, before.root_action, after.value, alive)

        policy, resampled = after.prior, now.resampled
        if config.resampling == "ess" or config.resample_period < config.search_depth:
            weights = weights_of(score)
            due = _resampling_due(config, weights, depth + 1)
            drawn = systematic_resample(keys[0], weights, count)
            ancestors = jnp.where(due, drawn, jnp.arange(count))
            particles, policy = jax.tree.map(lambda x: x[ancestors], (particles, policy))
            score, resampled = jnp.where(due, 0, score), resampled | due
        return _Carry(particles, policy.sample(keys[1]), score, advantage, resampled), None

    actions, zeros = root.prior.stratified_sample(keys[0], count), jnp.zeros(count)
    copies = jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), root.embedding)
    particles = _Particles(copies, actions, root.value + zeros, jnp.ones(count, bool))
    start = _Carry(particles, actions, zeros, zeros, jnp.bool(False))
    end = fold(step, start, (jnp.arange(config.search_depth), keys[1:]))
    return SearchOutput(end.particles.root_action, weights_of(end.score), end.advantage)


def effective_sample_size(weights: Array) -> Array:
    """1 / sum_i w_i^2, from weights [..., N] to [...]. It lies between 1 and N."""
    return 1 / (weights**2).sum(-1)


def _resampling_due(config: SearchConfig, weights: Array, steps: Array) -> Array:
    """Whether to resample particles with these weights [N] after `steps` [] steps.

    It is never due after the last step, where it would only add noise to the weights.
    """
    if config.resampling == "ess":
        due = effective_sample_size(weights) < config.ess_threshold * len(weights)
    else:
        due = steps % config.resample_period == 0
    return due & (steps < config.search_depth)
