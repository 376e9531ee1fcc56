"""Sequential Monte Carlo Policy Optimisation, for discrete and continuous actions.

Macfarlane et al. 2024. A particle search through the simulator is the E-step, and chooses the
action that is played. Each gradient step on sequences from the last few rollouts
  1. fits the critic to the lambda-return of the real rewards,
  2. moves the temperature so that later searches keep to their KL budget,
  3. fits the policy to what the search found, within a second KL budget (the M-step).
"""

import functools
import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

import stoix_like
from stoix_like.core.actions import dummy_action
from stoix_like.core.encoding import dummy_observation
from stoix_like.core.environment import EnvSpec
from stoix_like.core.errors import UsageError
from stoix_like.core.settings import inherited, setting
from stoix_like.core.simulator import WorldModel
from stoix_like.core.spaces import Discrete, in_words
from stoix_like.core.system import Mode, NetworkConfig
from stoix_like.core.types import Agent, EpisodeMetrics, Key, Metrics, Observation, Rollout, Tree
from stoix_like.networks.distributions import Distribution
from stoix_like.rl.actor_critic import select_action
from stoix_like.rl.critics import Units
from stoix_like.rl.duals import DualConfig, Duals, e_step, kl_penalty
from stoix_like.rl.off_policy import OffPolicy, Sample
from stoix_like.rl.params import Params
from stoix_like.rl.replay import ReplayConfig
from stoix_like.rl.returns import lambda_returns
from stoix_like.search.base import MAX_WEIGHTED, Root, SearchConfig, simulator_recurrent_fn
from stoix_like.search.gumbel import gumbel_policy
from stoix_like.search.halving import candidate_count, halving_policy
from stoix_like.search.smc import effective_sample_size, smc_policy


@dataclass(frozen=True)
class SPOConfig(SearchConfig, ReplayConfig, DualConfig):
    """SPO's settings."""

    name: str = inherited("spo")
    buffer_size: int = inherited(4096)
    updates: int = inherited(16)
    batch_size: int = inherited(16)
    sequence_length: int = inherited(8)
    epsilon: float = inherited(0.2)

    gae_lambda: float = setting(0.9, "Decay of the lambda-return.", least=0, most=1)
    root_noise: float = setting(
        0.1, "Share of Dirichlet noise in a discrete search's prior.", least=0, most=1
    )
    noise_concentration: float = setting(
        1.0, "Concentration of the Dirichlet noise. Less is spikier.", least=1e-3
    )
    store_next_obs: bool = setting(True, "Keep true successors, to bootstrap from at time limits.")
    value_scale: float = setting(
        1.0,
        "Returns per unit of critic output, without `normalise_values`.",
        above=0,
        defines_critic=True,
    )
    _: KW_ONLY
    search_value_share: float = setting(
        0.0, "Share of the search's own value in the critic's target.", least=0, most=1
    )

    def __post_init__(self) -> None:
        each, left_over = divmod(self.num_particles, self.scenarios)
        if self.search == "halving" and (each < 2 or left_over):
            raise UsageError(
                f"system.num_particles={self.num_particles} must be a multiple of"
                f" system.scenarios={self.scenarios}, and at least twice as large."
            )
        if not self.store_next_obs and self.sequence_length < 2:
            raise UsageError(
                "system.store_next_obs=false needs a system.sequence_length of at least 2:"
                " a step's successor is then the next one in its sequence."
            )


class Step(NamedTuple):
    """A step in replay."""

    obs: Observation
    action: Array  # [] index, or [D] before squashing
    sampled_actions: Array  # [K] or [K, D]: the first actions that the search weighted
    search_policy: Array  # [K] their weights
    advantages: Array  # [N] in returns; for the temperature only
    search_value: Array  # [] of the root as a return: the search's, or with `smc` the critic's
    reward: Array  # []
    done: Array  # [] terminated
    truncated: Array  # []
    info: EpisodeMetrics
    next_obs: Observation | None  # before any reset


class Batch(NamedTuple):
    """What one gradient step learns from."""

    params: Params  # before the step: for the statistics
    steps: Step  # [T, B]
    old_policy: Distribution  # the target network's
    target: Array  # of the critic, as returns
    known: Array  # which steps have a target


class SPO(OffPolicy[SPOConfig]):
    """SPO with a critic of states, which guides the search together with the policy."""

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
        if config.search == "gumbel" and not isinstance(spec.actions, Discrete):
            raise UsageError(
                f"system.search=gumbel needs one discrete choice, not {in_words(spec.actions)}"
                " actions. Use system.search=halving."
            )

    def dummy_step(self) -> Step:
        """One step with the shapes and dtypes that replay stores."""
        config, spec = self.config, self.spec
        obs, action = dummy_observation(spec), dummy_action(spec.actions)
        number, flag, each = jnp.float32(0), jnp.bool(False), jnp.zeros(config.num_particles)
        size = config.num_particles
        if config.search != "smc":
            listed = isinstance(spec.actions, Discrete) and spec.actions.size
            size = min(listed or candidate_count(config, None), MAX_WEIGHTED)
        searched = (action, action[None].repeat(size, 0), jnp.zeros(size), each, number)
        info = EpisodeMetrics(number, jnp.int32(0), flag)
        successor = obs if config.store_next_obs else None
        return Step(obs, *searched, number, flag, flag, info, successor)

    def act(
        self, params: Params, obs: Observation, key: Key, mode: Mode, world: WorldModel | None
    ) -> tuple[Array, Tree]:
        """Plays an action that the search found, or the network's own in a plain evaluation."""
        config = self.config
        prediction_fn = functools.partial(self.forward, params, params.acting(mode))
        policy, value = prediction_fn(obs)
        if world is None or not (mode.training or mode.search):
            return policy.squash(select_action(policy, key, mode)), None

        noise_key, search_key, choice_key = jax.random.split(key, 3)
        if mode.training:
            policy = policy.with_noise(noise_key, config.root_noise, config.noise_concentration)
        temperature = params.dual_params.temperature * self._units(params).scale
        search = {
            "smc": functools.partial(smc_policy, temperature=temperature),
            "halving": functools.partial(
                halving_policy, temperature=temperature, greedy=mode.greedy
            ),
            "gumbel": functools.partial(gumbel_policy, greedy=mode.greedy),
        }[config.search]
        recurrent_fn = simulator_recurrent_fn(world.simulator, prediction_fn)
        found = search(Root(policy, value, world.state), recurrent_fn, search_key, config=config)
        if found.choice is not None:
            action = found.choice
        elif mode.greedy:
            action = policy.weighted_mode(found.actions, found.weights)
        else:
            action = found.actions[jax.random.categorical(choice_key, jnp.log(found.weights))]
        return policy.squash(action), (
            action,
            *found[:3],
            value if found.value is None else found.value,
        )

    def replay_steps(self, rollout: Rollout) -> Step:
        """The rollout with its searches, as replay stores it."""
        obs, searched, reward, done, truncated, next_obs, info = rollout
        successor = next_obs if self.config.store_next_obs else None
        info = info._replace(success=None)
        return Step._make([obs, *searched, reward, done, truncated, info, successor])

    def sequence_spec(self, fraction: float) -> None:
        """SPO cannot learn from a dataset, which has no searches."""

    def learn(self, agent: Agent, rollout: Rollout, key: Key, progress: Array) -> Any:
        """Learns from replay alone, also if a subclass has its own way with a dataset."""
        return OffPolicy.learn_with_dataset(self, agent, None, key, progress)

    def prepare_batch(self, params: Params, sample: Sample, keys: Key) -> Batch:
        """Adds the target policy and the critic's target, and updates PopArt with that."""
        old_policy, old_value = self.forward(params, params.target_ac_params, sample.steps.obs)
        target, known = self._critic_target(params, sample.steps, old_value)
        params = params.with_returns(target, self.config.value_rate, network=self.network_class)
        return Batch(params, sample.steps, old_policy, target, known)

    def loss(self, batch: Batch, weights: Tree, duals: Duals) -> tuple[Array, Metrics]:
        """The sum of the critic's, the temperature's, the policy's and the alphas' losses."""
        params, steps, old_policy, target, known = batch
        config, scale = self.config, self._units(params).scale
        policy, value = self.forward(params, weights, steps.obs)
        critic_loss = 0.5 * (jnp.where(known, (value - target) / scale, 0) ** 2).mean()

        # The search was the E-step. Its advantages tune the temperature of later searches.
        searched = (steps.sampled_actions, steps.search_policy, steps.advantages / scale)
        actions, q_weights, scores = (jnp.moveaxis(x, 2, 0) for x in searched)
        log_prior = jnp.full_like(scores, -math.log(len(scores)))
        _, temperature_loss, e_metrics = e_step(
            scores, log_prior, duals.temperature, config.epsilon
        )

        # M-step: maximise the likelihood of the particles' actions, as the search weighted them.
        policy_loss = -(q_weights * policy.decoupled_log_prob(actions, old_policy)).sum(0).mean()
        kl_loss, m_metrics = kl_penalty(policy, old_policy, duals.alpha, config)

        return config.critic_weight * critic_loss + temperature_loss + policy_loss + kl_loss, {
            "critic/target": target.mean(),
            "loss/critic": critic_loss,
            "loss/policy": policy_loss,
            "policy/entropy": policy.entropy().mean(),
            "search/effective_particles": effective_sample_size(steps.search_policy).mean(),
            **e_metrics,
            **m_metrics,
        }

    def _critic_target(self, params: Params, steps: Step, old_value: Array) -> tuple[Array, Array]:
        """Lambda-returns from the target critic, and which steps have one."""
        config, cut, known = self.config, steps.truncated, jnp.ones_like(steps.done)
        if steps.next_obs is not None:
            _, next_value = self.forward(params, params.target_ac_params, steps.next_obs)
        else:  # The successor is lost at a time limit and at the sequence's end. Sums stop before.
            next_value = jnp.roll(old_value, -1, 0)
            known = steps.done | ~steps.truncated.at[-1].set(True)
            cut |= ~jnp.roll(known, -1, 0)
        target = lambda_returns(
            steps.reward, steps.done, cut, config.gamma, next_value, config.gae_lambda
        )
        if config.search != "smc":
            target += config.search_value_share * (steps.search_value - target)
        return jnp.where(known, target, old_value), known

    def forward(
        self, params: Params, weights: Tree, obs: Observation
    ) -> tuple[Distribution, Array]:
        """The policy at raw observations [...], and the value [...] as a return."""
        policy, value = super().forward(params, weights, obs)
        return policy, self._units(params).to_value(value)

    def state_value(self, params: Params, obs: Observation) -> Array:
        """V [...] at raw observations [...], which `forward` already gives as a return."""
        return self.forward(params, self.acting_weights(params, Mode()), obs)[1]

    def _units(self, params: Params) -> Units:
        """PopArt's units, or else the fixed `value_scale`."""
        return params.units if self.config.normalise_values else Units(0, self.config.value_scale)


if __name__ == "__main__":
    stoix_like.main(SPO)
