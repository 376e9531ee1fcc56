"""Learning from the latest rollout alone: its advantages, and passes over its minibatches."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from stoix_like.core.records import Agent, Key, Metrics, Observation, Rollout, Tree
from stoix_like.core.sampling import permutations
from stoix_like.core.settings import inherited, setting
from stoix_like.core.system import SystemConfig
from stoix_like.networks.actor_critic import Actor
from stoix_like.networks.statistics import Moments, normalised
from stoix_like.rl.learner import Optimiser, OptStates, Params
from stoix_like.rl.returns import lambda_returns


@dataclass(frozen=True)
class OnPolicyConfig(SystemConfig):
    rollout_length: int = inherited(SystemConfig, "rollout_length", 32)
    value_rate: float = inherited(SystemConfig, "value_rate", 0.05)
    epochs: int = setting(4, "Passes over each rollout.", least=1)
    minibatches: int = setting(4, "Gradient steps in each pass.", least=1)
    gae_lambda: float = setting(0.95, "Decay of the lambda-return.", least=0, most=1)
    entropy_weight: float = setting(0.01, "Weight of the policy's entropy bonus.", least=0)


class Batch(NamedTuple):
    """Every field starts with [steps]."""

    obs: Observation  # normalised
    extras: Tree  # What `System.act` recorded.
    advantage: Array  # with mean 0 and deviation 1 over the rollout, on all devices
    target: Array  # in the critic's standard units


def learn(
    config: OnPolicyConfig,
    network: Actor,
    loss: Callable[[Batch, Tree, Tree], tuple[Array, Metrics]],
    agent: Agent,
    rollout: Rollout,
    key: Key,
    progress: Array,
) -> tuple[Agent, Metrics]:
    """Descends `loss(minibatch, weights, duals)` for `config.epochs` passes over the rollout.

    Minibatches are made of sequences: single steps, or with memory an environment's whole rollout.
    """
    params, batch, facts = with_advantages(config, network, agent.params, rollout)
    length = 1 if batch.obs.memory is None else config.rollout_length
    count = len(batch.target) // length
    sequences = jax.tree.map(lambda x: x.reshape(length, count, *x.shape[1:]), batch)
    optimiser = Optimiser(config, progress)

    def loss_of(part: Batch, weights: Tree, duals: Tree) -> tuple[Array, Metrics]:
        obs = part.obs._replace(memory=network.unroll(weights, part.obs)[0])
        return loss(_as_steps(part._replace(obs=obs)), weights, duals)

    def update(state: tuple[Params, OptStates], chosen: Array) -> tuple[Tree, Metrics]:
        part = jax.tree.map(lambda x: x[:, chosen], sequences)
        params, opt_states, metrics = optimiser.step(functools.partial(loss_of, part), *state)
        return (params, opt_states), metrics

    order = shuffled(key, count, config.epochs, config.minibatches)
    (params, opt_states), metrics = jax.lax.scan(update, (params, agent.opt_states), order)
    return Agent(params, opt_states), {**facts, **metrics}


def with_advantages(
    config: OnPolicyConfig, network: Actor, params: Params, rollout: Rollout
) -> tuple[Params, Batch, Metrics]:
    """The rollout as a batch, and `params` with the critic's units brought up to date."""
    obs, next_obs = (
        normalised(x, params.observation_stats) for x in (rollout.obs, rollout.next_obs)
    )
    value, next_value = (
        params.units.to_value(network.bind(params.ac_params)(x)[1]) for x in (obs, next_obs)
    )
    ends = (rollout.terminated, rollout.truncated)
    target = lambda_returns(rollout.reward, *ends, config.gamma, next_value, config.gae_lambda)
    params = params.with_returns(target, config.value_rate)
    errors, targets = (Moments.initial().updated(x) for x in (target - value, target))
    advantage = (target - value - errors.mean) / errors.deviation(floor=1e-5)
    batch = Batch(obs, rollout.extras, advantage, params.units.to_standard(target))
    unexplained = errors.variance / targets.deviation(floor=1e-5) ** 2
    facts = {"critic/target": targets.mean, "critic/explained": jnp.maximum(1 - unexplained, -1)}
    return params, _as_steps(batch), facts


def shuffled(key: Key, steps: int, epochs: int, minibatches: int) -> Array:
    """Indices, [epochs * minibatches, size]. Where `steps` does not divide, a few come twice."""
    size = math.ceil(steps / minibatches)
    orders = permutations(key, epochs, steps)
    return jnp.pad(orders, ((0, 0), (0, minibatches * size - steps)), "wrap").reshape(-1, size)


def _as_steps(batch: Batch) -> Batch:
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), batch)
