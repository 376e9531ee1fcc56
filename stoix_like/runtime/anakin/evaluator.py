"""Scores a policy on a JAX task, in a compiled program that shares nothing with training."""

import functools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.stages import Compiled, Lowered

from stoix_like.core.accelerator import on_accelerator
from stoix_like.core.actions import decode_action
from stoix_like.core.collectives import AXIS, device_index, is_eager
from stoix_like.core.simulator import Simulator, WorldModel
from stoix_like.core.types import Key, Observation, Tree
from stoix_like.platform import debugging, placement
from stoix_like.platform.placement import REPLICATED
from stoix_like.runtime.anakin.resets import select
from stoix_like.runtime.evaluator import STREAM, EpisodeScores, Evaluator, Frame, Transitions, Video
from stoix_like.runtime.population import SINGLE_AGENT, Floats, PopulationAxis

RECORDED_AT_ONCE = 16  # How many episodes `transitions` plays side by side.
CHUNK = 25  # Steps that an accelerator plays before the host asks whether any episode is left.


class _Play(NamedTuple):
    """An episode in progress."""

    state: Tree
    obs: Observation
    key: Key
    scores: EpisodeScores


@dataclass
class AnakinEvaluator(Evaluator):
    """Plays all episodes side by side, over the devices."""

    simulator: Simulator
    population: PopulationAxis = SINGLE_AGENT

    def lower(self, abstract_params: Tree) -> Lowered:
        """One program that plays every episode of every member to its end."""
        play_all = self.population.vmap(self._play_all, (0, 0, 0, None))
        by_member = self.population.spec
        inputs = (by_member, by_member, by_member, REPLICATED)
        play_all = placement.on_each_device(play_all, self.mesh, inputs, by_member)
        return debugging.traced(jax.jit(play_all), abstract_params, *self._arguments(0)).lower()

    def run(self, program: Compiled, params: Tree, seed: Tree) -> EpisodeScores:
        """Runs the program, and drops the episodes that only filled up the last device."""
        scores = program(params, *self._arguments(seed))
        return jax.tree.map(lambda x: np.asarray(x)[..., : self.episodes], scores)

    def watch(self, program: Compiled, params: Tree, seed: int) -> Video:
        """Plays the first episode, and brings each step's state to the host."""

        def frames() -> Iterator[Frame]:
            play, step = jax.jit(self._reset)(np.uint32(seed), np.uint32(0)), jax.jit(self._step)
            while True:
                state, obs, _, scores = jax.device_get(play)
                yield Frame(state[self.simulator.inner], obs, float(scores.returns))
                if not scores.unfinished or scores.lengths >= self.cap:
                    return
                play = step(params, self.player.traced_settings, play)

        return getattr(self.simulator.env, "camera", lambda: None)(), frames()

    def transitions(self, params: Tree, seed: int) -> Iterator[Transitions]:
        """Plays the episodes in groups, and brings each step to the host."""
        reset = jax.jit(jax.vmap(self._reset, (None, 0)))
        transition = jax.jit(jax.vmap(self._transition, (None, None, 0)))
        for first in range(0, self.episodes, size := min(self.episodes, RECORDED_AT_ONCE)):
            numbers = np.arange(first, first + size, dtype=np.uint32)
            play, step, live = reset(np.uint32(seed), numbers), (), numbers < self.episodes
            while live.any():
                obs, step, scores = jax.device_get((play.obs, step, play.scores))
                yield jax.tree.map(operator.itemgetter(live), Transitions(numbers, obs, step))
                live = live & scores.unfinished & (scores.lengths < self.cap)
                play, step = transition(params, self.player.traced_settings, play)

    def _arguments(self, seed: Tree) -> tuple[Tree, ...]:
        floats = self.population.floats(self.player.traced_settings)
        return floats, self.population.seeds(seed), np.int32(self.cap)

    def _play_all(self, params: Tree, floats: Floats, seed: Array, cap: Array) -> EpisodeScores:
        """Plays this device's share of one member's episodes, and gathers all devices' scores."""

        def any_left(plays: _Play) -> Array:
            return self.population.any(plays.scores.unfinished & (plays.scores.lengths < cap))

        count = math.ceil(self.episodes / jax.lax.axis_size(AXIS))
        numbers = (device_index() * count + jnp.arange(count)).astype(jnp.uint32)
        plays = jax.vmap(self._reset, (None, 0))(seed, numbers)
        step = jax.vmap(lambda play: self._step(params, floats, play))

        def step_within_cap(_: Array, plays: _Play) -> _Play:
            after = step(plays)
            return after._replace(
                scores=select(plays.scores.lengths < cap, after.scores, plays.scores)
            )

        chunk = functools.partial(jax.lax.fori_loop, 0, CHUNK, step_within_cap)
        scores = jax.lax.while_loop(any_left, chunk if on_accelerator() else step, plays).scores
        if names := self.simulator.spec.metrics:
            scores = scores._replace(metrics=dict(zip(names, scores.metrics.T, strict=True)))
        return scores if is_eager() else jax.lax.all_gather(scores, AXIS, tiled=True)

    def _reset(self, seed: Array, number: Array) -> _Play:
        root = jax.random.fold_in(jax.random.PRNGKey(seed), STREAM)
        key, reset_key = jax.random.split(jax.random.fold_in(root, number))
        state, first = self.simulator.reset(reset_key)
        obs = first.observation._replace(memory=self.player.blank_memory())
        scores = EpisodeScores(jnp.float32(0), jnp.int32(0), jnp.bool(1), jnp.int8(-1))
        return _Play(state, obs, key, scores._replace(metrics=self.simulator.metrics(state)))

    def _step(self, params: Tree, floats: Floats, play: _Play) -> _Play:
        return self._transition(params, floats, play)[0]

    def _transition(self, params: Tree, floats: Floats, play: _Play) -> tuple[_Play, tuple]:
        """Steps one episode, and also returns `Transitions.step`. An ended one keeps its score."""
        player = self.player.with_traced_settings(floats)
        world = WorldModel(self.simulator, play.state)
        key, act_key, step_key = jax.random.split(play.key, 3)
        action, _ = player.act(params, play.obs, act_key, self.mode, world)
        state, timestep = self.simulator.step(play.state, action, step_key)
        obs = timestep.observation._replace(memory=player.recall(params, play.obs, self.mode))
        returns, lengths, live, success, metrics = play.scores
        returns += jnp.where(live, timestep.reward, 0)
        if timestep.extras is not None:
            success = jnp.where(live, timestep.extras, success)
        if (latest := self.simulator.metrics(state)) is not None:
            metrics = jnp.where(live, latest, metrics)
        scores = EpisodeScores(returns, lengths + live, live & ~timestep.last, success, metrics)
        played = decode_action(self.simulator.spec.actions, action)
        step = (played, timestep.reward, timestep.terminated, timestep.truncated)
        return _Play(state, obs, key, scores), step
