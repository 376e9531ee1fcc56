"""Anakin: acting, replay and learning in one compiled program, with a learner on each device.

Hessel et al. 2021, "Podracer architectures for scalable Reinforcement Learning".
"""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from stoix_like.core import accelerator
from stoix_like.core.collectives import per_device_size
from stoix_like.core.held_noise import held_key
from stoix_like.core.simulator import Simulator, WorldModel
from stoix_like.core.system import Mode, System
from stoix_like.core.types import UNSTABLE, Agent, Key, LearnerState, Rollout, TimeStep, Tree
from stoix_like.runtime.anakin import episodes, resets
from stoix_like.runtime.anakin.episodes import EpisodeState
from stoix_like.runtime.base import DeviceRuntime, Hyperparams
from stoix_like.runtime.metrics import IterationMetrics

SEARCHES_AT_ONCE = 128  # The limit on a CPU, whose caches cannot hold many more particles.
_Carry = tuple[EpisodeState, TimeStep]  # What one environment step hands to the next.


@dataclass(eq=False, kw_only=True)
class Anakin(DeviceRuntime):
    """Each device steps its own environments with `simulator`, and learns from them."""

    simulator: Simulator

    def _initial_state(self, seed: Array, hyperparams: Hyperparams) -> LearnerState:
        system = self.system.with_traced_settings(hyperparams.floats)
        key, agent_key, env_key = jax.random.split(jax.random.PRNGKey(seed), 3)
        env_state, timestep = episodes.start(self.simulator.at(0.0), env_key, system.num_envs)
        memory = jax.vmap(system.blank_memory, axis_size=system.num_envs)()
        timestep = timestep._replace(observation=timestep.observation._replace(memory=memory))
        return LearnerState(*system.init(agent_key), key, env_state, timestep)

    def _iterate(
        self, state: LearnerState, recorded: Tree, hyperparams: Hyperparams, iteration: Array
    ) -> tuple[LearnerState, IterationMetrics]:
        system = self.system.with_traced_settings(hyperparams.floats)
        key, act_key, learn_key = self._keys(state.key)
        shape = (system.config.rollout_length, per_device_size(system.num_envs))
        begun = (hyperparams.elapsed + iteration) * self.steps_per_iteration
        spares = resets.spares_for(self.simulator.at(begun), act_key, *shape)
        # The run's step after each of the rollout's, if anything reads it.
        run_steps = self.simulator.schedule and begun + system.num_envs * (jnp.arange(shape[0]) + 1)

        def step(carry: Tree, inputs: tuple[Key, Tree]) -> tuple[Tree, Rollout]:
            (now, used), (keys, run_step) = carry, inputs
            restart = resets.best(self.simulator.at(run_step), self.population.any, spares, used)
            now, transition = self._step(system, state.params, restart, now, keys)
            return (now, spares and used + now[1].last.sum(dtype=jnp.int32)), transition

        start = ((state.env_state, state.timestep), spares and jnp.int32(0))
        ((env_state, timestep), _), rollout = accelerator.scan(
            accelerator.ACTING, step, start, (jax.random.split(act_key, shape), run_steps)
        )
        agent = Agent(*state[:3])
        agent, metrics = self._learn(agent, rollout, recorded, learn_key, hyperparams, iteration)
        return LearnerState(*agent, key, env_state, timestep), metrics

    def _step(
        self, system: System, params: Tree, restart: resets.Restart, carry: _Carry, keys: Key
    ) -> tuple[_Carry, Rollout]:
        """Acts and steps once in each of this device's environments, with a key [B] for each."""
        (env_state, before), mode = carry, Mode(training=True)

        def act(one: tuple[Tree, Tree, Key]) -> tuple[Array, Tree, Tree]:
            obs, state, key = one
            action, extras = system.act(params, obs, key, mode, WorldModel(self.simulator, state))
            return action, extras, system.recall(params, obs, mode)

        if (longest := system.config.noise_hold) > 1:  # A reset's key stays for the episode.
            held = jax.vmap(functools.partial(held_key, longest=longest))
            held_keys = held(env_state.key, before.observation.step_count)
            keys = jnp.where(system.holds_noise(params), held_keys, keys)
        batch = (before.observation, env_state.simulator_state, keys)
        if system.searches and not accelerator.on_accelerator() and len(keys) > SEARCHES_AT_ONCE:
            action, extras, memory = jax.lax.map(act, batch, batch_size=SEARCHES_AT_ONCE)
        else:
            action, extras, memory = jax.vmap(act)(batch)
        env_state, after = episodes.step(self.simulator, env_state, action, restart)
        info, next_obs = after.extras
        kept = resets.select(after.last, jax.tree.map(jnp.zeros_like, memory), memory)
        carried = after._replace(
            observation=after.observation._replace(memory=kept),
            extras=episodes.Extras(info._replace(success=None, metrics=None), next_obs),
        )
        return (env_state, carried), Rollout(
            obs=before.observation,
            extras=extras,
            reward=after.reward,
            terminated=after.terminated,
            truncated=after.truncated,
            next_obs=next_obs._replace(memory=memory),
            info=info._replace(unstable=after.step_type == UNSTABLE),
        )
