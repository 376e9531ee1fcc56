"""Scores a policy on a JAX task, in a compiled program that shares nothing with training."""

import math
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.stages import Compiled, Lowered

from stoix_like.core.collectives import AXIS
from stoix_like.core.encoding import decode_action
from stoix_like.core.environment import Camera
from stoix_like.core.simulator import Simulator, WorldModel
from stoix_like.core.types import Key, Observation, Tree
from stoix_like.platform import placement
from stoix_like.platform.placement import REPLICATED
from stoix_like.runtime.evaluator import STREAM, EpisodeScores, Evaluator, Frame, Transitions
from stoix_like.runtime.population import SINGLE_AGENT, PopulationAxis

SIDE_BY_SIDE = 16  # Episodes, where the host follows every step.


class _Play(NamedTuple):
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
        play_all = self.population.vmap(self._play_all, (0, 0, 0, None))
        each = self.population.spec
        play_all = placement.on_each_device(
            play_all, self.mesh, (each, each, each, REPLICATED), each
        )
        return jax.jit(play_all).lower(abstract_params, *self._arguments(0))

    def run(self, program: Compiled, params: Tree, seed: Tree) -> EpisodeScores:
        scores = program(params, *self._arguments(seed))
        return jax.tree.map(lambda x: np.asarray(x)[..., : self.episodes], scores)

    def watch(
        self, program: Compiled, params: Tree, seed: int
    ) -> tuple[Camera | None, Iterator[Frame]]:
        def scenes() -> Iterator[Frame]:
            play, step = jax.jit(self._begin)(np.uint32(seed), np.uint32(0)), jax.jit(self._step)
            while True:
                state, obs, _, scores = jax.device_get(play)
                yield Frame(state[self.simulator.inner], obs, float(scores.returns))
                if not scores.unfinished or scores.lengths >= self.cap:
                    return
                play = step(params, self.player.traced_settings, play)

        return getattr(self.simulator.env, "camera", lambda: None)(), scenes()

    def transitions(self, params: Tree, seed: int) -> Iterator[Transitions]:
        begin = jax.jit(jax.vmap(self._begin, (None, 0)))
        turn = jax.jit(jax.vmap(self._turn, (None, None, 0)))
        for first in range(0, self.episodes, size := min(self.episodes, SIDE_BY_SIDE)):
            numbers = np.arange(first, first + size, dtype=np.uint32)
            play, step, live = begin(np.uint32(seed), numbers), (), numbers < self.episodes
            while live.any():
                obs, step, scores = jax.device_get((play.obs, step, play.scores))
                yield jax.tree.map(operator.itemgetter(live), Transitions(numbers, obs, step))
                live = live & scores.unfinished & (scores.lengths < self.cap)
                play, step = turn(params, self.player.traced_settings, play)

    def _arguments(self, seed: Tree) -> tuple[Tree, ...]:
        return (
            self.population.floats(self.player.traced_settings),
            self.population.seeds(seed),
            np.int32(self.cap),
        )

    def _play_all(
        self, params: Tree, floats: Mapping[str, Array], seed: Array, cap: Array
    ) -> EpisodeScores:
        def any_left(plays: _Play) -> Array:
            return self.population.any(plays.scores.unfinished & (plays.scores.lengths < cap))

        count = math.ceil(self.episodes / jax.lax.axis_size(AXIS))
        numbers = (jax.lax.axis_index(AXIS) * count + jnp.arange(count)).astype(jnp.uint32)
        plays = jax.vmap(self._begin, (None, 0))(seed, numbers)
        step = jax.vmap(lambda play: self._step(params, floats, play))
        scores = jax.lax.while_loop(any_left, step, plays).scores
        return jax.lax.all_gather(scores, AXIS, tiled=True)

    def _begin(self, seed: Array, number: Array) -> _Play:
        root = jax.random.fold_in(jax.random.PRNGKey(seed), STREAM)
        key, reset_key = jax.random.split(jax.random.fold_in(root, number))
        state, first = self.simulator.reset(reset_key)
        obs = first.observation._replace(memory=self.player.blank_memory())
        return _Play(
            state, obs, key, EpisodeScores(jnp.float32(0), jnp.int32(0), jnp.bool(1), jnp.int8(-1))
        )

    def _step(self, params: Tree, floats: Mapping[str, Array], play: _Play) -> _Play:
        return self._turn(params, floats, play)[0]

    def _turn(self, params: Tree, floats: Mapping[str, Array], play: _Play) -> tuple[_Play, tuple]:
        player, world = (
            self.player.with_traced_settings(floats),
            WorldModel(self.simulator, play.state),
        )
        key, act_key, step_key = jax.random.split(play.key, 3)
        action, _ = player.act(params, play.obs, act_key, self.mode, world)
        state, timestep = self.simulator.step(play.state, action, step_key)
        obs = timestep.observation._replace(memory=player.recall(params, play.obs, self.mode))
        returns, lengths, live, success = play.scores
        returns += jnp.where(live, timestep.reward, 0)
        if timestep.extras is not None:
            success = jnp.where(live, timestep.extras, success)
        scores = EpisodeScores(returns, lengths + live, live & ~timestep.last, success)
        played = decode_action(self.simulator.spec.actions, action)
        step = (played, timestep.reward, timestep.terminated, timestep.truncated)
        return _Play(state, obs, key, scores), step
