"""A ferry must reach a jetty across a current. Only arriving pays, less the fuel."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from stoix_like import Discrete, EnvSpec, Numbers, Outcome

THRUSTS = ((0, 0), (1, 0), (-1, 0), (0, 1), (0, -1))


class State(NamedTuple):
    place: jax.Array  # The jetty is at the origin.
    fuel: jax.Array  # What has been burnt so far.


@dataclasses.dataclass
class Ferry:
    current: float = 0.1

    spec = EnvSpec("paper", "ferry", Numbers((2,)), Discrete(5), 60, metrics={"fuel": "last"})

    def reset(self, key: jax.Array, options: dict[str, jax.Array]) -> tuple[State, Outcome]:
        angle = jax.random.uniform(key, maxval=2 * jnp.pi)
        place = options["distance"] * jnp.array([jnp.cos(angle), jnp.sin(angle)])
        return State(place, jnp.float32(0)), Outcome(place)

    def step(self, state: State, action: jax.Array, key: jax.Array) -> tuple[State, Outcome]:
        drift = jnp.array([self.current, 0]) + 0.1 * jax.random.normal(key, (2,))
        place, fuel = state.place + jnp.array(THRUSTS)[action] + drift, state.fuel + (action > 0)
        moored = jnp.linalg.norm(place) < 1
        reward = moored * (100 - fuel)
        return State(place, fuel), Outcome(place, reward, moored, metrics={"fuel": fuel})
