"""Trains V-MPO on a JAX environment of your own: python examples/jax_task.py"""

import jax
import jax.numpy as jnp

import stoix_like
from stoix_like import Discrete, EnvSpec, Numbers, Outcome

MOVES = ((0, 1), (1, 0), (0, -1), (-1, 0))


class Homing:
    """Walk to the middle of a grid. It is written for one instance, and never resets itself."""

    spec = EnvSpec("mine", "homing", observations=Numbers((2,)), actions=Discrete(4), time_limit=20)

    def reset(self, key: jax.Array) -> tuple[jax.Array, Outcome]:
        place = jax.random.randint(key, (2,), -3, 4)
        return place, Outcome(observation=place)

    def step(self, place: jax.Array, move: jax.Array, key: jax.Array) -> tuple[jax.Array, Outcome]:
        place = jnp.clip(place + jnp.array(MOVES)[move], -3, 3)
        home = (place == 0).all()
        return place, Outcome(place, reward=-1.0, terminated=home, success=home)


if __name__ == "__main__":
    run = stoix_like.train("vmpo", env=Homing, total_steps=40_000, run_dir="runs/homing")
    print(f"success rate: {run.metrics[-1]['eval/success_rate']:.0%}")
    print(f"from (2, 0) it moves by {MOVES[run.policy([2, 0])]}")
