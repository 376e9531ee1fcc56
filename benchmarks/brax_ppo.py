"""Brax's own PPO on its ant, with the settings of Brax's training notebook. Run by `accelerator`.

python -m benchmarks.brax_ppo rate ENVIRONMENTS
python -m benchmarks.brax_ppo return THRESHOLD SEED STEPS_BETWEEN_EVALUATIONS

The first takes turns in a race for throughput. The second prints a line for each evaluation.
"""

import json
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from benchmarks.turns import compete

LAUNCHED = time.monotonic()
PUBLISHED: dict[str, Any] = {
    "num_timesteps": 50_000_000,
    "num_envs": 4096,
    "batch_size": 2048,
    "unroll_length": 5,
    "num_minibatches": 32,
    "num_updates_per_batch": 4,
    "episode_length": 1000,
    "discounting": 0.97,
    "learning_rate": 3e-4,
    "entropy_cost": 1e-2,
    "reward_scaling": 10,
    "normalize_observations": True,
}


def train(report: Callable[[int, dict], None], **changes: Any) -> None:
    import jax
    from brax import envs
    from brax.training.agents.ppo import train as ppo

    # JAX has dropped the function with which Brax 0.14 copies its state. It gets one device.
    vars(jax)["device_put_replicated"] = lambda tree, _: jax.tree.map(
        lambda x: jax.numpy.asarray(x)[None], tree
    )
    ant = envs.get_environment("ant", backend="spring")
    ppo.train(ant, progress_fn=report, max_devices_per_host=1, **PUBLISHED | changes)


def rate(num_envs: int) -> None:
    """Its batch grows with the environments, and it pauses between its epochs."""
    steps = num_envs // 2 * PUBLISHED["unroll_length"] * PUBLISHED["num_minibatches"]
    asked, done = threading.Semaphore(0), queue.SimpleQueue[int]()

    def pause(step: int, metrics: dict) -> None:
        done.put(steps)
        asked.acquire()

    def work() -> float:
        asked.release()
        return done.get()

    def learn() -> None:
        sizes = {"num_envs": num_envs, "batch_size": num_envs // 2, "num_timesteps": 1000 * steps}
        try:
            train(pause, **sizes, num_evals=1001, run_evals=False)
        finally:
            os._exit(1)

    threading.Thread(target=learn, daemon=True).start()
    done.get()
    work()  # Its second epoch compiles again.
    compete(work)


def until(threshold: int, seed: int, every_steps: int) -> None:
    def report(step: int, metrics: dict) -> None:
        seconds, score = time.monotonic() - LAUNCHED, float(metrics["eval/episode_reward"])
        print(json.dumps({"step": step, "wall_s": round(seconds, 2), "return": score}), flush=True)
        if score >= threshold:
            os._exit(0)  # It is not charged for shutting down.

    evaluations = 1 + round(PUBLISHED["num_timesteps"] / every_steps)
    train(report, seed=seed, num_evals=evaluations, deterministic_eval=True)


if __name__ == "__main__":
    run: Any = {"rate": rate, "return": until}[sys.argv[1]]
    run(*map(int, sys.argv[2:]))
    os._exit(0)
