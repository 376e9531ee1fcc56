"""V-MPO: on-policy MPO with a critic of states, for discrete and continuous actions.

Song et al. 2019. The target policy collects a rollout. Each gradient step on a part of it
  1. fits the critic to the lambda-return,
  2. weights the better half of the steps by their advantage, within a KL budget (the E-step),
  3. fits the policy to the actions of those steps, within a second KL budget (the M-step).
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

import stoix_like
from stoix_like.core.collectives import gathered, own_part
from stoix_like.core.records import Agent, Key, Metrics, Observation, Rollout, Tree
from stoix_like.core.settings import inherited, setting
from stoix_like.core.simulator import World
from stoix_like.core.system import Mode, SystemConfig
from stoix_like.rl import on_policy
from stoix_like.rl.actor_critic import ActorCritic, choose
from stoix_like.rl.duals import DualConfig, Duals, constrain, e_step
from stoix_like.rl.learner import Params
from stoix_like.rl.on_policy import Batch, OnPolicyConfig


@dataclass(frozen=True)
class VMPOConfig(OnPolicyConfig, DualConfig):
    name: str = inherited(SystemConfig, "name", "vmpo")
    initial_temperature: float = inherited(DualConfig, "initial_temperature", 1.0)
    entropy_weight: float = inherited(OnPolicyConfig, "entropy_weight", 0.1)
    target_period: int = setting(1, "Rollouts between refreshes of the target policy.", least=1)


class VMPO(ActorCritic[VMPOConfig]):
    Config = VMPOConfig

    def acting_weights(self, params: Params, mode: Mode) -> Tree:
        return params.target_ac_params if mode.training else params.acting(mode)

    def act(
        self, params: Params, obs: Observation, key: Key, mode: Mode, world: World | None
    ) -> tuple[Array, Tree]:
        policy = self.policy(params, obs, mode)
        action = choose(policy, key, mode)
        return policy.squash(action), (action, policy)  # So learning never runs the target again.

    def learn(
        self, agent: Agent, rollout: Rollout, key: Key, progress: Array
    ) -> tuple[Agent, Metrics]:
        config = self.config
        agent, metrics = on_policy.learn(
            config, self.network, self.loss, agent, rollout, key, progress
        )
        rollouts = agent.opt_states.gradient_steps // (config.epochs * config.minibatches)
        due = rollouts % config.target_period == 0
        return agent._replace(params=agent.params.with_target_moved(1.0 * due)), metrics

    def loss(self, batch: Batch, weights: Tree, duals: Duals) -> tuple[Array, Metrics]:
        config, (action, old_policy) = self.config, batch.extras
        policy, value = self.network.bind(weights)(batch.obs)
        critic_loss = 0.5 * ((value - batch.target) ** 2).mean()

        tilted, temperature_loss, e_metrics = top_half(
            batch.advantage, duals.temperature, config.epsilon
        )
        policy_loss = -(tilted * policy.log_prob(action)).mean()
        kl_loss, m_metrics = constrain(policy, old_policy, duals.alpha, config)

        entropy = policy.entropy().mean()
        actor_loss = policy_loss + kl_loss - config.entropy_weight * entropy
        return config.critic_weight * critic_loss + temperature_loss + actor_loss, {
            "loss/critic": critic_loss,
            "loss/policy": policy_loss,
            "policy/entropy": entropy,
            **e_metrics,
            **m_metrics,
        }


def top_half(advantage: Array, temperature: Array, epsilon: float) -> tuple[Array, Array, Metrics]:
    """One E-step over the better half of the steps on all devices, as if they were one state's.

    The weights are those of this device's steps. Over all devices their mean is 1.
    """
    parts = gathered(advantage)
    scores = parts.ravel()
    kept = scores >= jax.lax.top_k(scores, max(len(scores) // 2, 1))[0][-1]
    log_prior = jnp.where(kept, -jnp.log(kept.sum()), -jnp.inf)
    weights, loss, metrics = e_step(scores, log_prior, temperature, epsilon)
    return len(scores) * own_part(weights.reshape(parts.shape)), loss, metrics


if __name__ == "__main__":
    stoix_like.main(VMPO)
