"""Whether a resumed run ends with the same bits as an unbroken one, on this machine's device.

python -m benchmarks.exactness
"""

import concurrent.futures
import itertools
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.measure import save, train

STEPS = {"gymnax/Breakout-MinAtar": 2**18, "brax/hopper": 2**18}
SYSTEMS = ("mpo", "vmpo", "spo", "ppo")


def checksums(run: str) -> dict[str, int]:
    last = max(Path(run).glob("checkpoints/*"), key=lambda path: int(path.name))
    return json.loads((last / "progress/metadata").read_text())["checksums"]


def compare(system: str, env: str) -> dict[str, Any]:
    """The unbroken run is resumed from its middle twice: with its cache, and with an empty one."""
    steps = STEPS[env]
    words = f"env={env} total_steps={steps} checkpoint.every_steps={steps // 2} eval.every_steps=0"
    result: dict[str, Any] = {"system": system, "env": env}
    with tempfile.TemporaryDirectory() as scratch:
        run, caches = f"{scratch}/run", {x: f"{scratch}/{x}" for x in ("same_cache", "new_cache")}
        train(system, run, caches["same_cache"], *words.split())
        unbroken = checksums(run)
        for name, cache in caches.items():
            Path(run, "checkpoints", str(steps)).rename(f"{scratch}/before_{name}")
            train(system, run, cache, *words.split())
            result[f"leaves_that_differ_{name}"] = len(unbroken.items() - checksums(run).items())
    print(result, flush=True)
    return result | {"leaves": len(unbroken)}


def main() -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The runs share one GPU.
    with concurrent.futures.ThreadPoolExecutor(max((os.cpu_count() or 1) // 2, 1)) as pool:
        runs = list(pool.map(lambda pair: compare(*pair), itertools.product(SYSTEMS, STEPS)))
    save("exactness", runs, xla_flags=os.environ.get("XLA_FLAGS", ""))


if __name__ == "__main__":
    main()
