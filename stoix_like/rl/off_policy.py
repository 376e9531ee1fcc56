"""The base of the systems that learn from replay: sampling, datasets, burn-in and the updates.

A batch is B sequences of T consecutive steps, and every field starts with [T, B].
"""

import functools
from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from stoix_like.core.accelerator import on_accelerator
from stoix_like.core.actions import dummy_action
from stoix_like.core.collectives import device_max
from stoix_like.core.encoding import dummy_observation
from stoix_like.core.environment import EnvSpec
from stoix_like.core.recordings import Lesson, SequenceBatch, SequenceSpec
from stoix_like.core.spaces import choice_sizes, continuous_size
from stoix_like.core.system import NetworkConfig
from stoix_like.core.types import Agent, Key, Metrics, Observation, Rollout, Tree
from stoix_like.rl.actor_critic import ActorCritic
from stoix_like.rl.frames import Frames
from stoix_like.rl.imitation import unsquash
from stoix_like.rl.optimiser import Optimiser, OptStates
from stoix_like.rl.params import Params
from stoix_like.rl.replay import Replay, ReplayConfig

C = TypeVar("C", bound=ReplayConfig)
MAX_DRAWN_BYTES = 2**27  # Up to here an accelerator draws all batches of a phase at once.


class Step(NamedTuple):
    """A step in replay, unless a system stores its own kind."""

    obs: Observation
    action: Array  # [] index, or [D] before squashing
    log_prob: Array  # [] under the behaviour policy
    reward: Array  # []
    done: Array  # [] terminated
    truncated: Array  # []
    next_obs: Observation  # before any reset; stored without its memory


class Sample(NamedTuple):
    """The sequences that were drawn for one gradient step, after their burn-in."""

    steps: Tree  # [T, B], with the target network's recurrent states
    memory: Tree  # [1, B] the online network's recurrent state at the first step, or None
    recorded: int  # how many of the first sequences are from a dataset
    offline: bool  # whether there is no replay, so that all of them are


class OffPolicy(ActorCritic[C]):
    """An actor-critic with a replay and a target network.

    A subclass gives `act`, its targets in `prepare_batch`, and its `loss`. Unless it overrides
    `dummy_step` and `replay_steps`, its `act` records the action and its log-probability.
    """

    batch_keys: ClassVar[int] = 0  # How many random keys `prepare_batch` needs.
    burn_in_steps = 0  # Steps before each sequence that only refresh its recurrent state.
    target_update_period = 1  # Gradient steps between updates of the target network.

    def __init__(self, config: C, network: NetworkConfig, spec: EnvSpec, num_envs: int) -> None:
        """Adds a replay for all `num_envs` environments."""
        super().__init__(config, network, spec, num_envs)
        self.replay = Replay(config, num_envs, Frames(spec) if config.compact_replay else None)

    @abstractmethod
    def prepare_batch(self, params: Params, sample: Sample, keys: Key) -> Any:
        """Computes the targets for `sample`, with `batch_keys` random keys.

        Returns:
            The batch that `loss` takes. Its field `params` is what the gradient step starts
            from, and so can have newer value statistics.
        """

    @abstractmethod
    def loss(self, batch: Any, weights: Tree, duals: Any) -> tuple[Array, Metrics]:
        """The scalar to minimise over `weights` and `duals`, and the metrics to log."""

    def dummy_step(self) -> Tree:
        """One step with the shapes and dtypes that replay stores."""
        obs, number, flag = dummy_observation(self.spec), jnp.float32(0), jnp.bool(False)
        first = obs._replace(memory=self.blank_memory())
        return Step(first, dummy_action(self.spec.actions), number, number, flag, flag, obs)

    def replay_steps(self, rollout: Rollout) -> Tree:
        """What replay stores of a rollout, as [T, environments]."""
        obs, (action, log_prob), reward, terminated, truncated, next_obs, _ = rollout
        next_obs = next_obs._replace(memory=None)
        return Step(obs, action, log_prob, reward, terminated, truncated, next_obs)

    @property
    def warmup_rollouts(self) -> int:
        """How many rollouts only fill the replay."""
        return self.replay.warmup_rollouts

    def init(self, key: Key) -> Agent:
        """The new agent, with an empty replay."""
        return super().init(key)._replace(buffer_state=self.replay.init(self.dummy_step()))

    def remember(self, agent: Agent, rollout: Rollout) -> Agent:
        """Adds a rollout [T, environments] to the replay and to the observation statistics."""
        buffer = self.replay.add(agent.buffer_state, self.replay_steps(rollout))
        return super().remember(agent._replace(buffer_state=buffer), rollout)

    def learn(
        self, agent: Agent, rollout: Rollout, key: Key, progress: Array
    ) -> tuple[Agent, Metrics]:
        """Takes `config.updates` gradient steps on replay. Each metric is [updates]."""
        return self.learn_with_dataset(agent, None, key, progress)

    def sequence_spec(self, fraction: float) -> SequenceSpec | None:
        """Asks a dataset for `fraction` of each batch, in sequences as long as the replay's."""
        config = self.config
        steps = (config.window_length, self.burn_in_steps, config.sequence_length)
        return SequenceSpec(config.updates, round(fraction * config.batch_size), *steps)

    def learn_with_dataset(
        self, agent: Agent, recorded: SequenceBatch | None, key: Key, progress: Array
    ) -> tuple[Agent, Metrics]:
        """As `learn`, with each batch led by its part of `recorded` [updates, T, B']."""
        optimiser = Optimiser(self.config, progress)
        keys = jax.random.split(key, (self.config.updates, 1 + self.batch_keys))
        draw = functools.partial(self._sample, agent.buffer_state)
        drawn = jax.vmap(draw)(recorded, keys[:, 0]) if on_accelerator() else None
        if sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(drawn)) > MAX_DRAWN_BYTES:
            drawn = None

        def update(optimiser: Optimiser, params: Params, states: OptStates, now: Tree) -> Tree:
            keys, recorded, steps = now
            steps, memory = self._burn_in(params, steps or draw(recorded, keys[0]))
            count = recorded.reward.shape[1] if recorded else 0
            sample = Sample(steps, memory, count, agent.buffer_state is None)
            return self._update(optimiser, params, states, sample, keys[1:])

        inputs = (keys, recorded, drawn)
        params, states, metrics = optimiser.phase(update, agent.params, agent.opt_states, inputs)
        if self.config.await_reward and recorded is None:
            # With nothing to prefer the duals would sink, and the first few rewards decide all.
            warm = self.replay.is_warm_since_a_reward(agent.buffer_state)
            rewarded = device_max(warm.astype(jnp.float32)) > 0
            kept = functools.partial(jnp.where, rewarded)
            params, states = jax.tree.map(kept, (params, states), (agent.params, agent.opt_states))
        return agent._replace(params=params, opt_states=states), metrics

    def lesson(self, fraction: float) -> Any:
        """`sequence_spec` as release 0.1.0 named it and its fields."""
        return Lesson._make(OffPolicy.sequence_spec(self, fraction) or ())

    def _update(
        self, optimiser: Optimiser, params: Params, states: OptStates, sample: Sample, keys: Key
    ) -> tuple[Params, OptStates, Metrics]:
        """One gradient step, and then target <- target + tau (online - target) if that is due."""
        batch = self.prepare_batch(params, sample, keys)
        loss = functools.partial(self.loss, batch)
        params, states, metrics = optimiser.step(loss, batch.params, states)
        period = self.target_update_period
        due = 1 if period == 1 else states.gradient_steps % period == 0
        return params.with_target_moved(self.config.tau * due), states, metrics

    def _sample(self, buffer: Tree, recorded: SequenceBatch | None, key: Key) -> Tree:
        """A batch [T, B]: the recorded sequences [T, B'], and then as many from replay as fit."""
        parts = [self._recorded_steps(recorded)] if recorded else []
        if buffer is not None:
            steps = self.replay.sample(buffer, key)
            if not self.needs_simulator():
                # A resume abandons host episodes that it cannot restore. No flag marks those ends.
                abandoned = jnp.roll(steps.obs.step_count == 0, -1, 0) & ~steps.done
                steps = steps._replace(truncated=steps.truncated | abandoned)
            parts.append(steps)
        size = parts[-1].reward.shape[1]
        return jax.tree.map(lambda *x: jnp.concatenate(x, 1)[:, :size], *parts)

    def _recorded_steps(self, recorded: SequenceBatch) -> Step:
        """A dataset's sequences [T, B'] in the form of the replay's.

        A dataset lacks the behaviour policy's probabilities. Taking them as 1 turns Retrace into
        tree backup, and for continuous actions an infinite density turns it into a one-step target.
        """
        obs, action, reward, done, truncated, next_obs = recorded
        memory = jax.tree.map(lambda x: jnp.zeros(reward.shape + x.shape), self.blank_memory())
        continuous = continuous_size(self.spec.actions)
        log_prob = jnp.full_like(reward, jnp.inf if continuous else 0)
        if continuous:
            is_index = jnp.arange(action.shape[-1]) < len(choice_sizes(self.spec.actions))
            action = jnp.where(is_index, action, unsquash(action))
        obs = obs._replace(memory=memory)
        return Step(obs, action, log_prob, reward, done, truncated, next_obs)

    def _burn_in(self, params: Params, steps: Tree) -> tuple[Tree, Tree]:
        """Refreshes the recurrent states over the burn-in, and drops its steps.

        Both networks start from the state stored when acting (Kapturowski et al. 2019, R2D2).

        Returns:
            The steps [T - burn_in, B] with the target network's states, and the online network's
            state [1, B] at the first of them.
        """
        before, after = self.unroll_memory(params, params.target_ac_params, steps.obs)
        lead = jax.tree.map(lambda x: x[: self.burn_in_steps + 1], steps.obs)
        online, _ = self.unroll_memory(params, params.ac_params, lead)
        next_obs = steps.next_obs and steps.next_obs._replace(memory=after)
        steps = steps._replace(obs=steps.obs._replace(memory=before), next_obs=next_obs)
        return jax.tree.map(lambda x: x[self.burn_in_steps :], (steps, online))
