"""V-MPO: on-policy MPO with a critic of states, for discrete and continuous actions.

Song et al. 2019. The target policy collects a rollout. Each gradient step on a part of it
  1. fits the critic to the lambda-return,
  2. weights the better half of the steps by their advantage, within a KL budget (the E-step),
  3. fits the policy to the actions of those steps, within a second KL budget (the M-step).
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

import stoix_like
from stoix_like.core.accelerator import on_accelerator
from stoix_like.core.collectives import all_gather, local_shard
from stoix_like.core.settings import inherited, setting
from stoix_like.core.simulator import WorldModel
from stoix_like.core.system import Mode
from stoix_like.core.types import Agent, Key, Metrics, Observation, Rollout, Tree
from stoix_like.rl.actor_critic import select_action
from stoix_like.rl.duals import DualConfig, Duals, e_step, kl_penalty
from stoix_like.rl.on_policy import Batch, OnPolicy, OnPolicyConfig
from stoix_like.rl.params import Params


@dataclass(frozen=True)
class VMPOConfig(OnPolicyConfig, DualConfig):
    """V-MPO's settings."""

    name: str = inherited("vmpo")
    initial_temperature: float = inherited(1.0)
    entropy_weight: float = inherited(0.1)
    target_period: int = setting(1, "Rollouts between refreshes of the target policy.", least=1)


class VMPO(OnPolicy[VMPOConfig]):
    """V-MPO with a critic of states."""

    Config = VMPOConfig

    def acting_weights(self, params: Params, mode: Mode) -> Tree:
        """The target network collects the experience."""
        return params.target_ac_params if mode.training else params.acting(mode)

    def act(
        self, params: Params, obs: Observation, key: Key, mode: Mode, world: WorldModel | None
    ) -> tuple[Array, Tree]:
        """Plays the policy, and records the action with the whole distribution."""
        policy = self.policy(params, obs, mode)
        action = select_action(policy, key, mode)
        return policy.squash(action), (action, policy)  # So learning never runs the target again.

    def learn(
        self, agent: Agent, rollout: Rollout, key: Key, progress: Array
    ) -> tuple[Agent, Metrics]:
        """The passes over the rollout, after which the target is copied if that is due."""
        config = self.config
        agent, metrics = super().learn(agent, rollout, key, progress)
        rollouts = agent.opt_states.gradient_steps // (config.epochs * config.minibatches)
        due = rollouts % config.target_period == 0
        return agent._replace(params=agent.params.with_target_moved(1.0 * due)), metrics

    def minibatch_loss(self, advantages: Array) -> tuple[Callable, Tree]:
        """An accelerator finds all medians in one sort, unless a subclass has its own loss."""
        if on_accelerator() and type(self).loss is VMPO.loss:
            return self.loss, median(all_gather(advantages).swapaxes(0, 1))
        return super().minibatch_loss(advantages)

    def loss(
        self, batch: Batch, weights: Tree, duals: Duals, cutoff: Array | None = None
    ) -> tuple[Array, Metrics]:
        """The sum of the critic's, the temperature's, the policy's and the alphas' losses."""
        config, (action, old_policy) = self.config, batch.extras
        policy, value = self.apply_network(weights, batch.obs)
        critic_loss = 0.5 * ((value - batch.target) ** 2).mean()

        q_weights, temperature_loss, e_metrics = top_half(
            batch.advantage, duals.temperature, config.epsilon, cutoff
        )
        policy_loss = -(q_weights * policy.log_prob(action)).mean()
        kl_loss, m_metrics = kl_penalty(policy, old_policy, duals.alpha, config)

        entropy = policy.entropy().mean()
        actor_loss = policy_loss + kl_loss - config.entropy_weight * entropy
        return config.critic_weight * critic_loss + temperature_loss + actor_loss, {
            "loss/critic": critic_loss,
            "loss/policy": policy_loss,
            "policy/entropy": entropy,
            **e_metrics,
            **m_metrics,
        }


def median(parts: Array) -> Array:
    """The lowest advantage [...] in the better half of `parts` [..., devices, steps]."""
    scores = jax.lax.collapse(parts, -2)
    return jax.lax.top_k(scores, max(scores.shape[-1] // 2, 1))[0][..., -1]


def top_half(
    advantage: Array, temperature: Array, epsilon: float, cutoff: Array | None = None
) -> tuple[Array, Array, Metrics]:
    """One E-step over the better half of the steps on all devices, as if they were one state's.

    Takes this device's `advantage` [steps], and returns as `e_step` does. The weights [steps] have
    a mean of 1 over all devices. `cutoff` is their `median`, if that is known.
    """
    parts = all_gather(advantage)
    scores = parts.ravel()
    kept = scores >= (median(parts) if cutoff is None else cutoff)
    log_prior = jnp.where(kept, -jnp.log(kept.sum()), -jnp.inf)
    weights, loss, metrics = e_step(scores, log_prior, temperature, epsilon)
    return len(scores) * local_shard(weights.reshape(parts.shape)), loss, metrics


if __name__ == "__main__":
    stoix_like.main(VMPO)
