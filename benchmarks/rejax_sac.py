"""Trains Rejax's SAC until an evaluation reaches a threshold. Run by `versus_rejax`.

python benchmarks/rejax_sac.py ENV SEED THRESHOLD
"""

import json
import os
import sys
from typing import Any, NoReturn

import jax
from rejax import SAC

# The values that Rejax's repository publishes for these tasks, in configs/gymnax/.
SETTINGS: dict[str, dict[str, Any]] = {
    "gymnax/cartpole": {
        "env": "CartPole-v1",
        "agent_kwargs": {"activation": "tanh"},
        "total_timesteps": 50_000,
        "eval_freq": 500,
        "num_envs": 5,
        "num_epochs": 2,
        "fill_buffer": 1000,
        "learning_rate": 1e-3,
        "polyak": 0.95,
        "target_entropy_ratio": 0.7,
    },
    "gymnax/pendulum": {
        "env": "Pendulum-v1",
        "agent_kwargs": {"activation": "swish"},
        "total_timesteps": 10_000,
        "eval_freq": 100,
        "num_envs": 1,
        "num_epochs": 1,
        "fill_buffer": 256,
        "learning_rate": 1e-2,
        "polyak": 0.98,
        "target_entropy_ratio": None,
        "normalize_observations": True,
    },
}


def main(env: str, seed: int, threshold: float) -> None:
    sac = SAC.create(**SETTINGS[env], buffer_size=10_000, batch_size=256, gamma=0.99)
    evaluate = sac.eval_callback

    def leave(step: Any, score: Any) -> NoReturn:
        """Rejax trains in one call, so the only way to stop it is to end the process."""
        result = {"reached": bool(score >= threshold), "step": int(step), "return": float(score)}
        print(json.dumps(result), flush=True)
        os._exit(0)

    def evaluate_and_check(algorithm: Any, state: Any, key: Any) -> jax.Array:
        score = evaluate(algorithm, state, key)[1].mean()
        report = lambda: jax.debug.callback(leave, state.global_step, score)  # noqa: E731
        jax.lax.cond(score >= threshold, report, lambda: None)
        return score

    # Without the evaluation at step 0 it has one copy less of the evaluator to compile.
    sac = sac.replace(eval_callback=evaluate_and_check, skip_initial_evaluation=True)
    state, scores = jax.jit(sac.train)(jax.random.PRNGKey(seed))
    leave(state.global_step, scores[-1])


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]))
