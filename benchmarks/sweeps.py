"""A sweep that is killed twice beside an unbroken one, and the time to plan 10,000 jobs.

python -m benchmarks.sweeps
"""

import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measure import ROOT, save, timed

COMMAND = [sys.executable, "-m", "stoix_like", "sweep"]
# 4 systems x 3 tasks x 5 seeds, on a short budget.
SWEEP = ["classic_cpu", "overrides.total_steps=16384", "overrides.checkpoint.every_steps=2048"]
SWEEP += ["overrides.eval.every_steps=2048"]
LARGE = f"""
systems: [mpo, vmpo, spo, ppo]
envs: [gymnax/cartpole, gymnax/acrobot, gymnax/pendulum]
seeds: [0, 1, 2]
grid: {{num_envs: {list(range(1, 29))}, system.rollout_length: {list(range(8, 18))}}}
"""


def scores(folder: Path) -> list[dict[str, str]]:
    with open(folder / "report/scores.csv") as file:
        return [row | {"wall_s": ""} for row in csv.DictReader(file)]


def kill_after(trained: int, folder: Path, cache: str) -> None:
    """SIGKILL for the coordinator and its jobs, once another run has a checkpoint but no end."""
    env = {**os.environ, "JAX_COMPILATION_CACHE_DIR": cache}
    process = subprocess.Popen([*COMMAND, *SWEEP, f"run_dir={folder}"], cwd=ROOT, env=env)
    while process.poll() is None:
        runs = [json.loads(file.read_text()) for file in folder.glob("runs/*/run.json")]
        midway = any(x["status"] == "running" and 0 < x["step"] < 16384 for x in runs)
        if midway and sum(x["status"] == "finished" for x in runs) >= trained:
            subprocess.run(["pkill", "-KILL", "-P", str(process.pid)], check=True)
            process.kill()
            process.wait()
            return
        time.sleep(0.05)
    raise SystemExit("The sweep ended before it could be killed.")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        unbroken, killed, cache = Path(scratch, "a"), Path(scratch, "b"), f"{scratch}/cache"
        Path(scratch, "large.yaml").write_text(LARGE)
        planning = [
            timed([*COMMAND, f"{scratch}/large.yaml", "dry_run=true"], cache) for _ in "12345"
        ]
        seconds = timed([*COMMAND, *SWEEP, f"run_dir={unbroken}"], cache, 3600)[1]["seconds"]
        for trained in (2, 7):
            kill_after(trained, killed, cache)
        timed([*COMMAND, *SWEEP, f"run_dir={killed}"], cache, 3600)
        different = sum(a != b for a, b in zip(scores(unbroken), scores(killed), strict=True))
        runs: list[dict] = [
            {
                "jobs": planning[0][0].count("\n") - 1,
                "seconds": [x["seconds"] for _, x in planning],
            },
            {"rows": len(scores(killed)), "different": different, "unbroken_seconds": seconds},
        ]
    save("sweeps", runs)
    print(runs)


if __name__ == "__main__":
    main()
