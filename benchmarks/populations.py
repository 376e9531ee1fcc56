"""16 seeds of V-MPO on CartPole: in one program, and in 16. Launch to exit, with warm caches.

python -m benchmarks.populations
"""

import tempfile
from typing import Any

from benchmarks.measure import save, train

SEEDS = 16


def main() -> None:
    runs: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory() as cache:

        def run(*words: str) -> dict[str, Any]:
            with tempfile.TemporaryDirectory() as folder:
                lines, cost = train("vmpo", folder, cache, "env=gymnax/cartpole", *words)
            last = [x for x in lines if "eval/return" in x and x["step"] == lines[-1]["step"]]
            return {
                "settings": " ".join(words),
                "returns": [x["eval/return"] for x in last],
                **cost,
            }

        for count in (1, SEEDS):
            run(f"num_seeds={count}", "total_steps=1")
        for seed in range(SEEDS):
            runs += [run(f"seed={seed}")] + ([run(f"num_seeds={SEEDS}")] if seed % 5 == 2 else [])
    save("populations", runs)
    together = sorted(x["seconds"] for x in runs if x["returns"][1:])[1]
    apart = sum(x["seconds"] for x in runs if not x["returns"][1:])
    print(
        f"Together {together:.1f} s (the median of 3), apart {apart:.1f} s: {together / apart:.2f}"
    )


if __name__ == "__main__":
    main()
