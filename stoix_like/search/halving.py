"""A particle search that estimates a value for each first action, and halves those as it deepens.

It joins the sequential halving and the completed values of Danihelka et al. 2022, "Policy
improvement by planning with Gumbel", to particles that all step at once.

A particle belongs to one candidate for the first action and to one *scenario*, which is a sequence
of the simulator's random keys. Particles compete only within such a group, so they are chosen for
their actions and never for their luck. A candidate's value is a plain mean over the scenarios.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from stoix_like.core.accelerator import fold
from stoix_like.core.types import Key, Tree
from stoix_like.networks.distributions import MAX_COMPARED, Categorical, Distribution
from stoix_like.search.base import RecurrentFn, Root, SearchConfig, SearchOutput, heaviest


class _Particles(NamedTuple):
    """Every leaf starts with [N]."""

    embedding: Tree
    policy: Distribution
    owner: Array  # the number of its candidate
    rewards: Array  # their discounted sum
    total: Array  # that sum, and the value of where it stands
    alive: Array


class _Tally(NamedTuple):
    """What is known of the M candidates. It outlives their particles."""

    sums: Array  # [M] of their values at each depth
    depths: Array  # [M] how many that were

    @property
    def value(self) -> Array:
        return self.sums / jnp.maximum(self.depths, 1)


def candidate_count(config: SearchConfig, options: int | None) -> int:
    """M: how many first actions get particles, among this many `options` if they can be listed."""
    return min(config.num_particles // config.scenarios, options or config.num_particles)


def halving_policy(
    root: Root,
    recurrent_fn: RecurrentFn,
    key: Key,
    *,
    config: SearchConfig,
    temperature: Array | float,
    greedy: bool = False,
) -> SearchOutput:
    """Estimates Q(s, a) with N particles, and gives pi(a | s) exp(Q(s, a) / eta), normalised.

    At each depth a group's value is the mean of its particles' returns G under softmax(G / eta).
    Q is the mean of that over the scenarios, and over the depths that the candidate lasted.

    Args:
        root: The one state to search from.
        recurrent_fn: Steps N states at once.
        key: A random key.
        config: The number of particles N, of scenarios, and the depth.
        temperature: [] eta, in returns.
        greedy: Whether the candidates are the likeliest actions, and not drawn ones.
    """
    count, depth, lanes = config.num_particles, config.search_depth, np.arange(config.num_particles)
    root_key, prior_key, key = jax.random.split(key, 3)
    candidates, head_start = _candidates(root.prior, root_key, config, greedy)
    size, legal = len(candidates), jnp.isfinite(head_start)
    scenario, seat = lanes % config.scenarios, lanes // config.scenarios

    def step(now: tuple[_Particles, Array, _Tally], inputs: Tree) -> tuple[Tree, None]:
        (before, action, tally), (level, keep, key) = now, inputs
        noise_key, parent_key, action_key = jax.random.split(key, 3)
        keys = jax.random.split(noise_key, config.scenarios)[scenario]
        after, embedding = recurrent_fn(keys, root.prior.squash(action), before.embedding)
        # Selected, not multiplied: past the end of its episode a particle may hold NaN.
        discount, alive = config.search_gamma**level, before.alive
        rewards = before.rewards + jnp.where(alive, discount * after.reward, 0)
        total = jnp.where(
            alive, rewards + discount * config.search_gamma * after.value, before.total
        )
        alive &= ~after.last
        particles = _Particles(embedding, after.prior, before.owner, rewards, total, alive)

        def logits_for(owner: Array) -> Array:
            """[N, N] how each lane, if it has this owner, weighs the particles of its group."""
            mates = (owner[:, None] == before.owner) & (scenario[:, None] == scenario)
            return jnp.where(
                mates, total - jnp.where(mates, total, -jnp.inf).max(1)[:, None], -jnp.inf
            )

        of_group = jax.nn.softmax(logits_for(before.owner) / temperature) @ total
        leads = before.owner == jnp.arange(size)[:, None]
        share = leads / jnp.isfinite(logits_for(before.owner)).sum(1) / config.scenarios
        present = leads.any(1)
        tally = _Tally(tally.sums + share @ of_group, tally.depths + present)

        merit = jnp.where(present, head_start + (tally.value - root.value) / temperature, -jnp.inf)
        owner = _ranked(merit)[seat % jnp.minimum(keep, present.sum())]
        parent = _drawn(parent_key, jax.nn.softmax(logits_for(owner) / temperature))
        particles = jax.tree.map(lambda x: x[parent], particles)
        action = _next_actions(particles.policy, parent, scenario, action_key)
        return (particles, action, tally), None

    owner = jnp.mod(seat, legal.sum())
    states, priors = jax.tree.map(
        lambda x: jnp.broadcast_to(x, (count, *x.shape)), (root.embedding, root.prior)
    )
    nothing = jnp.zeros(count)
    first = _Particles(states, priors, owner, nothing, nothing, jnp.ones(count, bool))
    halvings = np.arange(1, depth + 1) * math.ceil(math.log2(size)) // depth
    keep = np.maximum(np.ceil(size / 2**halvings).astype(int), 2)
    start = (first, candidates[owner], _Tally(jnp.zeros(size), jnp.zeros(size)))
    *_, tally = fold(step, start, (np.arange(depth), keep, jax.random.split(key, depth)))

    if isinstance(root.prior, Categorical):
        actions, log_prior = root.prior.candidates(key, count)
        values = _completed(root, candidates, tally)
        sampled = values[root.prior.stratified_sample(prior_key, count)]
    else:
        actions, log_prior, values = candidates, jnp.zeros(size), tally.value
        sampled = values[lanes % size]
    best = jnp.where(jnp.isfinite(log_prior), values, -jnp.inf).max()
    weights = jax.nn.softmax(log_prior + jnp.minimum(values - best, 0) / temperature)
    return SearchOutput(*heaviest(actions, weights), sampled - root.value, weights @ values)


def _candidates(prior: Distribution, key: Key, config: SearchConfig, greedy: bool) -> Tree:
    """The first actions [M], and what each has in its favour [M] before any search.

    Discrete ones are distinct, by Gumbel's top-k trick. Illegal ones come last, with -inf.
    """
    if not isinstance(prior, Categorical):
        size = candidate_count(config, None)
        return prior.stratified_sample(key, size), jnp.zeros(size)
    noise = 0 if greedy else jax.random.gumbel(key, prior.legal.shape)
    scores = jnp.where(prior.legal, prior.log_probs + noise, -jnp.inf)
    return jax.lax.top_k(scores, candidate_count(config, len(scores)))[::-1]


def _next_actions(policy: Distribution, parent: Array, scenario: np.ndarray, key: Key) -> Array:
    """Draws an action for each particle [N]. Copies of one parent take different discrete ones.

    Those are drawn with the same noise throughout a scenario, so that candidates differ less by
    the draws that follow them.
    """
    if not isinstance(policy, Categorical) or policy.legal.shape[-1] > MAX_COMPARED:
        return policy.sample(key)
    noise = jax.random.gumbel(key, (scenario.max() + 1, policy.legal.shape[-1]))
    scores = policy.log_probs + noise[scenario]
    elder_siblings = jnp.tril(parent[:, None] == parent, -1).sum(1)
    place = elder_siblings % policy.legal.sum(-1)
    return jax.vmap(lambda scores, place: _ranked(scores)[place])(scores, place)


def _drawn(key: Key, weights: Array) -> Array:
    """An index [N] for each row of `weights` [N, N], from one random number a row."""
    sums = jnp.where(weights > 0, weights.cumsum(1), 0)
    return (sums >= (1 - jax.random.uniform(key, (len(sums), 1))) * sums.max(1)[:, None]).argmax(1)


def _ranked(scores: Array) -> Array:
    """The indices of `scores` [K], the highest first. Comparing pairs is quicker than a sort."""
    index = jnp.arange(len(scores))
    ahead = (scores > scores[:, None]) | ((scores == scores[:, None]) & (index < index[:, None]))
    return (ahead.sum(1) == index[:, None]).argmax(1)


def _completed(root: Root, candidates: Array, tally: _Tally) -> Array:
    """Q for every action [A]. One that was not tried gets a mean of the root's value and theirs.

    It never gets more than their mean. Otherwise a hopeful critic and a low temperature would give
    all the weight to the actions that nothing is known of.
    """
    assert isinstance(root.prior, Categorical)
    tried = tally.depths > 0
    prior = jax.nn.softmax(jnp.where(tried, root.prior.log_probs[candidates], -jnp.inf))
    mean, count = prior @ tally.value, tally.depths.sum()
    mixed = (jnp.minimum(root.value, mean) + count * mean) / (1 + count)
    values = jnp.full(root.prior.legal.shape, mixed)
    return values.at[candidates].set(jnp.where(tried, tally.value, mixed))
