"""Gives every environment the same manners, so that adapters can stay thin."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from stoix_like.core.environment import Box, Discrete, Environment, EnvSpec, Outcome
from stoix_like.core.records import FIRST, LAST, MID, Key, Observation, TimeStep, Tree


@dataclass(frozen=True)
class Simulator:
    """One environment with a step count, a time limit, actions in [-1, 1] and stable dtypes."""

    env: Environment
    precision: str = "highest"  # Of matrix products: anything less ruins physics on a GPU or TPU.

    @property
    def spec(self) -> EnvSpec:
        return self.env.spec

    def reset(self, key: Key) -> tuple[dict[str, Tree], TimeStep]:
        with jax.default_matmul_precision(self.precision):
            inner, outcome = self.env.reset(key)
        inner = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), inner)
        count = jnp.int32(0)
        timestep = TimeStep(
            jnp.int8(FIRST), jnp.float32(0), jnp.float32(1), self._observe(outcome, count)
        )
        return {self._inner: inner, "step_count": count}, timestep

    def step(
        self, state: dict[str, Tree], action: Array, key: Key
    ) -> tuple[dict[str, Tree], TimeStep]:
        before = state[self._inner]
        with jax.default_matmul_precision(self.precision):
            # Brax writes into the dictionaries of the state that it is given, so it gets a copy.
            copy = jax.tree.map(lambda x: x, before)
            inner, outcome = self.env.step(copy, self._in_own_units(action), key)
        inner = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), inner, before)
        count = state["step_count"] + 1
        terminated = jnp.asarray(outcome.terminated, bool).reshape(())
        last = terminated | jnp.asarray(outcome.truncated, bool).reshape(())
        if self.spec.time_limit is not None:
            last |= count >= self.spec.time_limit
        timestep = TimeStep(
            step_type=jnp.where(last, LAST, MID).astype(jnp.int8),
            reward=jnp.asarray(outcome.reward, jnp.float32).reshape(()),
            discount=(~terminated).astype(jnp.float32),
            observation=self._observe(outcome, count),
        )
        return {self._inner: inner, "step_count": count}, timestep

    @property
    def _inner(self) -> str:
        return f"{self.spec.suite}_env_state"

    def _in_own_units(self, action: Array) -> Array:
        box = self.spec.actions
        if not isinstance(box, Box):
            return action
        scaled = (box.high + box.low) / 2 + (box.high - box.low) / 2 * action.reshape(box.low.shape)
        return jnp.clip(scaled, box.low, box.high)

    def _observe(self, outcome: Outcome, count: Array) -> Observation:
        mask = None
        if isinstance(self.spec.actions, Discrete):
            legal = True if outcome.action_mask is None else outcome.action_mask
            mask = jnp.broadcast_to(jnp.asarray(legal, bool), (self.spec.actions.size,))
        return Observation(jnp.asarray(outcome.observation, jnp.float32), mask, count)


class World(NamedTuple):
    """The simulator and its present state, for a system that looks ahead before it acts.

    The state holds no key, so looking ahead cannot reveal the real future.
    """

    simulator: Simulator
    state: dict[str, Tree]


def blank_action(spec: EnvSpec) -> Array:
    """An action with the right shape and dtype."""
    return jnp.int32(0) if isinstance(spec.actions, Discrete) else jnp.zeros(spec.actions.size)


def blank_observation(spec: EnvSpec) -> Observation:
    """An observation with the right shapes and dtypes, to initialise networks and buffers with."""
    mask = jnp.ones(spec.actions.size, bool) if isinstance(spec.actions, Discrete) else None
    return Observation(jnp.zeros(spec.observation_shape), mask, jnp.int32(0))
