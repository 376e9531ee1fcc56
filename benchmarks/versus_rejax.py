"""Seconds from launch to the threshold: MPO beside Rejax's SAC, turn and turn about.

python -m benchmarks.versus_rejax [--seeds 0 1 ...]

Rejax is installed from PyPI into `.venv-rejax`, since it needs an older gymnax than ours.
"""

import argparse
import json
import math
import statistics
import tempfile
from typing import Any

from benchmarks.measure import (
    REJAX,
    ROOT,
    SEEDS,
    THRESHOLDS,
    peer_python,
    save,
    timed,
    to_threshold,
)

ENVS = ["gymnax/cartpole", "gymnax/pendulum"]
EPISODES = "eval.episodes=128"  # As many as Rejax's evaluations have.


def run_rejax(python: str, env: str, seed: int, cache: str) -> dict[str, Any]:
    script = str(ROOT / "benchmarks/rejax_sac.py")
    printed, cost = timed([python, script, env, str(seed), str(THRESHOLDS[env])], cache)
    return {**(json.loads(printed) if printed else {"reached": False}), **cost}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    seeds, python, runs = parser.parse_args().seeds, peer_python("rejax", REJAX), []
    for env in ENVS:
        for seed in seeds:
            with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
                results = {
                    "Rejax SAC, cold": run_rejax(python, env, seed, theirs),
                    "MPO, cold": to_threshold("mpo", env, seed, ours, EPISODES),
                    "MPO, warm": to_threshold("mpo", env, seed, ours, EPISODES),
                }
            for name, result in results.items():
                runs.append({"env": env, "system": name, "seed": seed, **result})
                print(runs[-1], flush=True)
    save("versus_rejax", runs, peer=REJAX)

    print("\n| Task | System | Reached | Median seconds | Peak MB |\n|---|---|---|---|---|")
    for env, name in dict.fromkeys((run["env"], run["system"]) for run in runs):
        group = [run for run in runs if (run["env"], run["system"]) == (env, name)]
        median = statistics.median(run["seconds"] if run["reached"] else math.inf for run in group)
        reached = f"{sum(run['reached'] for run in group)} of {len(group)}"
        peak = max(run["peak_memory_mb"] for run in group)
        print(f"| {env} | {name} | {reached} | {median:.1f} | {peak} |")


if __name__ == "__main__":
    main()
