"""Rejax's side of a race to a return. It prints a line for each evaluation.

python -m benchmarks.rejax_runs PPO|SAC ENV SEED [--threshold RETURN] [--seconds LIMIT]
    [--eval-freq STEPS]

Rejax's own `train` is one call, which could be stopped early only by a callback, and JAX caches no
program that has one. So its body, an evaluation period, is compiled here and called in a loop.
"""

import argparse
import json
import math
import os
import time
from typing import Any

LAUNCHED = time.monotonic()
SNAPSHOTS = 10  # Of a timed run.


def main(asked: argparse.Namespace) -> None:
    import jax
    import rejax

    from benchmarks.rejax_settings import SETTINGS

    settings = SETTINGS[asked.env][asked.algorithm]
    settings |= {"eval_freq": asked.eval_freq or settings["eval_freq"]}
    algorithm = getattr(rejax, asked.algorithm).create(**settings)
    iterations = math.ceil(algorithm.eval_freq / algorithm.num_envs / settings.get("num_steps", 1))

    def strong(state: Any) -> Any:
        """Or weak types would make it compile twice."""
        return jax.tree.map(lambda x: jax.numpy.asarray(x, jax.numpy.result_type(x)), state)

    @jax.jit
    def train(state: Any) -> Any:
        return strong(
            jax.lax.fori_loop(0, iterations, lambda _, x: algorithm.train_iteration(x), state)
        )

    evaluate = jax.jit(lambda x: algorithm.eval_callback(algorithm, x, x.rng)[1].mean())
    state = jax.jit(lambda key: strong(algorithm.init_state(key)))(jax.random.PRNGKey(asked.seed))

    def report(state: Any, seconds: float) -> float:
        line = {"step": int(state.global_step), "wall_s": seconds, "return": float(evaluate(state))}
        print(json.dumps(line), flush=True)
        return line["return"]

    if asked.seconds:  # The policies are scored after the clock has stopped.
        kept = []
        for part in range(1, SNAPSHOTS + 1):
            while _seconds() < asked.seconds * part / SNAPSHOTS:
                state = jax.block_until_ready(train(state))
            slim = state.replace(replay_buffer=None) if asked.algorithm == "SAC" else state
            kept.append((slim, _seconds()))
        for snapshot in kept:
            report(*snapshot)
    else:
        while int(state.global_step) < algorithm.total_timesteps:
            state = jax.block_until_ready(train(state))
            if report(state, _seconds()) >= asked.threshold:
                break
    os._exit(0)  # It is not charged for shutting down.


def _seconds() -> float:
    return round(time.monotonic() - LAUNCHED, 2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithm")
    parser.add_argument("env")
    parser.add_argument("seed", type=int)
    parser.add_argument("--threshold", type=float, default=math.inf)
    parser.add_argument("--seconds", type=float)
    parser.add_argument("--eval-freq", type=int)
    main(parser.parse_args())
