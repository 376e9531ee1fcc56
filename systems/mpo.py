"""Maximum a Posteriori Policy Optimisation, for discrete and continuous actions.

Abdolmaleki et al. 2018, with the decoupled Gaussian of "Relative Entropy Regularized Policy
Iteration". With `system.critic=categorical` it is DMPO. Each gradient step on replayed sequences
  1. fits the critic to a return bootstrapped from the target network (policy evaluation),
  2. weights the target policy's actions by their value, within a KL budget (the E-step),
  3. fits the policy to those weights, within a second KL budget (the M-step).
With a dataset, the policy also imitates the recorded actions. Offline, that replaces steps 2 and 3.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

import stoix_like
from stoix_like.core.environment import EnvSpec
from stoix_like.core.errors import UsageError
from stoix_like.core.settings import inherited, setting
from stoix_like.core.simulator import WorldModel
from stoix_like.core.system import Mode, NetworkConfig
from stoix_like.core.types import Key, Metrics, Observation, Tree
from stoix_like.networks.actor_critic import ActorQNetwork
from stoix_like.rl import returns
from stoix_like.rl.actor_critic import select_action
from stoix_like.rl.critics import CategoricalCritic, Critic, ScalarCritic, Target
from stoix_like.rl.duals import DualConfig, Duals, e_step, kl_penalty
from stoix_like.rl.imitation import ImitationConfig, imitation_loss
from stoix_like.rl.off_policy import OffPolicy, Sample, Step
from stoix_like.rl.params import Params
from stoix_like.rl.replay import ReplayConfig


@dataclass(frozen=True)
class MPOConfig(ImitationConfig, ReplayConfig, DualConfig):
    """MPO's settings."""

    name: str = inherited("mpo")

    returns: Literal["n_step", "retrace"] = setting(
        "n_step", "The kind of return that the critic is fitted to."
    )
    n_step: int = setting(
        5, "Rewards in an n-step target, and the fewest in a Retrace target.", least=1, most=100
    )
    retrace_lambda: float = setting(0.95, "Decay of Retrace's trace.", least=0, most=1)
    critic: Literal["scalar", "categorical", "hl_gauss", "two_hot"] = setting(
        "scalar",
        "One number, or a distribution over atoms. `categorical` is DMPO.",
        defines_critic=True,
    )
    num_atoms: int = setting(51, "Atoms of a distributional critic.", least=2, defines_critic=True)
    support: tuple[float, ...] = setting(
        (-5.0, 5.0),
        "The first and last atom: in standard deviations if `normalise_values`, else in returns.",
        defines_critic=True,
    )
    target_period: int = setting(1, "Gradient steps between target updates.", least=1)
    burn_in: int = setting(
        0, "Steps before a sequence that only refresh its recurrent state.", least=0
    )

    num_samples: int = setting(
        8, "Actions sampled for each state in the E-step. Discrete ones are all scored.", least=2
    )
    value_samples: int = setting(
        2, "Actions sampled for a bootstrap value. With 1 it is a Gaussian's mean.", least=1
    )
    exploration: float = setting(
        0.15, "How far the E-step's prior is moved towards uniform.", least=0, most=1
    )
    random_actions: float = setting(
        0.05, "Chance of a uniformly random discrete action in training.", least=0, most=1
    )

    @property
    def window_length(self) -> int:
        """A sequence is sampled with its burn-in, and with the steps that its returns need."""
        return self.burn_in + self.sequence_length + self.n_step - 1

    def __post_init__(self) -> None:
        if self.critic == "categorical" and self.returns == "retrace":
            raise UsageError(
                "system.critic=categorical needs system.returns=n_step."
                " With Retrace, use system.critic=hl_gauss or two_hot."
            )
        if len(self.support) != 2 or self.support[0] >= self.support[1]:
            raise UsageError(f"system.support must be [LOW,HIGH], not {list(self.support)}.")


class Batch(NamedTuple):
    """What one gradient step learns from."""

    params: Params  # before the step: for the target network and the statistics
    steps: Step  # [T, B], with the target network's recurrent states
    target: Target  # [T, B] of the critic, as returns
    key: Key  # for the E-step's samples
    memory: Tree = None  # [1, B] the online network's recurrent state at the first step
    recorded: int = 0  # how many of the first sequences are from a dataset
    offline: bool = False  # whether the run has no environment


class MPO(OffPolicy[MPOConfig]):
    """MPO with a Q-critic. Below, pi and Q are online, and pi' and Q' are the target network's."""

    Config = MPOConfig
    batch_keys = 2

    def __init__(
        self, config: MPOConfig, network: NetworkConfig, spec: EnvSpec, num_envs: int
    ) -> None:
        super().__init__(config, network, spec, num_envs)
        self.critic: Critic = ScalarCritic()
        if config.critic != "scalar":
            self.critic = CategoricalCritic(config.num_atoms, config.support, config.critic)
        self.network = ActorQNetwork(network, spec, self.critic.outputs)
        self.burn_in_steps, self.target_update_period = config.burn_in, config.target_period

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
        estimate = self._retrace_target if config.returns == "retrace" else self._n_step_target
        target = estimate(params, steps, keys[0])
        rate, network = config.value_rate, self.network_class
        params = params.with_returns(target.mean(), rate, self.critic, network)
        return Batch(params, self._trained(steps), target, keys[1], memory, recorded, offline)

    def loss(self, batch: Batch, weights: Tree, duals: Duals) -> tuple[Array, Metrics]:
        """The sum of the critic's, the temperature's, the policy's and the alphas' losses."""
        config, steps = self.config, batch.steps
        params, target = jax.lax.stop_gradient((batch.params, batch.target))
        memory, _ = self.unroll_memory(params, weights, steps.obs._replace(memory=batch.memory))
        policy, q = self.forward(params, weights, steps.obs._replace(memory=memory))
        old_policy, old_q = self.forward(params, params.target_ac_params, steps.obs)

        # Policy evaluation: fit Q(s, a) to G.
        standard = target._replace(atoms=params.units.to_standard(target.atoms))
        critic_loss = self.critic.loss(q(steps.action), standard).mean()
        loss = config.critic_weight * critic_loss
        metrics: Metrics = {
            "critic/target": target.mean().mean(),
            "loss/critic": critic_loss,
            "policy/entropy": policy.entropy().mean(),
        }

        # Score K actions from pi' in each state, as [K, T, B].
        actions, log_prior = old_policy.smoothed_candidates(
            batch.key, config.num_samples, config.exploration
        )
        scores = self.critic.mean(old_q(actions))
        if recorded := batch.recorded:
            advantage = self.critic.mean(old_q(steps.action)) - (jnp.exp(log_prior) * scores).sum(0)
            log_prob = policy.log_prob(steps.action)[:, :recorded]
            imitation, i_metrics = imitation_loss(log_prob, advantage[:, :recorded], config)
            loss, metrics = loss + imitation, {**metrics, **i_metrics}
        if batch.offline:  # Nothing would correct the critic about actions that the data lacks.
            return loss, metrics

        # E-step: q(a | s) is proportional to pi'(a | s) exp(Q'(s, a) / eta).
        q_weights, temperature_loss, e_metrics = e_step(
            scores, log_prior, duals.temperature, config.epsilon
        )
        # M-step: maximise E_q[log pi(a | s)], subject to KL(pi' || pi) <= epsilon.
        policy_loss = -(q_weights * policy.decoupled_log_prob(actions, old_policy)).sum(0).mean()
        kl_loss, m_metrics = kl_penalty(policy, old_policy, duals.alpha, config)
        metrics = {**metrics, "loss/policy": policy_loss, **e_metrics, **m_metrics}
        return loss + temperature_loss + policy_loss + kl_loss, metrics

    def _n_step_target(self, params: Params, steps: Step, key: Key) -> Target:
        """G_t = r_t + ... + gamma^(n-1) r_{t+n-1} + gamma^n V'(s_{t+n}), without correction."""
        ends = (steps.done, steps.truncated)
        sums = returns.n_step(steps.reward, *ends, self.config.gamma, self.config.n_step)
        reward, discount, last = self._trained(sums)
        final_obs = jax.tree.map(lambda x: x[last, jnp.arange(last.shape[1])], steps.next_obs)
        future = self._bootstrap(params, final_obs, key)
        return future._replace(atoms=reward[..., None] + discount[..., None] * future.atoms)

    def _retrace_target(self, params: Params, steps: Step, key: Key) -> Target:
        """Retrace (Munos et al. 2016), whose trace is lambda min(1, pi' / behaviour policy)."""
        policy, q = self.forward(params, params.target_ac_params, steps.obs)
        log_ratio = policy.log_prob(steps.action) - steps.log_prob
        target = returns.off_policy_returns(
            steps.reward,
            steps.done,
            steps.truncated,
            self.config.gamma,
            next_value=self._bootstrap(params, steps.next_obs, key).mean(),
            trace=self.config.retrace_lambda * jnp.exp(jnp.minimum(log_ratio, 0)),
            baseline=params.units.to_value(self.critic.mean(q(steps.action))),
        )
        return Target.certain(self._trained(target))

    def _bootstrap(self, params: Params, obs: Observation, key: Key) -> Target:
        """V'(s) = E_{a ~ pi'} Q'(s, a), as a distribution over returns for each of `obs`."""
        policy, q = self.forward(params, params.target_ac_params, obs)
        actions, log_prior = policy.candidates(key, self.config.value_samples)
        future = self.critic.mixture(q(actions), jnp.exp(log_prior))
        return future._replace(atoms=params.units.to_value(future.atoms))

    def _trained(self, steps: Tree) -> Tree:
        """The first steps of each sequence, which are trained on. The rest lengthen the returns."""
        return jax.tree.map(lambda x: x[: self.config.sequence_length], steps)


if __name__ == "__main__":
    stoix_like.main(MPO)
