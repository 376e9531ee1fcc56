"""Kills runs at random moments, and compares how they end with runs that were never killed.

python -m benchmarks.crashes
"""

import functools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from benchmarks import measure
from stoix_like.storage import trees

CASES = [
    ("mpo", "gymnax/cartpole", 80_000, 9),
    ("spo", "gymnax/cartpole", 120_000, 10),
    ("vmpo", "gymnax/pendulum", 2_000_000, 11),
    ("ppo", "gymnax/acrobot", 1_500_000, 7),
    ("mpo", "dmc/cartpole-balance", 4000, 3),
    ("mpo", "gymnasium/LunarLander-v3", 30_000, 5),
    ("ppo", "gymnasium/CartPole-v1", 200_000, 5),
]
SEEDS = range(4)


def launch(command: Sequence[str], run: Path) -> subprocess.Popen:
    paths = {"PYTHONPATH": str(measure.ROOT)}
    words = [sys.executable, "-m", *command, f"run_dir={run}"]
    return subprocess.Popen(words, env=os.environ | paths, stdout=subprocess.DEVNULL)


def kill_repeatedly(
    command: Sequence[str], run: Path, steps: int, moments: Sequence[str], chance: random.Random
) -> list[dict[str, Any]]:
    """One SIGKILL for each moment: "starting", "saving" or "training"."""
    kills = []
    targets = sorted(chance.uniform(0.05, 0.6) * steps for _ in moments)
    for moment, target in zip(moments, targets, strict=True):
        process = launch(command, run)
        try:
            _await(moment, process, run, target, chance)
        finally:
            process.kill()
        if process.wait() != -9:
            raise RuntimeError(f"{run} ended by itself, with status {process.returncode}.")
        kills.append({"moment": moment, "step": _saved(run), "half_saved": bool(_unfinished(run))})
    return kills


def differences(first: Path, second: Path) -> list[str]:
    """The leaves of the last checkpoints that differ in any bit, and the metrics if they do."""
    ours, theirs = _last_state(first), _last_state(second)
    paths = sorted({*ours, *theirs})
    different = [path for path in paths if ours.get(path) != theirs.get(path)]
    return different + ["metrics.jsonl"] * (_untimed(first) != _untimed(second))


def _await(
    moment: str, process: subprocess.Popen, run: Path, target: float, chance: random.Random
) -> None:
    def until(condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + measure.TIME_LIMIT
        while not condition() and process.poll() is None:
            if time.monotonic() > deadline:
                raise RuntimeError(f"{run} is stuck at step {_saved(run)}.")
            time.sleep(0.002)

    if moment == "starting":  # It restores, rewrites its files and compiles.
        before = _last_written(run)
        until(lambda: _last_written(run) != before)
        time.sleep(chance.uniform(0, 1) ** 2)
        return
    target = max(target, _saved(run))
    until(lambda: _saved(run) > target)
    if moment == "saving":
        until(lambda: _unfinished(run))
    time.sleep(chance.uniform(0, 0.02 if moment == "saving" else 0.3))


def _saved(run: Path) -> int:
    names = (path.name for path in run.glob("checkpoints/*"))
    return max((int(name) for name in names if name.isdecimal()), default=0)


def _unfinished(run: Path) -> list[Path]:
    return list(run.glob("checkpoints/*tmp*"))


def _last_written(run: Path) -> int | None:
    return (run / "run.json").stat().st_mtime_ns if (run / "run.json").exists() else None


def _last_state(run: Path) -> dict[str, bytes]:
    folder = (run / f"checkpoints/{_saved(run)}/state").absolute()
    with ocp.PyTreeCheckpointer() as reader:
        tree = reader.metadata(folder).item_metadata.tree
        in_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), tree)
        state = reader.restore(folder, restore_args=in_numpy)
    return {path: leaf.tobytes() for path, leaf in trees.by_path(state).items()}


def _untimed(run: Path) -> list[dict[str, Any]]:
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [{key: x for key, x in line.items() if not key.endswith("_s")} for line in lines]


def crashed(seed: int, system: str, env: str, steps: int, count: int) -> dict[str, Any]:
    """Kills one run `count` times, lets it finish, and compares it with its unbroken twin."""
    chance = random.Random(f"{seed} {system} {env}")
    command = [f"systems.{system}", f"env={env}", f"total_steps={steps}", f"seed={seed}"]
    command += [f"eval.every_steps={steps // 7}", "eval.episodes=4"]
    moments = chance.choices(["starting", "saving", "training"], [1, 2, 2], k=count)
    often = [*command, "checkpoint.every_seconds=0.15"]
    with tempfile.TemporaryDirectory() as folder:
        whole, broken = Path(folder, "whole"), Path(folder, "broken")
        if launch(command, whole).wait():
            raise RuntimeError(f"{' '.join(command)} failed.")
        kills = kill_repeatedly(often, broken, steps, moments, chance)
        lost = launch(often, broken).wait() != 0
        different = [] if lost else differences(whole, broken)
    print(f"{system} on {env}: {len(kills)} kills, lost {lost}, different {different}", flush=True)
    return {"system": system, "env": env, "lost": lost, "different": different, "kills": kills}


def main() -> None:
    jobs = (functools.partial(crashed, seed, *case) for seed in SEEDS for case in CASES)
    results = measure.one_on_each_core(jobs)
    measure.save("crashes", results)
    raise SystemExit(any(result["lost"] or result["different"] for result in results))


if __name__ == "__main__":
    main()
