"""Time and memory with ten times the environments, the replay or the steps. Caches are warm.

python -m benchmarks.scaling
"""

import tempfile
from typing import Any

from benchmarks.measure import save, show, train

CARTPOLE = "env=gymnax/cartpole eval.every_steps=0"
PAPER = (
    "num_envs=1024 network.torso=[256,256] network=separate system.rollout_length=32"
    " system.updates=128 system.batch_size=32 system.sequence_length=32 system.buffer_size=65536"
)
RUNS = {
    "256 environments": "vmpo num_envs=256 total_steps=163840",  # 20 iterations.
    "2,560 environments": "vmpo num_envs=2560 total_steps=1638400",
    "2,560, with minibatches as small": (
        "vmpo num_envs=2560 total_steps=1638400 system.minibatches=40"
    ),
    "replay of 1e5": "mpo total_steps=5e4 system.buffer_size=1e5",
    "replay of 1e6": "mpo total_steps=5e4 system.buffer_size=1e6",
    "1e6 steps": "mpo num_envs=256 system.updates=1 total_steps=1e6",
    "1e7 steps": "mpo num_envs=256 system.updates=1 total_steps=1e7",
    "SPO at the paper's size": f"spo {PAPER} total_steps=65536",
}


def measured(name: str, cache: str) -> dict[str, Any]:
    system, *words = f"{RUNS[name]} {CARTPOLE}".split()
    for shortened in (["total_steps=1"], []):  # The first fills the cache.
        with tempfile.TemporaryDirectory() as run:
            lines, cost = train(system, run, cache, *words, *shortened)
    rate = lines[0]["train/steps_per_s"]
    return {"name": name, "settings": RUNS[name], "steps_per_s": rate, **cost}


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        runs = [measured(name, cache) for name in RUNS]
    save("scaling", runs)
    rows = [
        (x["name"], f"{x['steps_per_s']:,.0f}", x["seconds"], x["peak_memory_mb"]) for x in runs
    ]
    show(("Run", "Steps/s", "Seconds", "Peak MB"), *rows)


if __name__ == "__main__":
    main()
