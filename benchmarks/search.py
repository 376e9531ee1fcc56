"""What search is worth on Breakout-MinAtar: MPO, SPO's bare network, and SPO with search.

python -m benchmarks.search

Each last checkpoint plays 100 greedy episodes that its run has not seen.
"""

import json
import statistics
import sys
import tempfile
from typing import Any

from benchmarks.measure import SEEDS, save, timed, train

SETTINGS = ["env=gymnax/Breakout-MinAtar", "total_steps=5e5", "eval.every_steps=0"]
SEARCHES = {"mpo": [False], "spo": [False, True]}


def main() -> None:
    runs: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory() as cache:
        for system, seed in ((system, seed) for system in SEARCHES for seed in SEEDS[:3]):
            with tempfile.TemporaryDirectory() as run:
                _, cost = train(system, run, cache, *SETTINGS, f"seed={seed}")
                for search in SEARCHES[system]:
                    words = [run, "episodes=100", "seed=1000", f"search={search}", "json=true"]
                    printed, _ = timed(
                        [sys.executable, "-m", "stoix_like", "evaluate", *words], cache
                    )
                    score = json.loads(printed)["mean_return"]
                    runs.append(
                        {"system": system, "search": search, "seed": seed, "return": score, **cost}
                    )
                    print(runs[-1], flush=True)
    save("search", runs, settings=SETTINGS)
    for kind in dict.fromkeys((run["system"], run["search"]) for run in runs):
        scores = [run["return"] for run in runs if (run["system"], run["search"]) == kind]
        print(f"{kind[0]}, search={kind[1]}: {statistics.mean(scores):.1f}")


if __name__ == "__main__":
    main()
