"""Steps and seconds that MPO's presets take to each threshold, from launch with a cold cache.

python -m benchmarks.thresholds [--envs gymnax/cartpole ...] [--seeds 0 1 ...]
"""

import argparse
import tempfile

from benchmarks.measure import SEEDS, THRESHOLDS, run_mpo, save


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", nargs="+", choices=THRESHOLDS, default=list(THRESHOLDS))
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    options = parser.parse_args()
    for env in options.envs:
        runs = []
        for seed in options.seeds:
            with tempfile.TemporaryDirectory() as cache:
                runs.append({"seed": seed, **run_mpo(env, seed, cache)})
            print(env, runs[-1], flush=True)
        save(f"threshold_{env.partition('/')[2]}", runs, env=env, threshold=THRESHOLDS[env])


if __name__ == "__main__":
    main()
