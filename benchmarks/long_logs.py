"""The memory that a resume and a report need, by the length of metrics.jsonl.

python -m benchmarks.long_logs
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import measure

STEPS = 1_003_520  # Enough for each line to have a step of its own.
WORDS = ["env=gymnax/cartpole", "num_envs=256", "system.epochs=1", "eval.every_steps=0"]


def with_lines(count: int, cache: str) -> dict[str, Any]:
    """A real run's training and evaluation lines are repeated until there are `count`."""
    with tempfile.TemporaryDirectory() as folder:
        run = f"{folder}/run"
        lines, _ = measure.train("ppo", run, cache, *WORDS, f"total_steps={STEPS}")
        with Path(run, "metrics.jsonl").open("w") as file:
            for number in range(count - len(lines)):
                print(json.dumps(lines[number % len(lines)] | {"step": number + 1}), file=file)
            print(*map(json.dumps, lines), sep="\n", file=file)
        resume = ["systems.ppo", f"run_dir={run}", f"total_steps={STEPS + 10_000}"]
        report = ["stoix_like", "report", run, f"out={folder}/report"]
        costs = [measure.timed([sys.executable, "-m", *x], cache)[1] for x in (resume, report)]
    return {"lines": count, "resume": costs[0], "report": costs[1]}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as programs:
        results = [with_lines(count, programs) for count in (10**5, 10**6)]
    print(*results, sep="\n")
    measure.save("long_logs", results)
