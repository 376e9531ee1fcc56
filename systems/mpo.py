"""Maximum a Posteriori Policy Optimisation, for discrete and continuous actions.

Abdolmaleki et al. 2018, with the decoupled Gaussian of "Relative Entropy Regularized Policy
Iteration". With `system.critic=categorical` it is DMPO. Each gradient step on replayed windows
  1. fits the critic to a return bootstrapped from the target network,
  2. weights the target policy's actions by their value, within a KL budget (the E-step),
  3. fits the policy to those weights, within a second KL budget (the M-step).
With a dataset, some of the windows are recorded ones, whose actions the policy also imitates.
Offline all are, and imitation takes the place of steps 2 and 3.
"""

import functools
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

import stoix_like
from stoix_like.core.encoding import blank_action, blank_observation
from stoix_like.core.environment import EnvSpec
from stoix_like.core.errors import UsageError
from stoix_like.core.recordings import Lesson, Windows
from stoix_like.core.records import Agent, Key, Metrics, Observation, Rollout, Tree
from stoix_like.core.settings import inherited, setting
from stoix_like.core.simulator import World
from stoix_like.core.spaces import Box
from stoix_like.core.system import Mode, NetworkConfig, SystemConfig
from stoix_like.networks.actor_critic import ActorQ
from stoix_like.networks.statistics import normalised
from stoix_like.rl import returns
from stoix_like.rl.actor_critic import ActorCritic, choose
from stoix_like.rl.critics import CategoricalCritic, Critic, ScalarCritic, Target
from stoix_like.rl.duals import DualConfig, Duals, constrain, e_step
from stoix_like.rl.imitation import ImitationConfig, imitate, unsquashed
from stoix_like.rl.learner import Optimiser, OptStates, Params
from stoix_like.rl.replay import Replay, ReplayConfig


@dataclass(frozen=True)
class MPOConfig(ImitationConfig, ReplayConfig, DualConfig):
    name: str = inherited(SystemConfig, "name", "mpo")

    returns: Literal["n_step", "retrace"] = setting("n_step", "The critic's target.")
    n_step: int = setting(5, "Rewards in a target. Retrace has at least these.", least=1, most=100)
    retrace_lambda: float = setting(0.95, "Decay of Retrace's trace.", least=0, most=1)
    critic: Literal["scalar", "categorical", "hl_gauss", "two_hot"] = setting(
        "scalar", "One number, or a distribution over atoms. `categorical` is DMPO."
    )
    num_atoms: int = setting(51, "Atoms of a distributional critic.", least=2)
    support: tuple[float, ...] = setting(
        (-5.0, 5.0), "First and last atom: in deviations if `normalise_values`, else in returns."
    )
    target_period: int = setting(1, "Gradient steps between target updates.", least=1)
    burn_in: int = setting(0, "Steps before a window that only refresh its memory.", least=0)

    num_samples: int = setting(
        8, "Actions drawn per state in the E-step, unless Discrete.", least=2
    )
    value_samples: int = setting(
        2, "Such actions averaged in a bootstrap value; 1 is a Gaussian's mean.", least=1
    )
    exploration: float = setting(
        0.15, "How far the E-step's prior is moved towards uniform.", least=0, most=1
    )
    random_actions: float = setting(
        0.05, "Share of uniform draws in the discrete actions collected.", least=0, most=1
    )

    @property
    def window_length(self) -> int:
        return self.burn_in + self.sequence_length + self.n_step - 1

    def __post_init__(self) -> None:
        if self.critic == "categorical" and self.returns == "retrace":
            raise UsageError(
                "system.critic=categorical needs system.returns=n_step."
                " With Retrace, use system.critic=hl_gauss or two_hot."
            )
        if len(self.support) != 2 or self.support[0] >= self.support[1]:
            raise UsageError(f"system.support must be [LOW,HIGH], not {list(self.support)}.")


class Step(NamedTuple):
    """A step in replay."""

    obs: Observation
    action: Array  # [] index, or [D] before squashing
    log_prob: Array  # [] under the policy that acted
    reward: Array  # []
    done: Array  # [] terminated
    truncated: Array  # []
    next_obs: Observation  # before any reset; stored without its memory


class Batch(NamedTuple):
    """What one gradient step learns from."""

    params: Params  # before the step: for the target network and the statistics
    steps: Step  # [time, windows], with the target network's memory
    target: Target  # of the critic, as returns
    key: Key
    memory: Tree = None  # of the online network; that of the first step counts
    recorded: int = 0  # how many of the first windows are from a dataset
    offline: bool = False


class MPO(ActorCritic[MPOConfig]):
    Config = MPOConfig

    def __init__(
        self, config: MPOConfig, network: NetworkConfig, spec: EnvSpec, num_envs: int
    ) -> None:
        super().__init__(config, network, spec, num_envs)
        self.critic: Critic = ScalarCritic()
        if config.critic != "scalar":
            self.critic = CategoricalCritic(config.num_atoms, config.support, config.critic)
        self.network = ActorQ(network, spec, self.critic.outputs)
        self.replay = Replay(config, num_envs)

    @property
    def warmup_rollouts(self) -> int:
        return self.replay.warmup_rollouts

    def init(self, key: Key) -> Agent:
        obs, number, flag = blank_observation(self.spec), jnp.float32(0), jnp.bool(False)
        first = obs._replace(memory=self.blank_memory())
        step = Step(first, blank_action(self.spec), number, number, flag, flag, obs)
        return super().init(key)._replace(buffer_state=self.replay.init(step))

    def act(
        self, params: Params, obs: Observation, key: Key, mode: Mode, world: World | None
    ) -> tuple[Array, Tree]:
        policy = self.policy(params, obs, mode)
        if mode.training:
            policy = policy.smoothed(self.config.random_actions)
        action = choose(policy, key, mode)
        return policy.squash(action), (action, policy.log_prob(action))

    def remember(self, agent: Agent, rollout: Rollout) -> Agent:
        obs, (action, log_prob), reward, terminated, truncated, next_obs, _ = rollout
        next_obs = next_obs._replace(memory=None)
        steps = Step(obs, action, log_prob, reward, terminated, truncated, next_obs)
        buffer = self.replay.add(agent.buffer_state, steps)
        return super().remember(agent._replace(buffer_state=buffer), rollout)

    def learn(
        self, agent: Agent, rollout: Rollout, key: Key, progress: Array
    ) -> tuple[Agent, Metrics]:
        return self.study(agent, None, key, progress)

    def lesson(self, fraction: float) -> Lesson:
        config = self.config
        steps = (config.window_length, config.burn_in, config.sequence_length)
        return Lesson(config.updates, round(fraction * config.batch_size), *steps)

    def study(
        self, agent: Agent, recorded: Windows | None, key: Key, progress: Array
    ) -> tuple[Agent, Metrics]:
        optimiser = Optimiser(self.config, progress)
        update = functools.partial(self._update, optimiser, agent.buffer_state)
        inputs = (jax.random.split(key, (self.config.updates, 3)), recorded)
        (params, states), metrics = jax.lax.scan(update, (agent.params, agent.opt_states), inputs)
        return agent._replace(params=params, opt_states=states), metrics

    def _update(
        self, optimiser: Optimiser, buffer: Tree, state: tuple[Params, OptStates], inputs: Tree
    ) -> tuple[tuple[Params, OptStates], Metrics]:
        """One gradient step."""
        config, (params, opt_states), (keys, recorded) = self.config, state, inputs
        window, memory = self._burnt_in(params, self._windows(buffer, recorded, keys[0]))
        estimate = self._retrace_target if config.returns == "retrace" else self._n_step_target
        target = estimate(params, window, keys[1])
        params = params.with_returns(target.mean(), config.value_rate, self.critic)
        count = recorded.reward.shape[1] if recorded else 0
        batch = Batch(params, self._trained(window), target, keys[2], memory, count, buffer is None)
        loss = functools.partial(self.loss, batch)
        params, opt_states, metrics = optimiser.step(loss, params, opt_states)
        due = opt_states.gradient_steps % config.target_period == 0
        return (params.with_target_moved(config.tau * due), opt_states), metrics

    def loss(self, batch: Batch, weights: Tree, duals: Duals) -> tuple[Array, Metrics]:
        config, steps = self.config, batch.steps
        params, target = jax.lax.stop_gradient((batch.params, batch.target))
        memory, _ = self._unroll(params, weights, steps.obs._replace(memory=batch.memory))
        policy, q = self.forward(params, weights, steps.obs._replace(memory=memory))
        old_policy, old_q = self.forward(params, params.target_ac_params, steps.obs)

        standard = target._replace(atoms=params.units.to_standard(target.atoms))
        critic_loss = self.critic.loss(q(steps.action), standard).mean()
        loss = config.critic_weight * critic_loss
        metrics: Metrics = {
            "critic/target": target.mean().mean(),
            "loss/critic": critic_loss,
            "policy/entropy": policy.entropy().mean(),
        }

        actions, log_prior = old_policy.smoothed_candidates(
            batch.key, config.num_samples, config.exploration
        )
        scores = self.critic.mean(old_q(actions))
        if recorded := batch.recorded:
            advantage = self.critic.mean(old_q(steps.action)) - (jnp.exp(log_prior) * scores).sum(0)
            log_prob = policy.log_prob(steps.action)[:, :recorded]
            imitation_loss, i_metrics = imitate(log_prob, advantage[:, :recorded], config)
            loss, metrics = loss + imitation_loss, {**metrics, **i_metrics}
        if batch.offline:  # Nothing would correct the critic about actions that the data lacks.
            return loss, metrics

        tilted, temperature_loss, e_metrics = e_step(
            scores, log_prior, duals.temperature, config.epsilon
        )
        policy_loss = -(tilted * policy.decoupled_log_prob(actions, old_policy)).sum(0).mean()
        kl_loss, m_metrics = constrain(policy, old_policy, duals.alpha, config)
        metrics = {**metrics, "loss/policy": policy_loss, **e_metrics, **m_metrics}
        return loss + temperature_loss + policy_loss + kl_loss, metrics

    def _windows(self, buffer: Tree, recorded: Windows | None, key: Key) -> Step:
        """A batch, as [time, windows]: the recorded ones, and then the replay's."""
        parts = [self._as_steps(recorded)] if recorded else []
        if buffer is not None:
            window = self.replay.sample(buffer, key)
            # A resume abandons the episodes that it cannot restore, and no flag marks those ends.
            abandoned = jnp.roll(window.obs.step_count == 0, -1, 0) & ~window.done
            parts.append(window._replace(truncated=window.truncated | abandoned))
        size = parts[-1].reward.shape[1]
        return jax.tree.map(lambda *x: jnp.concatenate(x, 1)[:, :size], *parts)

    def _as_steps(self, recorded: Windows) -> Step:
        """Whoever acted is unknown: Retrace becomes tree backup, or for a Gaussian one step."""
        obs, action, reward, done, truncated, next_obs = recorded
        memory = jax.tree.map(lambda x: jnp.zeros(reward.shape + x.shape), self.blank_memory())
        continuous = isinstance(self.spec.actions, Box)
        log_prob = jnp.full_like(reward, jnp.inf if continuous else 0)
        action = unsquashed(action) if continuous else action
        obs = obs._replace(memory=memory)
        return Step(obs, action, log_prob, reward, done, truncated, next_obs)

    def _n_step_target(self, params: Params, window: Step, key: Key) -> Target:
        ends = (window.done, window.truncated)
        sums = returns.n_step(window.reward, *ends, self.config.gamma, self.config.n_step)
        reward, discount, last = self._trained(sums)
        final_obs = jax.tree.map(lambda x: x[last, jnp.arange(last.shape[1])], window.next_obs)
        future = self._bootstrap(params, final_obs, key)
        return future._replace(atoms=reward[..., None] + discount[..., None] * future.atoms)

    def _retrace_target(self, params: Params, window: Step, key: Key) -> Target:
        """Munos et al. 2016, "Safe and Efficient Off-Policy Reinforcement Learning"."""
        policy, q = self.forward(params, params.target_ac_params, window.obs)
        log_ratio = policy.log_prob(window.action) - window.log_prob
        target = returns.traced_returns(
            window.reward,
            window.done,
            window.truncated,
            self.config.gamma,
            next_value=self._bootstrap(params, window.next_obs, key).mean(),
            trace=self.config.retrace_lambda * jnp.exp(jnp.minimum(log_ratio, 0)),
            baseline=params.units.to_value(self.critic.mean(q(window.action))),
        )
        return Target.certain(self._trained(target))

    def _bootstrap(self, params: Params, obs: Observation, key: Key) -> Target:
        """The return from `obs` according to the target policy and the target critic."""
        policy, q = self.forward(params, params.target_ac_params, obs)
        actions, log_prior = policy.candidates(key, self.config.value_samples)
        future = self.critic.mixture(q(actions), jnp.exp(log_prior))
        return future._replace(atoms=params.units.to_value(future.atoms))

    def _burnt_in(self, params: Params, window: Step) -> tuple[Step, Tree]:
        """The window after its burn-in with the target's memory, and the online network's memory.

        Both start from the state stored when acting (Kapturowski et al. 2019, R2D2).
        """
        before, after = self._unroll(params, params.target_ac_params, window.obs)
        lead = jax.tree.map(lambda x: x[: self.config.burn_in + 1], window.obs)
        online, _ = self._unroll(params, params.ac_params, lead)
        window = window._replace(
            obs=window.obs._replace(memory=before), next_obs=window.next_obs._replace(memory=after)
        )
        return jax.tree.map(lambda x: x[self.config.burn_in :], (window, online))

    def _unroll(self, params: Params, weights: Tree, obs: Observation) -> tuple[Tree, Tree]:
        return self.network.unroll(weights, normalised(obs, params.observation_stats))

    def _trained(self, window: Tree) -> Tree:
        """The steps of a window that are trained on. The rest only lengthen their returns."""
        return jax.tree.map(lambda x: x[: self.config.sequence_length], window)


if __name__ == "__main__":
    stoix_like.main(MPO)
