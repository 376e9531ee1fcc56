"""Rejax's side of a race for throughput. Run by `throughput`.

python -m benchmarks.rejax_ppo SETTINGS_AS_JSON [SEEDS]
"""

import json
import sys
from typing import Any

import jax
from rejax import PPO

from benchmarks.turns import compete, iterations_per_call


def main(settings: dict[str, Any], seeds: int) -> None:
    """Its own training iteration in a loop, without evaluation, vmapped if there are seeds."""
    ppo, steps = PPO.create(**settings), settings["num_envs"] * settings["num_steps"] * seeds
    count = iterations_per_call(steps, jax.default_backend())

    def advance(state: Any) -> Any:
        return jax.lax.fori_loop(0, count, lambda _, state: ppo.train_iteration(state), state)

    each = jax.vmap if seeds > 1 else lambda function: function
    keys = jax.random.split(jax.random.PRNGKey(0), seeds)
    program = jax.jit(each(advance))
    # Twice, as its first state differs from later ones in weak types, which costs a compilation.
    state = program(program(jax.jit(each(ppo.init_state))(keys if seeds > 1 else keys[0])))

    def work() -> float:
        nonlocal state
        state = jax.block_until_ready(program(state))
        return count * steps

    compete(work)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 1)
