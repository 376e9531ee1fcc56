"""PPO's steps/s beside SBX's on a Gymnasium task, turn and turn about.

python -m benchmarks.versus_sbx [--seeds 0 1 ...]

SBX is installed from PyPI into `.venv-sbx`, with PyTorch. Every process has a cold cache.
"""

import argparse
import json
import tempfile
from importlib import metadata
from typing import Any

from benchmarks.measure import ROOT, SEEDS, peer_python, save, timed, train

PEER = ["sbx-rl==0.28.0", "psutil", f"gymnasium[box2d]=={metadata.version('gymnasium')}"]
ROLLOUT, STEPS = 16 * 1024, 10 * 16 * 1024
AS_SBX = (  # The settings in sbx_runs.py, and SBX's default network.
    "num_envs=16 system.rollout_length=1024 system.minibatches=256 system.epochs=4"
    " system.learning_rate=3e-4 system.anneal=false system.gamma=0.999 system.gae_lambda=0.98"
    " system.entropy_weight=0.01 system.max_grad_norm=0.5 network=separate network.torso=[64,64]"
    " network.critic_head=[] network.activation=tanh network.layer_norm=false"
)


def run_sbx(python: str, patience: float, *words: object) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as cache:
        command = [python, str(ROOT / "benchmarks/sbx_runs.py"), *map(str, words)]
        printed, cost = timed(command, cache, patience)
    return (json.loads(printed.splitlines()[-1]) if printed else {"reached": False}) | cost


def run_ppo(seed: int) -> dict[str, Any]:
    """As for SBX, the rate leaves out the first iteration."""
    words = ["env=gymnasium/LunarLander-v3", f"seed={seed}", f"total_steps={STEPS}"]
    words += [*AS_SBX.split(), f"log.every_steps={ROLLOUT}", "eval.every_steps=0"]
    with tempfile.TemporaryDirectory() as run, tempfile.TemporaryDirectory() as cache:
        lines, cost = train("ppo", run, cache, *words, "eval.episodes=1")
    first, *rest = (line for line in lines if "train/steps_per_s" in line)
    waits = {
        f"{who}_wait_s": round(sum(line[f"time/{who}_wait_s"] for line in rest), 2)
        for who in ("actor", "learner")
    }
    rate = (rest[-1]["step"] - first["step"]) / (rest[-1]["wall_s"] - first["wall_s"])
    return {"steps_per_s": round(rate), **waits, **cost}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS[:3])
    options, python, runs = parser.parse_args(), peer_python("sbx", PEER), []

    def note(system: str, seed: int, result: dict[str, Any]) -> None:
        runs.append({"system": system, "seed": seed, **result})
        print(runs[-1], flush=True)

    for seed in options.seeds:
        note("SBX PPO", seed, run_sbx(python, 600, "ppo", "LunarLander-v3", seed, STEPS))
        note("PPO", seed, run_ppo(seed))
    save("versus_sbx", runs, peer=PEER)


if __name__ == "__main__":
    main()
