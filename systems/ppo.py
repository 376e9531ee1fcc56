"""Proximal Policy Optimisation, for discrete and continuous actions: the yardstick.

Schulman et al. 2017, in the clipped form, with generalised advantage estimation.
"""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

import stoix_like
from stoix_like.core.settings import inherited, setting
from stoix_like.core.simulator import WorldModel
from stoix_like.core.system import Mode
from stoix_like.core.types import Key, Metrics, Observation, Tree
from stoix_like.rl.actor_critic import select_action
from stoix_like.rl.on_policy import Batch, OnPolicy, OnPolicyConfig
from stoix_like.rl.params import Params


@dataclass(frozen=True)
class PPOConfig(OnPolicyConfig):
    """PPO's settings."""

    name: str = inherited("ppo")
    clip: float = setting(0.2, "How far from 1 a probability ratio is worth moving.", above=0)


class PPO(OnPolicy[PPOConfig]):
    """PPO with a critic of states."""

    Config = PPOConfig

    def act(
        self, params: Params, obs: Observation, key: Key, mode: Mode, world: WorldModel | None
    ) -> tuple[Array, Tree]:
        """Plays the policy, and records the action with its log-probability."""
        policy = self.policy(params, obs, mode)
        action = select_action(policy, key, mode)
        return policy.squash(action), (action, policy.log_prob(action))

    def loss(self, batch: Batch, weights: Tree, duals: None) -> tuple[Array, Metrics]:
        """-E[min(r A, clip(r) A)] for r = pi / pi_old, with the critic's and entropy's terms."""
        config, (action, old_log_prob) = self.config, batch.extras
        policy, value = self.apply_network(weights, batch.obs)
        critic_loss = 0.5 * ((value - batch.target) ** 2).mean()

        # Capped, since a narrow Gaussian in many dimensions can overflow the ratio.
        log_ratio = jnp.minimum(policy.log_prob(action) - old_log_prob, 20)
        ratio = jnp.exp(log_ratio)
        clipped = jnp.clip(ratio, 1 - config.clip, 1 + config.clip)
        policy_loss = -jnp.minimum(ratio * batch.advantage, clipped * batch.advantage).mean()

        entropy = policy.entropy().mean()
        return config.critic_weight * critic_loss + policy_loss - config.entropy_weight * entropy, {
            "loss/critic": critic_loss,
            "loss/policy": policy_loss,
            "policy/entropy": entropy,
            "policy/clipped": (ratio != clipped).mean(),
            "kl/policy": (ratio - 1 - log_ratio).mean(),
        }


if __name__ == "__main__":
    stoix_like.main(PPO)
