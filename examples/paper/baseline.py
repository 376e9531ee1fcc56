"""Scores a scripted pilot on the held-out current: python baseline.py > baseline.csv

It stands in for another library, whose scores need only be put in the same columns.
"""

import jax
import jax.numpy as jnp
from ferry import THRUSTS, Ferry, State

ENV, EPISODES = Ferry(current=0.4), 100


def episode(key: jax.Array) -> jax.Array:
    """The pilot heads for the jetty, and takes no notice of the current."""

    def step(state: State, key: jax.Array) -> tuple[State, jax.Array]:
        action = jnp.linalg.norm(state.place + jnp.array(THRUSTS), axis=1).argmin()
        state, outcome = ENV.step(state, action, key)
        return state, jnp.asarray(outcome.reward)

    keys = jax.random.split(key, 61)
    state, _ = ENV.reset(keys[0], {"distance": jnp.float32(25)})
    return jax.lax.scan(step, state, keys[1:])[1].max()  # The first arrival pays the most.


if __name__ == "__main__":
    print("method,env,seed,score")
    for seed in range(5):
        returns = jax.vmap(episode)(jax.random.split(jax.random.key(seed), EPISODES))
        print(f"Scripted pilot,Ferry,{seed},{returns.mean():.1f}")
