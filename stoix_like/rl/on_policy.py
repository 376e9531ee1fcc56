"""The base of the systems that learn from the latest rollout alone, in passes over minibatches."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax import Array

from stoix_like.core.accelerator import on_accelerator
from stoix_like.core.sampling import permutations
from stoix_like.core.settings import inherited, setting
from stoix_like.core.system import SystemConfig
from stoix_like.core.types import Agent, Key, Metrics, Observation, Rollout, Tree
from stoix_like.networks.actor_critic import ActorValueNetwork
from stoix_like.networks.distributions import Distribution
from stoix_like.networks.statistics import RunningStatistics
from stoix_like.rl.actor_critic import ActorCritic
from stoix_like.rl.optimiser import Optimiser, OptStates
from stoix_like.rl.params import Params
from stoix_like.rl.returns import lambda_returns

MAX_WHOLE, PIECE = 8192, 512  # Observations.
MAX_SMALL_WEIGHTS = 2**15


@dataclass(frozen=True)
class OnPolicyConfig(SystemConfig):
    """The settings that V-MPO and PPO share."""

    rollout_length: int = inherited(32)
    value_rate: float = inherited(0.05)
    epochs: int = setting(4, "Passes over each rollout.", least=1)
    minibatches: int = setting(4, "Gradient steps in each pass.", least=1)
    gae_lambda: float = setting(0.95, "Decay of the lambda-return.", least=0, most=1)
    entropy_weight: float = setting(0.01, "Weight of the policy's entropy bonus.", least=0)


class Batch(NamedTuple):
    """What one gradient step learns from. Every field starts with [steps]."""

    obs: Observation  # normalised
    extras: Tree  # what `System.act` recorded
    advantage: Array  # with mean 0 and deviation 1 over the rollout, on all devices
    target: Array  # of the critic, in its standard units


C = TypeVar("C", bound=OnPolicyConfig)


class OnPolicy(ActorCritic[C]):
    """An actor-critic with a critic of states. A subclass gives `act` and its `loss`."""

    @abstractmethod
    def loss(self, batch: Batch, weights: Tree, duals: Any) -> tuple[Array, Metrics]:
        """The scalar to minimise over `weights` and `duals`, and the metrics to log."""

    def apply_network(self, weights: Tree, obs: Observation) -> tuple[Distribution, Array]:
        """The policy, and the value in standard units, at normalised observations [...].

        On a CPU a small network takes a large batch in pieces, which stay in the processor's cache.
        The gradient computes each piece again, which costs a larger network more than it saves.
        """

        def apply(obs: Observation) -> tuple[Distribution, Array]:
            return self.network.bind(weights)(obs)

        shape, size = obs.step_count.shape, obs.step_count.size
        ours = type(self.network) is ActorValueNetwork  # Another's outputs may lack the batch axis.
        small = ours and optax.tree.size(weights) <= MAX_SMALL_WEIGHTS
        if on_accelerator() or size <= MAX_WHOLE or not small:
            return apply(obs)
        count = math.ceil(size / PIECE)

        def cut(x: Array) -> Array:
            rows = jax.lax.collapse(x, 0, len(shape))
            padding = [(0, -size % PIECE)] + [(0, 0)] * (rows.ndim - 1)
            return jnp.pad(rows, padding, "edge").reshape(count, PIECE, *rows.shape[1:])

        def joined(x: Array) -> Array:
            return jax.lax.collapse(x, 0, 2)[:size].reshape(*shape, *x.shape[2:])

        pieces = jax.lax.map(jax.checkpoint(apply, prevent_cse=False), jax.tree.map(cut, obs))
        return jax.tree.map(joined, pieces)

    def minibatch_loss(self, advantages: Array) -> tuple[Callable, Tree]:
        """A loss that takes one more argument than `loss`, and that argument for each minibatch.

        It lets a system do for all `advantages` [minibatches, steps] at once what `loss` would do
        for each in turn.
        """
        return lambda batch, weights, duals, _: self.loss(batch, weights, duals), None

    def learn(
        self, agent: Agent, rollout: Rollout, key: Key, progress: Array
    ) -> tuple[Agent, Metrics]:
        """Descends `loss` for `config.epochs` passes over the rollout [T, B].

        What is shuffled into minibatches is single steps, or with memory whole sequences of T.
        """
        config, optimiser = self.config, Optimiser(self.config, progress)
        params, batch, critic_metrics = self._advantages(agent.params, rollout)
        length = 1 if batch.obs.memory is None else config.rollout_length
        count = len(batch.target) // length
        sequences = jax.tree.map(lambda x: x.reshape(length, count, *x.shape[1:]), batch)
        order = minibatch_indices(key, count, config.epochs, config.minibatches)
        advantages = sequences.advantage.T[order].reshape(len(order), -1)
        loss_with, prepared = self.minibatch_loss(advantages)

        def update(optimiser: Optimiser, params: Params, states: OptStates, now: Tree) -> Tree:
            """One gradient step on the sequences with the indices `chosen` [size]."""
            chosen, extra = now
            part = jax.tree.map(lambda x: x[:, chosen], sequences)

            def loss(weights: Tree, duals: Tree) -> tuple[Array, Metrics]:
                obs = part.obs._replace(memory=self.network.unroll(weights, part.obs)[0])
                return loss_with(_merge_time(part._replace(obs=obs)), weights, duals, extra)

            return optimiser.step(loss, params, states)

        inputs = (order, prepared)
        params, states, metrics = optimiser.phase(update, params, agent.opt_states, inputs)
        return Agent(params, states), {**critic_metrics, **metrics}

    def _advantages(self, params: Params, rollout: Rollout) -> tuple[Params, Batch, Metrics]:
        """Generalised advantage estimation, A_t = G_t^lambda - V(s_t), on a rollout [T, B].

        Returns:
            `params` with newer value statistics, the batch [T * B], and the critic's metrics.
        """
        config, stats = self.config, params.observation_stats
        obs, next_obs = (
            self.network_class.normalise(x, stats) for x in (rollout.obs, rollout.next_obs)
        )
        value, next_value = (
            params.units.to_value(self.apply_network(params.ac_params, x)[1])
            for x in (obs, next_obs)
        )
        ends = (rollout.terminated, rollout.truncated)
        target = lambda_returns(rollout.reward, *ends, config.gamma, next_value, config.gae_lambda)
        params = params.with_returns(target, config.value_rate, network=self.network_class)

        errors, targets = (RunningStatistics.initial().updated(x) for x in (target - value, target))
        advantage = (target - value - errors.mean) / errors.deviation(floor=1e-5)
        batch = Batch(obs, rollout.extras, advantage, params.units.to_standard(target))
        explained = jnp.maximum(1 - errors.variance / targets.deviation(floor=1e-5) ** 2, -1)
        metrics = {"critic/target": targets.mean, "critic/explained": explained}
        return params, _merge_time(batch), metrics


def minibatch_indices(key: Key, steps: int, epochs: int, minibatches: int) -> Array:
    """Shuffles `range(steps)` anew for each epoch, into [epochs * minibatches, size].

    Where `minibatches` does not divide `steps`, a few indices come twice in an epoch.
    """
    size = math.ceil(steps / minibatches)
    orders = permutations(key, epochs, steps)
    return jnp.pad(orders, ((0, 0), (0, minibatches * size - steps)), "wrap").reshape(-1, size)


def _merge_time(batch: Batch) -> Batch:
    """Reshapes every field from [T, B, ...] to [T * B, ...]."""
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), batch)
