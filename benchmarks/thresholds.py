"""Steps and seconds from launch that each system's presets take to each threshold.

python -m benchmarks.thresholds [--systems mpo ...] [--envs brax/hopper ...] [--seeds 0 1 ...]

The first seed of each system and task has a cold compilation cache, and warms it for the rest.
"""

import argparse
import itertools
import tempfile

from benchmarks.measure import SEEDS, SYSTEMS, THRESHOLDS, save, to_threshold


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    parser.add_argument("--envs", nargs="+", choices=THRESHOLDS, default=["brax/inverted_pendulum"])
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    parser.add_argument("--network", help="such as gru; by default the preset's")
    parser.add_argument("--preset", help="such as quick")
    options = parser.parse_args()
    keys = {key: x for key in ("network", "preset") if (x := getattr(options, key))}
    for system, env in itertools.product(options.systems, options.envs):
        runs = []
        with tempfile.TemporaryDirectory() as cache:
            for seed in options.seeds:
                result = to_threshold(system, env, seed, cache, *map("=".join, keys.items()))
                runs.append({"seed": seed, **result})
                print(system, env, runs[-1], flush=True)
        name = "_".join(["threshold", system, env.partition("/")[2], *keys.values()])
        save(name, runs, system=system, env=env, threshold=THRESHOLDS[env])


if __name__ == "__main__":
    main()
