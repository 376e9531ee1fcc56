"""MPO's return after ten minutes on MuJoCo, beside SBX's SAC, TQC and CrossQ.

python -m benchmarks.control_peers

Each process has a core to itself and a cold cache, and they take turns. After 600 s from its launch
it stops training, and plays 10 greedy episodes.
"""

import functools
import json
import sys
import tempfile
from importlib import metadata
from typing import Any

from benchmarks import measure

PEER = ["sbx-rl==0.28.0", "psutil", f"gymnasium[mujoco]=={metadata.version('gymnasium')}"]
TASKS, PEERS = ["Walker2d-v5", "Ant-v5", "Humanoid-v5"], ["SAC", "TQC", "CrossQ"]
SEED, SECONDS = 4, 600


def of_peer(python: str, name: str, env: str) -> dict[str, Any]:
    command = [python, str(measure.ROOT / "benchmarks/sbx_runs.py"), name, env, str(SEED)]
    with tempfile.TemporaryDirectory() as cache:
        printed, _ = measure.timed([*command, str(SECONDS)], cache, patience=2 * SECONDS)
    return {"system": name, "env": env, **json.loads(printed.splitlines()[-1])}


def of_mpo(env: str) -> dict[str, Any]:
    """The preset as it is. SIGTERM stops it, unless its steps are over before."""
    with tempfile.TemporaryDirectory() as run, tempfile.TemporaryDirectory() as cache:
        measure.train("mpo", run, cache, f"env=gymnasium/{env}", f"seed={SEED}", patience=SECONDS)
        words = ["evaluate", run, "episodes=10", "seed=1000", "json=true"]
        result = json.loads(measure.timed([sys.executable, "-m", "stoix_like", *words], cache)[0])
    return {"system": "MPO", "env": env, "step": result["step"], "return": result["mean_return"]}


def main() -> None:
    python, jobs = measure.peer_python("sbx", [*PEER, f"mujoco=={metadata.version('mujoco')}"]), []
    for env in TASKS:
        jobs += [functools.partial(of_mpo, env)]
        jobs += [functools.partial(of_peer, python, name, env) for name in PEERS]
    runs = measure.one_on_each_core(jobs)
    measure.save("control_peers", runs, peer=PEER, seconds=SECONDS, seed=SEED)
    cells = {(x["env"], x["system"]): f"{x['return']:,.0f}; {x['step']:,}" for x in runs}
    systems = ["MPO", *PEERS]
    measure.show(["Task", *systems], *([env, *(cells[env, x] for x in systems)] for env in TASKS))


if __name__ == "__main__":
    main()
