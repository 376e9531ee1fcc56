"""SBX's side of the benchmarks. It runs in an environment of its own, and prints JSON.

python sbx_runs.py ppo ENV SEED STEPS
python sbx_runs.py SAC|TQC|CrossQ ENV SEED SECONDS
"""

import functools
import json
import sys
import time
from typing import Any

import psutil
import sbx
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy


class Clock(BaseCallback):
    def __init__(self) -> None:
        super().__init__()
        self.marks: list[tuple[int, float]] = []

    def _on_rollout_start(self) -> None:
        self.marks.append((self.num_timesteps, time.monotonic()))

    def _on_step(self) -> bool:
        return True


def ppo(env: str, seed: int, steps: int) -> dict[str, Any]:
    """Its rate leaves out the first iteration, in which it compiles."""
    settings = {"n_steps": 1024, "batch_size": 64, "n_epochs": 4, "learning_rate": 3e-4}
    settings |= {"gamma": 0.999, "gae_lambda": 0.98, "ent_coef": 0.01}
    model, clock = sbx.PPO("MlpPolicy", make_vec_env(env, 16, seed), seed=seed, **settings), Clock()
    model.learn(steps, clock)
    step, began = clock.marks[1]
    return {"steps_per_s": round((model.num_timesteps - step) / (time.monotonic() - began))}


def for_seconds(name: str, env: str, seed: int, seconds: int) -> dict[str, Any]:
    """With SBX's defaults, and the 10,000 random steps that RL Zoo gives these tasks."""
    model = getattr(sbx, name)("MlpPolicy", env, seed=seed, learning_starts=10_000)
    deadline = psutil.Process().create_time() + seconds
    model.learn(10**9, lambda *_: time.time() < deadline)
    score, _ = evaluate_policy(model, make_vec_env(env, 10, seed + 1000), n_eval_episodes=10)
    return {"step": model.num_timesteps, "return": score}


if __name__ == "__main__":
    name, env, seed, steps = sys.argv[1:]
    run: Any = ppo if name == "ppo" else functools.partial(for_seconds, name)
    print(json.dumps(run(env, int(seed), int(steps))))
