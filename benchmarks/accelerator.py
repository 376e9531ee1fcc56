"""What to measure on a GPU or a TPU, the most important part first, in under 20 minutes.

python -m benchmarks.accelerator [--parts learning exactness throughput ant] [--rejax PYTHON]

Each part saves its results in benchmarks/results/accelerator/ as it ends.
"""

import argparse
import concurrent.futures
import itertools
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from typing import Any

from benchmarks import exactness, measure, throughput
from benchmarks.turns import race
from stoix_like.config import catalogue, layers
from stoix_like.platform import compilation

Runs = list[dict[str, Any]]

TASKS = ("gymnax/cartpole", "gymnax/pendulum", "brax/inverted_pendulum")
SIZES = [4**power for power in range(4, 9)]
ROUNDS = 3
# The networks and the batches of Brax's PPO, which takes 80 steps of each environment at a time.
AS_BRAX = (
    "ppo env=brax/ant network.shared=false network.torso=[] network.activation=silu"
    " network.action_head=[32,32,32,32] network.critic_head=[256,256,256,256,256]"
    " system.rollout_length=80 system.epochs=4 system.minibatches=32"
)
BRAX = [sys.executable, "-m", "benchmarks.brax_ppo"]
OVERLAP = " ".join(f"--{name}={value}" for name, value in compilation.OVERLAP.items())
PATIENCE = 180


def at_once(job: Callable, cases: Iterable[tuple]) -> Runs:
    """The processes share the device, so their seconds say little."""

    def attempt(case: tuple) -> dict[str, Any]:
        try:
            return job(*case)
        except SystemExit as failure:
            return {"failed": str(failure)}

    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(attempt, cases))


def learning() -> Runs:
    """Each system's preset trains until it reaches the task's threshold."""

    def trained(system: str, env: str) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as cache:
            return {"system": system, "env": env, **measure.to_threshold(system, env, 0, cache)}

    return at_once(trained, itertools.product(measure.SYSTEMS, TASKS))


def rates(rejax: str) -> Runs:
    """Steps per second beside Rejax on CartPole, and beside Brax's PPO on its ant."""
    table: throughput.Table = {}
    for size, system in itertools.product(SIZES, ("vmpo", "ppo")):
        pair = throughput.beside_rejax(rejax, throughput.LARGE | {"num_envs": size}, 1, system)
        (our_name, ours), (their_name, theirs) = pair.items()
        table |= {our_name: [*ours, "overlap_kernels=true"], their_name: theirs}
        table[f"{their_name}, overlapping too"] = ["env", f"XLA_FLAGS={OVERLAP}", *theirs]
    for size in SIZES[::2]:
        table[f"ant, {size} environments: ppo"] = throughput.ours(f"{AS_BRAX} num_envs={size}")
        table[f"ant, {size} environments: Brax"] = [*BRAX, "rate", str(size)]
    return [{"name": name, **facts} for name, facts in race(table, ROUNDS).items()]


def ant() -> Runs:
    """From a cold launch to a good ant, one process at a time, all evaluating equally often."""
    runs, goal = [], measure.THRESHOLDS["brax/ant"]
    for system in ("vmpo", "ppo"):
        with tempfile.TemporaryDirectory() as cache:
            result = measure.to_threshold(system, "brax/ant", 0, cache, measure.EPISODES)
        runs.append({"system": system, **result})
    given = {"env": "brax/ant", "preset": "accelerator"}
    every = layers.resolve_settings(catalogue.find_system("vmpo"), given).eval.every_steps
    with tempfile.TemporaryDirectory() as cache:
        printed, cost = measure.timed(
            [*BRAX, "return", *map(str, (goal, 0, every))], cache, PATIENCE
        )
    curve = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
    last = {"step": curve[-1]["step"], "return": curve[-1]["return"]}
    return [*runs, {"system": "Brax's PPO", "reached": last["return"] >= goal, **last, **cost}]


def main() -> None:
    parts: dict[str, Callable[[], Runs]] = {
        "learning": learning,
        "exactness": lambda: at_once(exactness.compare, exactness.CASES),
        "throughput": lambda: rates(asked.rejax or measure.rejax_python()),
        "ant": ant,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rejax", help="An interpreter that has it. Default: .venv-rejax.")
    asked = parser.parse_args()
    if measure.device() == "cpu":
        parser.error("JAX finds no accelerator here. See docs/accelerators.md.")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Several processes share a GPU.
    for name in asked.parts:
        began, runs = time.monotonic(), parts[name]()
        measure.save(name, runs, seconds=round(time.monotonic() - began))
        head = list(dict.fromkeys(key for run in runs for key in run if key != "rates"))
        measure.show(head, *([run.get(key, "") for key in head] for run in runs))


if __name__ == "__main__":
    main()
