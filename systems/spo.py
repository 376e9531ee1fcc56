"""Sequential Monte Carlo Policy Optimisation, for discrete and continuous actions.

Macfarlane et al. 2024. A particle search through the simulator is the E-step, and chooses the
action that is played. Each gradient step on windows from the last few rollouts
  1. fits the critic to the lambda-return of the real rewards,
  2. moves the temperature so that later searches keep to their KL budget,
  3. fits the policy to what the search found, within a second KL budget (the M-step).
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

import stoix_like
from stoix_like.core.encoding import blank_action, blank_observation
from stoix_like.core.environment import EnvSpec
from stoix_like.core.errors import UsageError
from stoix_like.core.records import Agent, EpisodeMetrics, Key, Metrics, Observation, Rollout, Tree
from stoix_like.core.settings import inherited, setting
from stoix_like.core.simulator import World
from stoix_like.core.system import Mode, NetworkConfig, SystemConfig
from stoix_like.networks.distributions import Distribution
from stoix_like.rl.actor_critic import ActorCritic, choose
from stoix_like.rl.critics import Units
from stoix_like.rl.duals import DualConfig, Duals, constrain, e_step
from stoix_like.rl.learner import Optimiser, OptStates, Params
from stoix_like.rl.replay import Replay, ReplayConfig
from stoix_like.rl.returns import lambda_returns
from stoix_like.rl.search import Search, SearchConfig, effective_size


@dataclass(frozen=True)
class SPOConfig(SearchConfig, ReplayConfig, DualConfig):
    name: str = inherited(SystemConfig, "name", "spo")
    buffer_size: int = inherited(ReplayConfig, "buffer_size", 4096)
    updates: int = inherited(ReplayConfig, "updates", 16)
    batch_size: int = inherited(ReplayConfig, "batch_size", 16)
    sequence_length: int = inherited(ReplayConfig, "sequence_length", 8)
    epsilon: float = inherited(DualConfig, "epsilon", 0.2)

    gae_lambda: float = setting(0.9, "Decay of the lambda-return.", least=0, most=1)
    root_noise: float = setting(
        0.1, "Share of Dirichlet noise in a discrete search's prior.", least=0, most=1
    )
    noise_concentration: float = setting(1.0, "Of that noise. Less is spikier.", least=1e-3)
    store_next_obs: bool = setting(True, "Keep true successors, to bootstrap from at time limits.")
    value_scale: float = setting(1.0, "The critic's unit if `normalise_values` is off.", above=0)

    def __post_init__(self) -> None:
        if not self.store_next_obs and self.sequence_length < 2:
            raise UsageError(
                "system.store_next_obs=false needs a system.sequence_length of at least 2:"
                " a step's successor is then the next one in its window."
            )


class Step(NamedTuple):
    """A step in replay."""

    obs: Observation
    action: Array  # [] index, or [D] before squashing
    sampled_actions: Array  # [N] or [N, D]: the first action of each particle
    search_policy: Array  # [N] weights of the particles
    advantages: Array  # [N] in returns; for the temperature only
    search_value: Array  # [] the critic's value at the root, as a return
    reward: Array  # []
    done: Array  # [] terminated
    truncated: Array  # []
    info: EpisodeMetrics
    next_obs: Observation | None  # before any reset


class Batch(NamedTuple):
    """What one gradient step learns from."""

    params: Params  # before the step: for the statistics
    steps: Step  # [time, windows]
    old_policy: Distribution  # the target network's
    target: Array  # of the critic, as returns
    known: Array  # which steps have a target


class SPO(ActorCritic[SPOConfig]):
    Config = SPOConfig
    searches = True

    def __init__(
        self, config: SPOConfig, network: NetworkConfig, spec: EnvSpec, num_envs: int
    ) -> None:
        super().__init__(config, network, spec, num_envs)
        if network.memory:
            raise UsageError(
                f"spo has no memory (network={network.memory}): its search sees the simulator's"
                " hidden state anyway. Use mpo, vmpo or ppo."
            )
        self.replay = Replay(config, num_envs)

    @property
    def warmup_rollouts(self) -> int:
        return self.replay.warmup_rollouts

    def init(self, key: Key) -> Agent:
        config, spec = self.config, self.spec
        obs, action = blank_observation(spec), blank_action(spec)
        number, flag, each = jnp.float32(0), jnp.bool(False), jnp.zeros(config.num_particles)
        searched = (action, action[None].repeat(len(each), 0), each, each, number)
        info = EpisodeMetrics(number, jnp.int32(0), flag)
        successor = obs if config.store_next_obs else None
        step = Step(obs, *searched, number, flag, flag, info, successor)
        return super().init(key)._replace(buffer_state=self.replay.init(step))

    def act(
        self, params: Params, obs: Observation, key: Key, mode: Mode, world: World | None
    ) -> tuple[Array, Tree]:
        config, guide = self.config, functools.partial(self.forward, params, params.acting(mode))
        policy, value = guide(obs)
        if world is None or not (mode.training or mode.search):
            return policy.squash(choose(policy, key, mode)), None

        noise_key, search_key, choice_key = jax.random.split(key, 3)
        if mode.training:
            policy = policy.with_noise(noise_key, config.root_noise, config.noise_concentration)
        temperature = params.dual_params.temperature * self._units(params).scale
        found = Search(config, guide, temperature)(world, policy, value, search_key)
        if mode.greedy:
            action = policy.favourite(found.actions, found.weights)
        else:
            action = found.actions[jax.random.categorical(choice_key, jnp.log(found.weights))]
        return policy.squash(action), (action, *found, value)

    def remember(self, agent: Agent, rollout: Rollout) -> Agent:
        obs, searched, reward, done, truncated, next_obs, info = rollout
        successor = next_obs if self.config.store_next_obs else None
        info = info._replace(success=None)
        steps = Step._make([obs, *searched, reward, done, truncated, info, successor])
        buffer = self.replay.add(agent.buffer_state, steps)
        return super().remember(agent._replace(buffer_state=buffer), rollout)

    def learn(
        self, agent: Agent, rollout: Rollout, key: Key, progress: Array
    ) -> tuple[Agent, Metrics]:
        optimiser = Optimiser(self.config, progress)
        update = functools.partial(self._update, optimiser, agent.buffer_state)
        keys = jax.random.split(key, self.config.updates)
        (params, states), metrics = jax.lax.scan(update, (agent.params, agent.opt_states), keys)
        return agent._replace(params=params, opt_states=states), metrics

    def _update(
        self, optimiser: Optimiser, buffer: Tree, state: tuple[Params, OptStates], key: Key
    ) -> tuple[tuple[Params, OptStates], Metrics]:
        """One gradient step."""
        config, (params, opt_states) = self.config, state
        window = self.replay.sample(buffer, key)
        old_policy, old_value = self.forward(params, params.target_ac_params, window.obs)
        target, known = self._critic_target(params, window, old_value)
        params = params.with_returns(target, config.value_rate)
        loss = functools.partial(self.loss, Batch(params, window, old_policy, target, known))
        params, opt_states, metrics = optimiser.step(loss, params, opt_states)
        return (params.with_target_moved(config.tau), opt_states), metrics

    def loss(self, batch: Batch, weights: Tree, duals: Duals) -> tuple[Array, Metrics]:
        params, steps, old_policy, target, known = batch
        config, scale = self.config, self._units(params).scale
        policy, value = self.forward(params, weights, steps.obs)
        critic_loss = 0.5 * (jnp.where(known, (value - target) / scale, 0) ** 2).mean()

        searched = (steps.sampled_actions, steps.search_policy, steps.advantages / scale)
        actions, tilted, scores = (jnp.moveaxis(x, 2, 0) for x in searched)
        log_prior = jnp.full_like(scores, -math.log(len(scores)))
        _, temperature_loss, e_metrics = e_step(
            scores, log_prior, duals.temperature, config.epsilon
        )

        policy_loss = -(tilted * policy.decoupled_log_prob(actions, old_policy)).sum(0).mean()
        kl_loss, m_metrics = constrain(policy, old_policy, duals.alpha, config)

        return config.critic_weight * critic_loss + temperature_loss + policy_loss + kl_loss, {
            "critic/target": target.mean(),
            "loss/critic": critic_loss,
            "loss/policy": policy_loss,
            "policy/entropy": policy.entropy().mean(),
            "search/effective_particles": effective_size(steps.search_policy).mean(),
            **e_metrics,
            **m_metrics,
        }

    def _critic_target(self, params: Params, window: Step, old_value: Array) -> tuple[Array, Array]:
        """Lambda-returns from the target critic, and which steps have one."""
        config, cut, known = self.config, window.truncated, jnp.ones_like(window.done)
        if window.next_obs is not None:
            _, next_value = self.forward(params, params.target_ac_params, window.next_obs)
        else:  # The successor is lost at a time limit and at the window's end. Sums stop before.
            next_value = jnp.roll(old_value, -1, 0)
            known = window.done | ~window.truncated.at[-1].set(True)
            cut |= ~jnp.roll(known, -1, 0)
        target = lambda_returns(
            window.reward, window.done, cut, config.gamma, next_value, config.gae_lambda
        )
        return jnp.where(known, target, old_value), known

    def forward(
        self, params: Params, weights: Tree, obs: Observation
    ) -> tuple[Distribution, Array]:
        """The policy, and the value as a return."""
        policy, value = super().forward(params, weights, obs)
        return policy, self._units(params).to_value(value)

    def _units(self, params: Params) -> Units:
        return params.units if self.config.normalise_values else Units(0, self.config.value_scale)


if __name__ == "__main__":
    stoix_like.main(SPO)
