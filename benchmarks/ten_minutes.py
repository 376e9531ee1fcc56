"""The return on Brax after ten minutes from a cold launch, beside Rejax's tuned PPO and SAC.

python -m benchmarks.ten_minutes [--systems mpo vmpo PPO SAC] [--envs brax/ant ...]

Names in capitals are Rejax's, which run once. Each process has a core to itself.
"""

import argparse
import functools
import itertools
import json
import statistics
import tempfile
from typing import Any

from benchmarks import measure
from benchmarks.measure import REJAX, SEEDS, evaluations, final_return, timed

ENVS, PEERS = ["brax/hopper", "brax/ant"], ["PPO", "SAC"]
SECONDS = 600


def ours(system: str, env: str, seed: int) -> dict[str, Any]:
    """SIGTERM ends a run that is not yet finished, and it saves."""
    with tempfile.TemporaryDirectory() as run, tempfile.TemporaryDirectory() as cache:
        lines, cost = measure.train(system, run, cache, f"env={env}", f"seed={seed}")
        scores = {
            "greedy": final_return(run, cache),
            "sampled": final_return(run, cache, "greedy=false"),
        }
    return {"seed": seed, **scores, **cost, "curve": evaluations(lines)}


def theirs(python: str, algorithm: str, env: str, seed: int) -> dict[str, Any]:
    words = f"-m benchmarks.rejax_runs {algorithm} {env} {seed} --seconds {SECONDS}".split()
    with tempfile.TemporaryDirectory() as cache:
        printed, cost = timed([python, *words], cache, patience=3 * SECONDS)
    lines = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
    curve = [[x["step"], x["wall_s"], round(x["return"], 2)] for x in lines]
    return {"seed": seed, "sampled": curve[-1][2], **cost, "curve": curve}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--systems", nargs="+", default=["vmpo", *PEERS])
    parser.add_argument("--envs", nargs="+", choices=ENVS, default=ENVS)
    asked = parser.parse_args()
    peer = functools.partial(theirs, measure.rejax_python() if {*asked.systems} & {*PEERS} else "")
    entries = [
        (system, env, seed)
        for env, system in itertools.product(asked.envs, asked.systems)
        for seed in SEEDS[: 1 if system in PEERS else 3]
    ]
    results = measure.one_on_each_core(
        functools.partial(peer if entry[0] in PEERS else ours, *entry) for entry in entries
    )
    rows = []
    for (system, env), pairs in itertools.groupby(
        zip(entries, results, strict=True), lambda x: x[0][:2]
    ):
        runs = [run for _, run in pairs]
        name = f"rejax_{system.lower()}" if system in PEERS else system
        facts = {"peer": REJAX} if system in PEERS else {}
        measure.save(f"ten_minutes_{env.partition('/')[2]}_{name}", runs, **facts)
        rows.append((env, name, f"{statistics.mean(run['sampled'] for run in runs):,.0f}"))
    measure.show(("Task", "System", "Return, sampling actions"), *rows)


if __name__ == "__main__":
    main()
