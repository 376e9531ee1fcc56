"""Seconds from launch to the threshold, beside Rejax, turn and turn about.

python -m benchmarks.versus_rejax [--envs gymnax/cartpole ...] [--seeds 0 1 ...] [--seldom]

Rejax is installed from PyPI into `.venv-rejax`, since it needs an older gymnax than ours.
Its published settings evaluate far more often than ours, a handicap that `--seldom` removes.
"""

import argparse
import functools
import itertools
import json
import tempfile
from collections.abc import Callable
from typing import Any

from benchmarks import measure
from benchmarks.measure import CLASSIC, EPISODES, REJAX, SEEDS, THRESHOLDS
from benchmarks.rejax_settings import SETTINGS
from stoix_like.config import catalogue, layers

Entrant = Callable[[str, int, str], dict[str, Any]]
CACHES = ("cold", "warm")


def as_seldom_as_ours(algorithm: str, env: str) -> int:
    """Steps between evaluations. SAC needs far fewer steps, so it gets as many evaluations."""
    ours = layers.resolve_settings(catalogue.find_system("vmpo"), {"env": env, "preset": "cpu"})
    share = SETTINGS[env]["SAC"]["total_timesteps"] / ours.total_steps if algorithm == "SAC" else 1
    return round(ours.eval.every_steps * share)


def rejax(
    python: str, seldom: bool, algorithm: str, env: str, seed: int, cache: str
) -> dict[str, Any]:
    words = f"-m benchmarks.rejax_runs {algorithm} {env} {seed} --threshold {THRESHOLDS[env]}"
    words += f" --eval-freq {as_seldom_as_ours(algorithm, env)}" * seldom
    printed, cost = measure.timed([python, *words.split()], cache)
    last = json.loads(printed.splitlines()[-1])
    reached = last["return"] >= THRESHOLDS[env]
    return {"reached": reached, "step": last["step"], "return": last["return"], **cost}


def vmpo(greedy: bool, env: str, seed: int, cache: str) -> dict[str, Any]:
    return measure.to_threshold("vmpo", env, seed, cache, EPISODES, f"eval.greedy={greedy}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", nargs="+", choices=CLASSIC, default=CLASSIC)
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    parser.add_argument("--seldom", action="store_true")
    asked, python = parser.parse_args(), measure.rejax_python()
    entrants: dict[str, Entrant] = {
        "Rejax PPO": functools.partial(rejax, python, asked.seldom, "PPO"),
        "V-MPO": functools.partial(vmpo, True),
        "Rejax SAC": functools.partial(rejax, python, asked.seldom, "SAC"),
        "V-MPO, sampling": functools.partial(vmpo, False),  # As Rejax's evaluations do.
    }
    runs = []
    for env, seed, name in itertools.product(asked.envs, asked.seeds, entrants):
        with tempfile.TemporaryDirectory() as cache:
            result = entrants[name](env, seed, cache)
            # A miss would be one again, step for step.
            results = (result, entrants[name](env, seed, cache) if result["reached"] else result)
        for state, result in zip(CACHES, results, strict=True):
            runs.append({"env": env, "system": name, "cache": state, "seed": seed, **result})
            print(runs[-1], flush=True)
    measure.save("versus_rejax" + "_seldom" * asked.seldom, runs, peer=REJAX)

    rows = []
    for env, name in itertools.product(asked.envs, entrants):
        cold, warm = (measure.matching(runs, env=env, system=name, cache=x) for x in CACHES)
        seconds = [f"{measure.median_seconds(group):.1f}" for group in (cold, warm)]
        reached = f"{sum(run['reached'] for run in cold)} of {len(cold)}"
        rows.append((env, name, reached, *seconds, max(run["peak_memory_mb"] for run in cold)))
    measure.show(("Task", "System", "Reached", "Cold", "Warm", "Peak MB"), *rows)


if __name__ == "__main__":
    main()
