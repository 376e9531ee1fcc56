"""What the presets score in the end: the last checkpoint's bare network, over 100 greedy episodes.

python -m benchmarks.scores [--tables classic minatar ...] [--folder runs/scores]

Each table is a sweep in `--folder`, and the same command resumes it.
"""

import argparse
import itertools
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import yaml
from etils import epath

from benchmarks import measure
from benchmarks.measure import CLASSIC, ROOT, SYSTEMS
from stoix_like.report import results

THREE, TEN = [0, 1, 2], list(range(10))
_SHORT = {"systems": ["mpo", "spo"], "overrides": {"total_steps": 50_000}}
_UNSEEN = ("Catch-bsuite", "FourRooms-misc", "PointRobot-misc", "Swimmer-misc")
SWEEPS: dict[str, dict[str, Any]] = {
    "classic": {"systems": SYSTEMS, "envs": CLASSIC, "seeds": TEN},
    "mountain_car": {
        "systems": SYSTEMS,
        "envs": ["gymnax/MountainCar-v0", "gymnax/MountainCarContinuous-v0"],
        "seeds": TEN[:5],
    },
    "minatar": {"systems": ["mpo", "vmpo"], "envs": ["gymnax/Breakout-MinAtar"], "seeds": THREE},
    "untuned": {
        "systems": SYSTEMS,
        "envs": [f"gymnax/{name}" for name in _UNSEEN],
        "seeds": THREE,
        "rules": [_SHORT],
    },
    "rewards": {
        "systems": SYSTEMS,
        "envs": [f"python/benchmarks.scaled:{name}" for name in ("CartPole", "Pendulum")],
        "seeds": THREE,
        "grid": {"env.kwargs.scale": [0.01, 1, 100]},
        "rules": [_SHORT],
    },
}


def swept(name: str, folder: Path) -> list[dict[str, Any]]:
    folder.mkdir(parents=True, exist_ok=True)
    file, run_dir = folder / f"{name}.yaml", folder / name
    file.write_text(yaml.safe_dump({**SWEEPS[name], "overrides": {"checkpoint.keep_best": 0}}))
    words = ["sweep", str(file), f"run_dir={run_dir}", "allow=benchmarks.scaled"]
    subprocess.run([sys.executable, "-m", "stoix_like", *words], cwd=ROOT, check=True)
    return [_row(result) for result in results.collect([epath.Path(run_dir)])]


def _row(result: results.Result) -> dict[str, Any]:
    """Returns are in the task's own units, and `start` is the first training return."""
    scale = result.config.get("env.kwargs.scale", 1)
    steps, returns = result.curve()
    training = [x for line in result.lines if (x := line.get("train/return")) is not None]
    return {
        **{"env": result.env, "system": result.system, "scale": scale, "seed": result.seed},
        "step": result.step,
        "start": round(training[0] / scale, 2),
        "return": round((result.score or 0) / scale, 2),
        "steps": steps,
        "returns": [float(f"{x / scale:.4g}") for x in returns],
    }


def _summary(runs: list[dict[str, Any]]) -> tuple[Any, ...]:
    first, scores = runs[0], [run["return"] for run in runs]
    cells = [first["env"], first["system"], first["scale"], f"{first['step']:,}", first["start"]]
    cells += [f"{statistics.mean(scores):.4g}", f"{min(scores):g} to {max(scores):g}"]
    if (goal := measure.THRESHOLDS.get(first["env"].lower().partition("-")[0])) is None:
        return (*cells, "", "")
    crossings = [measure.first_crossing(run["steps"], run["returns"], goal) for run in runs]
    return (*cells, sum(x >= goal for x in scores), f"{statistics.median(crossings):,.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=SWEEPS, default=list(SWEEPS))
    parser.add_argument("--folder", type=Path, default=ROOT / "runs/scores")
    asked = parser.parse_args()
    head = "Task, System, Scale, Steps, At the start, Mean, Range, Ending above, Steps to threshold"
    for name in asked.tables:
        runs = swept(name, asked.folder.absolute())
        measure.save(f"scores_{name}", runs)
        groups = itertools.groupby(runs, lambda run: (run["env"], run["system"], run["scale"]))
        measure.show(head.split(", "), *(_summary(list(group)) for _, group in groups))


if __name__ == "__main__":
    main()
