"""Policy evaluation from replay: a critic Q(s, a), the returns that it is fitted to, and its loss.

Below, pi' and Q' are the target network's, and mu is the policy that played a replayed action.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from stoix_like.core.collectives import device_max
from stoix_like.core.environment import EnvSpec
from stoix_like.core.errors import UsageError
from stoix_like.core.settings import setting
from stoix_like.core.spaces import choice_sizes, continuous_size
from stoix_like.core.system import Mode, NetworkConfig
from stoix_like.core.types import Agent, Key, Observation, Rollout, Tree
from stoix_like.networks.actor_critic import ActorQNetwork, QFunction
from stoix_like.networks.distributions import Distribution
from stoix_like.rl import returns
from stoix_like.rl.critics import CategoricalCritic, Critic, ScalarCritic, Target, expectation
from stoix_like.rl.off_policy import OffPolicy, Step
from stoix_like.rl.params import Params
from stoix_like.rl.replay import ReplayConfig
from stoix_like.rl.reward_scale import RewardScale, with_reward_scale, with_rewards

VALUE_SAMPLES = 128  # Actions behind the value that a loaded policy reports.


@dataclass(frozen=True)
class QCriticConfig(ReplayConfig):
    """The kind of critic, and of its targets."""

    returns: Literal["n_step", "retrace", "trace"] = setting(
        "n_step", "The kind of return that the critic is fitted to."
    )
    n_step: int = setting(
        5,
        "Rewards in an n-step target: the fewest with `retrace`, and the most with `trace`.",
        least=1,
        most=100,
    )
    retrace_lambda: float = setting(0.95, "Decay of either kind of trace.", least=0, most=1)
    critic: Literal["scalar", "categorical", "hl_gauss", "two_hot"] = setting(
        "scalar",
        "One number, or a distribution over atoms. `categorical` is DMPO.",
        defines_critic=True,
    )
    num_atoms: int = setting(51, "Atoms of a distributional critic.", least=2, defines_critic=True)
    support: tuple[float, ...] = setting(
        (-5.0, 5.0),
        "The first and last atom: in standard units if `normalise_values`, else in returns.",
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
    _: KW_ONLY
    trace_power: float = setting(
        1.0, "How strictly `trace` cuts: the power of pi / mu for each action dimension.", above=0
    )
    adaptive_trace: bool = setting(
        False, "Raise `trace_power` to the rewards' roughness: their mean change over their size."
    )
    value_units: Literal["popart", "rewards"] = setting(
        "popart",
        "What `normalise_values` goes by: the critic's targets, or the rewards' discounted sums.",
        defines_critic=True,
    )
    lowest_head: Literal["always", "if_terminal"] = setting(
        "always",
        "When Q is the lowest of several heads, and not their mean: always, or once an episode"
        " has terminated.",
    )

    @property
    def window_length(self) -> int:
        """A sequence is sampled with its burn-in, and with the steps that its returns need."""
        return self.burn_in + self.sequence_length + self.n_step - 1

    def __post_init__(self) -> None:
        if self.critic == "categorical" and self.returns == "retrace":
            raise UsageError(
                "system.critic=categorical needs system.returns=n_step or trace."
                " With Retrace, use system.critic=hl_gauss or two_hot."
            )
        if len(self.support) != 2 or self.support[0] >= self.support[1]:
            raise UsageError(f"system.support must be [LOW,HIGH], not {list(self.support)}.")


C = TypeVar("C", bound=QCriticConfig)


def roughness(steps: Step) -> Array:
    """rms(r_{t+1} - r_t) / rms(r_t) within the episodes of sequences [T, B], at most 1.

    Where rewards jump from step to step, each is mostly the work of one action. Another policy's
    actions then spoil a long return, and a short one already tells what the first has earned.
    """
    same_episode = ~(steps.done | steps.truncated)[:-1]
    rewards = steps.reward / (jnp.abs(steps.reward).max() + 1e-30)
    changes = jnp.where(same_episode, jnp.diff(rewards, axis=0), 0)
    return jnp.minimum(jnp.sqrt((changes**2).mean() / ((rewards**2).mean() + 1e-30)), 1)


class QCritic(OffPolicy[C]):
    """An off-policy system whose critic scores actions. A subclass adds how the policy learns."""

    def __init__(self, config: C, network: NetworkConfig, spec: EnvSpec, num_envs: int) -> None:
        """Gives the network Q heads of the kind that `config.critic` names."""
        super().__init__(config, network, spec, num_envs)
        self.critic: Critic = ScalarCritic()
        if config.critic != "scalar":
            self.critic = CategoricalCritic(config.num_atoms, config.support, config.critic)
        self.network = ActorQNetwork(network, spec, self.critic.outputs)
        self.burn_in_steps, self.target_update_period = config.burn_in, config.target_period
        self.action_dimensions = len(choice_sizes(spec.actions)) + continuous_size(spec.actions)

    def init(self, key: Key) -> Agent:
        """The new agent, with what its critic must know about the rewards and terminations."""
        config, agent = self.config, super().init(key)
        if config.lowest_head == "if_terminal":
            agent = agent._replace(params=agent.params._replace(has_terminated=jnp.float32(0)))
        if config.normalise_values and config.value_units == "rewards":
            agent = with_reward_scale(agent, self.num_envs)
        return agent

    def remember(self, agent: Agent, rollout: Rollout) -> Agent:
        """Stores a rollout [T, B], and takes note of its rewards and terminations."""
        if (before := agent.params.has_terminated) is not None:
            after = device_max(jnp.maximum(before, rollout.terminated.any()))
            agent = agent._replace(params=agent.params._replace(has_terminated=after))
        if isinstance(agent.params.value_stats, RewardScale):
            agent = with_rewards(agent, rollout, self.config.gamma)
        return super().remember(agent, rollout)

    def forward(self, params: Params, weights: Tree, obs: Observation) -> tuple[Distribution, Any]:
        """The policy and Q at raw observations [...], with Q's heads joined as `params` say."""
        policy, q = super().forward(params, weights, obs)
        if isinstance(q, QFunction) and params.has_terminated is not None:
            q = QFunction(q.heads, lowest=params.has_terminated > 0)
        return policy, q

    def action_value(self, params: Params, obs: Observation, action: Array) -> Array:
        """Q at raw observations [...] as a return, for unsquashed actions [...] or [K, ...]."""
        _, q = self.forward(params, self.acting_weights(params, Mode()), obs)
        return params.units.to_value(self.critic.mean(q(action)))

    def state_value(self, params: Params, obs: Observation) -> Array:
        """E_pi Q, as [...]: exact for one discrete choice, and otherwise from a fixed sample."""
        policy = self.policy(params, obs, Mode())
        actions, log_prior = policy.candidates(jax.random.PRNGKey(0), VALUE_SAMPLES)
        return expectation(self.action_value(params, obs, actions), jnp.exp(log_prior))

    def critic_target(self, params: Params, steps: Step, key: Key) -> Target:
        """The return G for each step that is trained on, of sampled sequences [T, B]."""
        estimate = self._retrace_target if self.config.returns == "retrace" else self._n_step_target
        return estimate(params, steps, key)

    def critic_loss(self, params: Params, q: Callable, action: Array, target: Target) -> Array:
        """The mean loss [] of Q(s, `action`) against `target`, summed over Q's heads."""
        standard = target._replace(atoms=params.units.to_standard(target.atoms))
        heads = q.heads if isinstance(q, QFunction) else [q]
        if len(heads) == 1:
            return self.critic.loss(heads[0](action), standard).mean()
        of_each = jax.vmap(self.critic.loss, (0, None))  # So the target is projected only once.
        return len(heads) * of_each(jnp.stack([head(action) for head in heads]), standard).mean()

    def _n_step_target(self, params: Params, steps: Step, key: Key) -> Target:
        """G_t = r_t + ... + gamma^(n-1) r_{t+n-1} + gamma^n V'(s_{t+n}), or less if it is cut."""
        ends = (steps.done, steps.truncated)
        if self.config.returns == "trace" and self.config.n_step > 1:
            key, cut_key = jax.random.split(key)
            ends = (steps.done, steps.truncated | self._cuts(params, steps, cut_key))
        sums = returns.n_step(steps.reward, *ends, self.config.gamma, self.config.n_step)
        reward, discount, last = self._trained(sums)
        final_obs = jax.tree.map(lambda x: x[last, jnp.arange(last.shape[1])], steps.next_obs)
        future = self._bootstrap(params, final_obs, key)
        return future._replace(atoms=reward[..., None] + discount[..., None] * future.atoms)

    def _cuts(self, params: Params, steps: Step, key: Key) -> Array:
        """Draws the steps [T, B] after which a return bootstraps, since pi' would act otherwise.

        A return goes on through an action with probability lambda min(1, (pi' / mu)^(power / D)).
        That gives Retrace's mixture of lengths, for a whole distribution and one critic's pass.
        """
        config, later = self.config, jax.tree.map(lambda x: x[1:], steps)
        policy, _ = self.forward(params, params.target_ac_params, later.obs)
        log_ratio = jnp.minimum(policy.log_prob(later.action) - later.log_prob, 0)
        power = jnp.maximum(config.trace_power, roughness(steps) if config.adaptive_trace else 0)
        power /= self.action_dimensions
        goes_on = jax.random.bernoulli(key, config.retrace_lambda * jnp.exp(power * log_ratio))
        return jnp.concatenate([~goes_on, steps.truncated[-1:]])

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
