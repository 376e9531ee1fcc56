"""Learning from recorded episodes: offline, mixed in, and at ten times the size.

python -m benchmarks.datasets [offline] [mixed] [size]
"""

import os
import statistics
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

from benchmarks.measure import save, timed, to_threshold, train

SEEDS = [0, 1, 2]
PENDULUM, LANDER = "gymnax/pendulum", "gymnasium/LunarLanderContinuous-v3"


def recorded(scratch: str, env: str, episodes: int, *words: str) -> str:
    """The key for a dataset of the best checkpoint of a run of MPO."""
    name = env.partition("/")[2].lower().partition("-")[0]
    train("mpo", teacher := f"{scratch}/{name}", scratch, f"env={env}", "seed=50", *words)
    asked = [
        f"dataset={name}/good-v{episodes}",
        f"episodes={episodes}",
        "seed=77",
        "checkpoint=best",
    ]
    printed, _ = timed([sys.executable, "-m", "stoix_like", "record", teacher, *asked], scratch)
    print(printed)
    return asked[0]


def learnt(scratch: str, *words: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as run:
        lines, cost = train("mpo", run, scratch, *words)
    training = [line for line in lines if "time/loader_wait_s" in line]
    steps = (
        b["step"] - a["step"] for a, b in zip([{"step": 0}, *training], training, strict=False)
    )
    busy = sum(
        count / line["train/steps_per_s"] for count, line in zip(steps, training, strict=True)
    )
    return {
        **{"settings": " ".join(words), "return": lines[-1]["eval/return"], **cost},
        "steps_per_s": statistics.median(line["train/steps_per_s"] for line in training),
        "share_spent_waiting": round(sum(x["time/loader_wait_s"] for x in training) / busy, 4),
    }


def offline(scratch: str) -> Iterator[dict[str, Any]]:
    words = [f"env={PENDULUM}", recorded(scratch, PENDULUM, 50), "dataset.offline=true"]
    for seed in SEEDS:
        yield learnt(scratch, *words, f"seed={seed}", "eval.episodes=100")


def mixed(scratch: str) -> Iterator[dict[str, Any]]:
    dataset, often = recorded(scratch, LANDER, 50, "total_steps=50000"), "eval.every_steps=2500"
    for seed in SEEDS:
        for words in ([], [dataset]):
            result = to_threshold("mpo", LANDER, seed, scratch, often, *words)
            yield {"settings": " ".join([f"seed={seed}", *words]), **result}
    yield learnt(scratch, f"env={LANDER}", dataset, "total_steps=20000", often)


def size(scratch: str) -> Iterator[dict[str, Any]]:
    """400,000 and 4 million steps, under a bound that both are past."""
    words = [f"env={PENDULUM}", "dataset.offline=true", "dataset.memory_mb=8"]
    datasets = [recorded(scratch, PENDULUM, episodes) for episodes in (2000, 20_000)]
    learnt(scratch, *words, datasets[0], "total_steps=1")  # Warms the cache.
    for dataset in datasets * 2:
        yield learnt(scratch, *words, dataset)


def main() -> None:
    for table in (x for x in (offline, mixed, size) if x.__name__ in sys.argv or not sys.argv[1:]):
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["MINARI_DATASETS_PATH"] = f"{scratch}/minari"
            runs = list(table(scratch))
        save(f"datasets_{table.__name__}", runs)
        print(*runs, sep="\n")


if __name__ == "__main__":
    main()
