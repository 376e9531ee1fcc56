"""Scores a policy on whole episodes, in a compiled program that shares nothing with training."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.stages import Compiled, Lowered

from stoix_like.core.records import Key, Observation, Tree
from stoix_like.core.settings import float_settings
from stoix_like.core.simulator import Simulator, World
from stoix_like.core.system import Mode, System
from stoix_like.runtime import placement
from stoix_like.runtime.placement import SHARED, SPLIT

DEFAULT_MAX_STEPS = 10_000  # For tasks that have no time limit.
_STREAM = 0xE7A1  # Sets evaluation's keys apart from those that training draws from the same seed.


class Scores(NamedTuple):
    returns: Tree  # [episodes]
    lengths: Tree  # [episodes]
    unfinished: Tree  # [episodes] bool: stopped by the cap on steps, not by the task


class _Play(NamedTuple):
    state: Tree
    obs: Observation
    key: Key
    scores: Scores


@dataclass(frozen=True)
class Evaluator:
    """Every episode has an environment of its own, so short episodes are not favoured.

    An episode's randomness depends on the seed and its number, and not on the devices.
    """

    system: System
    simulator: Simulator
    mesh: Mesh
    episodes: int
    mode: Mode
    max_steps: int | None = None

    def lower(self, abstract_params: Tree) -> Lowered:
        inputs = (SHARED, SHARED, SHARED, SHARED, SPLIT)
        play_all = placement.on_each_device(self._play_all, self.mesh, inputs, SPLIT)
        return jax.jit(play_all).lower(abstract_params, *self._arguments(0))

    def run(self, program: Compiled, params: Tree, seed: int) -> Scores:
        scores = program(params, *self._arguments(seed))
        return jax.tree.map(lambda x: np.asarray(x)[: self.episodes], scores)

    def _arguments(self, seed: int) -> tuple[Tree, ...]:
        floats = {name: np.float32(x) for name, x in float_settings(self.system.config).items()}
        cap = self.max_steps or self.simulator.spec.time_limit or DEFAULT_MAX_STEPS
        padded = math.ceil(self.episodes / self.mesh.size) * self.mesh.size
        return floats, np.uint32(seed), np.int32(cap), np.arange(padded, dtype=np.uint32)

    def _play_all(
        self, params: Tree, floats: Mapping[str, Array], seed: Array, cap: Array, numbers: Array
    ) -> Scores:
        system = self.system.with_floats(floats)
        root = jax.random.fold_in(jax.random.PRNGKey(seed), _STREAM)

        def begin(number: Array) -> _Play:
            key, reset_key = jax.random.split(jax.random.fold_in(root, number))
            state, first = self.simulator.reset(reset_key)
            scores = Scores(jnp.float32(0), jnp.int32(0), jnp.bool(True))
            return _Play(state, first.observation, key, scores)

        def step(play: _Play) -> _Play:
            key, act_key, step_key = jax.random.split(play.key, 3)
            world = World(self.simulator, play.state)
            action, _ = system.act(params, play.obs, act_key, self.mode, world)
            state, timestep = self.simulator.step(play.state, action, step_key)
            returns, lengths, live = play.scores
            returns += jnp.where(live, timestep.reward, 0)
            scores = Scores(returns, lengths + live, live & ~timestep.last)
            return _Play(state, timestep.observation, key, scores)

        def any_left(plays: _Play) -> Array:
            return (plays.scores.unfinished & (plays.scores.lengths < cap)).any()

        return jax.lax.while_loop(any_left, jax.vmap(step), jax.vmap(begin)(numbers)).scores
