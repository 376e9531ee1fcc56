"""MPO's return after ten minutes on MuJoCo, beside SBX's SAC, TQC and CrossQ.

python -m benchmarks.control_peers [--folder runs/control]

The systems take turns on each task. Each process has a core to itself and a cold cache, and scores
are over 10 greedy episodes. A peer stops training 600 s after its launch. The same command goes on
where it stopped.
"""

import argparse
import functools
import json
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks import control, measure

PEER = ["sbx-rl==0.28.0", "psutil", f"gymnasium[mujoco]=={metadata.version('gymnasium')}"]
TASKS, PEERS = ["Walker2d-v5", "Ant-v5", "Humanoid-v5"], ["TQC", "SAC", "CrossQ"]
SEED, SECONDS = control.SEEDS[0], 600


def of_peer(folder: Path, python: str, name: str, env: str) -> dict[str, Any]:
    def trained(_: str) -> dict[str, Any]:
        command = [python, str(measure.ROOT / "benchmarks/sbx_runs.py"), name, env, str(SEED)]
        with tempfile.TemporaryDirectory() as cache:
            printed = measure.timed([*command, str(SECONDS)], cache, patience=2 * SECONDS)[0]
        return {"system": name, "env": env, **json.loads(printed.splitlines()[-1])}

    return measure.kept(folder, (env, SEED, name), trained)


def of_mpo(folder: Path, env: str) -> dict[str, Any]:
    """The last evaluation in time. All that the run's own clock leaves out counts against it."""
    seed = control.seeds_of(env)[0]

    def trained(run_dir: str) -> dict[str, Any]:
        words = [f"env=gymnasium/{env}", f"seed={seed}", f"max_seconds={SECONDS}"]
        with tempfile.TemporaryDirectory() as cache:
            lines, cost = measure.train("mpo", run_dir, cache, *words, patience=2 * SECONDS)
        curve = measure.evaluations(lines)
        unclocked = cost["seconds"] - curve[-1][1]
        step, _, score = [point for point in curve if point[1] + unclocked <= SECONDS][-1]
        return {"system": "MPO", "seed": seed, "env": env, "step": step, "return": score}

    return measure.kept(folder, (env, seed, "MPO"), trained)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=measure.ROOT / "runs/control")
    folder = parser.parse_args().folder.absolute()
    python, jobs = measure.peer_python("sbx", [*PEER, f"mujoco=={metadata.version('mujoco')}"]), []
    for env in TASKS:
        jobs.append(functools.partial(of_mpo, folder, env))
        jobs += [functools.partial(of_peer, folder, python, name, env) for name in PEERS]
    runs = measure.one_on_each_core(jobs)
    measure.save("control_peers", runs, peer=PEER, seconds=SECONDS, seed=SEED)
    rows = ([x["env"], x["system"], f"{x['return']:,.0f}", f"{x['step']:,}"] for x in runs)
    measure.show(["Task", "System", "Return", "Steps"], *rows)


if __name__ == "__main__":
    main()
