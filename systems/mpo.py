"""Maximum a Posteriori Policy Optimisation, for discrete and continuous actions.

Abdolmaleki et al. 2018, with the decoupled Gaussian of "Relative Entropy Regularized Policy
Iteration". With `system.critic=categorical` it is DMPO. Each gradient step on replayed sequences
  1. fits the critic to a return bootstrapped from the target network (policy evaluation),
  2. weights the target policy's actions by their value, within a KL budget (the E-step),
  3. fits the policy to those weights, within a second KL budget (the M-step).
With a dataset, the policy also imitates the recorded actions. Offline, that replaces steps 2 and 3.
"""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

import stoix_like
from stoix_like.core.environment import EnvSpec
from stoix_like.core.errors import UsageError
from stoix_like.core.settings import inherited, setting
from stoix_like.core.simulator import WorldModel
from stoix_like.core.spaces import choice_sizes, in_words
from stoix_like.core.system import Mode, NetworkConfig
from stoix_like.core.types import Agent, Key, Metrics, Observation, Tree
from stoix_like.rl.actor_critic import select_action
from stoix_like.rl.critics import Target
from stoix_like.rl.duals import (
    DualConfig,
    Duals,
    e_step,
    entropy_penalty,
    gradient_e_step,
    kl_penalty,
)
from stoix_like.rl.imitation import ImitationConfig, imitation_loss
from stoix_like.rl.off_policy import Sample, Step
from stoix_like.rl.params import Params
from stoix_like.rl.q_critic import QCritic, QCriticConfig
from stoix_like.rl.replay import ReplayConfig


@dataclass(frozen=True)
class MPOConfig(QCriticConfig, ImitationConfig, ReplayConfig, DualConfig):
    """MPO's settings."""

    name: str = inherited("mpo")

    exploration: float = setting(
        0.15, "How far the E-step's prior is moved towards uniform.", least=0, most=1
    )
    random_actions: float = setting(
        0.05, "Chance of a uniformly random discrete action in training.", least=0, most=1
    )
    _: KW_ONLY
    e_step_form: Literal["sampled", "gradient"] = setting(
        "sampled", "Weight sampled actions by Q, or follow Q's gradient at one continuous action."
    )
    scoring_critic: Literal["target", "online"] = setting(
        "target", "The copy of the critic that the E-step asks."
    )
    policy_stride: int = setting(
        1, "The policy learns from every n-th sequence of a batch, which saves time.", least=1
    )
    entropy_floor: float | None = setting(
        None, "A dual holds the policy's entropy at or above this, in nats an action dimension."
    )
    sparse_entropy: float | None = setting(
        None, "Raises that floor by this, times the share of recent steps with no reward.", least=0
    )


class Batch(NamedTuple):
    """What one gradient step learns from."""

    params: Params  # before the step: for the target network and the statistics
    steps: Step  # [T, B], with the target network's recurrent states
    target: Target  # [T, B] of the critic, as returns
    key: Key  # for the E-step's samples
    memory: Tree = None  # [1, B] the online network's recurrent state at the first step
    recorded: int = 0  # how many of the first sequences are from a dataset
    offline: bool = False  # whether the run has no environment


class MPO(QCritic[MPOConfig]):
    """MPO with a Q-critic. Below, pi and Q are online, and pi' and Q' are the target network's."""

    Config = MPOConfig
    batch_keys = 2

    def __init__(
        self, config: MPOConfig, network: NetworkConfig, spec: EnvSpec, num_envs: int
    ) -> None:
        super().__init__(config, network, spec, num_envs)
        if config.e_step_form == "gradient" and choice_sizes(spec.actions):
            raise UsageError(
                "system.e_step_form=gradient needs continuous actions, not"
                f" {in_words(spec.actions)}."
            )

    def init(self, key: Key) -> Agent:
        """The new agent, which keeps count of rewards if its entropy's floor goes by them."""
        agent = super().init(key)
        if self.config.sparse_entropy is not None and agent.params.rewarded_share is None:
            return agent._replace(params=agent.params._replace(rewarded_share=jnp.float32(0)))
        return agent

    def initial_duals(self) -> Duals:
        """The temperature, the alphas, and the entropy's weight if that has a floor."""
        return Duals.of(self.config, self.spec, self.config.entropy_floor is not None)

    def act(
        self, params: Params, obs: Observation, key: Key, mode: Mode, world: WorldModel | None
    ) -> tuple[Array, Tree]:
        """Plays the online policy, and records the action with its log-probability."""
        policy = self.policy(params, obs, mode)
        if mode.training:
            policy = policy.smoothed(self.config.random_actions)
        action = select_action(policy, key, mode)
        return policy.squash(action), (action, policy.log_prob(action))

    def prepare_batch(self, params: Params, sample: Sample, keys: Key) -> Batch:
        """Adds the critic's target G to the sampled sequences, and updates PopArt with it."""
        config, (steps, memory, recorded, offline) = self.config, sample
        target = self.critic_target(params, steps, keys[0])
        rate, network = config.value_rate, self.network_class
        params = params.with_returns(target.mean(), rate, self.critic, network)
        return Batch(params, self._trained(steps), target, keys[1], memory, recorded, offline)

    def loss(self, batch: Batch, weights: Tree, duals: Duals) -> tuple[Array, Metrics]:
        """The sum of the critic's, the policy's and the duals' losses."""
        config, steps = self.config, batch.steps
        params, target = jax.lax.stop_gradient((batch.params, batch.target))
        memory, _ = self.unroll_memory(params, weights, steps.obs._replace(memory=batch.memory))
        obs = steps.obs._replace(memory=memory)
        policy, q = self.forward(params, weights, obs)

        # Policy evaluation: fit Q(s, a) to G.
        critic_loss = self.critic_loss(params, q, steps.action, target)
        loss = config.critic_weight * critic_loss

        if (stride := config.policy_stride) > 1:
            steps, obs = jax.tree.map(lambda x: x[:, ::stride], (steps, obs))
            policy, _ = self.forward(params, weights, obs)
        old_policy, judge = self.forward(params, params.target_ac_params, steps.obs)
        if config.scoring_critic == "online":
            _, judge = self.forward(params, params.ac_params, jax.lax.stop_gradient(obs))
        entropy = policy.entropy().mean()
        metrics: Metrics = {
            "critic/target": target.mean().mean(),
            "loss/critic": critic_loss,
            "policy/entropy": entropy,
        }

        # Score K actions from pi' in each state, as [K, T, B].
        actions, log_prior = old_policy.smoothed_candidates(
            batch.key, config.num_samples, config.exploration
        )
        scores = self.critic.mean(judge(actions))
        if recorded := math.ceil(batch.recorded / stride):
            advantage = self.critic.mean(judge(steps.action)) - (jnp.exp(log_prior) * scores).sum(0)
            log_prob = policy.log_prob(steps.action)[:, :recorded]
            imitation, i_metrics = imitation_loss(log_prob, advantage[:, :recorded], config)
            loss, metrics = loss + imitation, {**metrics, **i_metrics}
        if batch.offline:  # Nothing would correct the critic about actions that the data lacks.
            return loss, metrics

        # E-step: q(a | s) is proportional to pi'(a | s) exp(Q(s, a) / eta).
        # M-step: maximise E_q[log pi(a | s)], subject to KL(pi' || pi) <= epsilon.
        if config.e_step_form == "gradient":
            policy_loss, temperature_loss, e_metrics = self._climb(policy, judge, duals, batch.key)
        else:
            q_weights, temperature_loss, e_metrics = e_step(
                scores, log_prior, duals.temperature, config.epsilon
            )
            log_probs = policy.decoupled_log_prob(actions, old_policy)
            policy_loss = -(q_weights * log_probs).sum(0).mean()
        kl_loss, m_metrics = kl_penalty(policy, old_policy, duals.alpha, config)
        loss = loss + temperature_loss + policy_loss + kl_loss
        metrics = {**metrics, "loss/policy": policy_loss, **e_metrics, **m_metrics}
        if config.entropy_floor is not None:
            floor = self._entropy_floor(params) * self.action_dimensions
            entropy_loss, h_metrics = entropy_penalty(entropy, duals.entropy_weight, floor)
            loss, metrics = loss + entropy_loss, {**metrics, **h_metrics}
        return loss, metrics

    def _entropy_floor(self, params: Params) -> Array:
        """In nats for each action dimension, as []."""
        floor, extra = jnp.float32(self.config.entropy_floor), self.config.sparse_entropy
        if extra is None or params.rewarded_share is None:
            return floor
        return floor + extra * (1 - params.rewarded_share)

    def _climb(
        self, policy: Any, q: Callable, duals: Duals, key: Key
    ) -> tuple[Array, Array, Metrics]:
        """The policy's and the temperature's losses in the gradient form, from one sample of pi."""
        action, scale = policy.sample(key), jax.lax.stop_gradient(policy.scale)
        slopes = jax.grad(lambda u: self.critic.mean(q(u)).sum())(jax.lax.stop_gradient(action))
        move, loss, metrics = gradient_e_step(
            scale * slopes, duals.temperature, self.config.epsilon
        )
        return -(move * action / scale).sum(-1).mean(), loss, metrics


if __name__ == "__main__":
    stoix_like.main(MPO)
