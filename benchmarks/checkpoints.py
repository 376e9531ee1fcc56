"""What saving, restoring and evaluating cost, by the size of the replay buffer.

python -m benchmarks.checkpoints
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import measure

STEP_BYTES, ROLLOUT = 58, 8192  # Of CartPole, in replay and with 1,024 environments.
FIVE_MINUTES = 5_800_000  # Steps of Breakout, on the machine of docs/benchmarks.md.


def facts(run: str) -> dict[str, Any]:
    return json.loads(Path(run, "run.json").read_text())


def overhead(cache: str) -> dict[str, Any]:
    """`saving_seconds` is how long training stood still for saves."""
    with tempfile.TemporaryDirectory() as run:
        words = ["env=gymnax/Breakout-MinAtar", f"total_steps={FIVE_MINUTES}"]
        _, cost = measure.train("mpo", run, cache, *words)
        return {"case": "defaults", **cost, "saving_seconds": facts(run)["saving_seconds"]}


def by_size(megabytes: int, cache: str) -> dict[str, Any]:
    """The buffer is filled before the only save, with real numbers, which hardly compress."""
    size = megabytes * 10**6 // STEP_BYTES // ROLLOUT * ROLLOUT
    words = ["env=gymnax/cartpole", f"system.buffer_size={size}", f"system.warmup_steps={size}"]
    words += ["num_envs=1024", "eval.every_steps=0", "checkpoint.every_seconds=0"]
    with tempfile.TemporaryDirectory() as run:
        _, saving = measure.train("mpo", run, cache, *words, f"total_steps={size}")
        save_seconds = facts(run)["saving_seconds"]
        on_disk = sum(file.stat().st_size for file in Path(run, "checkpoints").rglob("*"))
        _, resuming = measure.train("mpo", run, cache, *words, f"total_steps={size + ROLLOUT}")
        tool = [sys.executable, "-m", "stoix_like"]
        state = json.loads(measure.timed([*tool, "inspect", run, "json=true"], cache)[0])["bytes"]
        _, evaluating = [measure.timed([*tool, "evaluate", run], cache) for _ in range(2)][-1]
        return {
            "case": f"{megabytes} MB",
            "state_mb": round(state / 1e6),
            "on_disk_mb": round(on_disk / 1e6, 1),
            "save_seconds": save_seconds,
            "save_peak_mb": saving["peak_memory_mb"],
            "restore_seconds": facts(run)["restore_seconds"],
            "resume_peak_mb": resuming["peak_memory_mb"],
            "evaluate_seconds": evaluating["seconds"],
            "evaluate_peak_mb": evaluating["peak_memory_mb"],
        }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        results = [by_size(100, folder), by_size(1000, folder), overhead(folder)]
    print(*results, sep="\n")
    measure.save("checkpoints", results)
