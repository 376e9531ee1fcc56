"""Classic tasks as a user's own, so that no preset is theirs, with their rewards in other units."""

import dataclasses
import functools

from jax import Array
from stoix_like.envs.suites import gymnax

from stoix_like import Outcome
from stoix_like.core.types import Key, Tree


class Scaled:
    def __init__(self, name: str, scale: float = 1.0) -> None:
        self._task, self._scale = gymnax.make(name, {}), scale
        self.spec = dataclasses.replace(self._task.spec, suite="scaled")

    def reset(self, key: Key) -> tuple[Tree, Outcome]:
        return self._task.reset(key)

    def step(self, state: Tree, action: Array, key: Key) -> tuple[Tree, Outcome]:
        state, outcome = self._task.step(state, action, key)
        return state, outcome._replace(reward=self._scale * outcome.reward)


CartPole = functools.partial(Scaled, "CartPole-v1")
Pendulum = functools.partial(Scaled, "Pendulum-v1")
