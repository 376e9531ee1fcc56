"""Each system beside the same system in Stoix: seconds to the threshold, and steps per second.

python -m benchmarks.versus_stoix CHECKOUT [--python INTERPRETER] [--tables launch throughput]

The interpreter is by default the one that `uv sync` makes in the checkout.
"""

import argparse
import os
import re
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks import measure
from benchmarks.measure import CLASSIC, EPISODES, SEEDS, THRESHOLDS
from benchmarks.throughput import TWO_TORSOS, ours
from benchmarks.turns import race

CAP_SECONDS = 300
MODULES = {"mpo": "mpo.ff_mpo", "vmpo": "mpo.ff_vmpo", "spo": "spo.ff_spo"}

# Stoix publishes no tuned settings, and its defaults are for an accelerator. These are its
# defaults with the changes that we found to get it there soonest, and its steps per evaluation.
_NARROW = " ".join(f"network.{x}_network.pre_torso.layer_sizes=[64,64]" for x in ("actor", "q"))
FEW = {
    "mpo": ("", 163_840),
    "vmpo": ("arch.total_num_envs=16", 8192),
    "spo": ("arch.total_num_envs=32 system.total_buffer_size=4096", 4096),
    "mpo_continuous": (
        "arch.total_num_envs=16 system.epochs=32 system.sample_sequence_length=8 system.tau=0.02"
        " system.total_batch_size=32 system.num_samples=20 system.actor_lr=1e-3 system.q_lr=1e-3"
        f" {_NARROW}",
        4096,
    ),
}

# Stoix's defaults. Continuous MPO has 2 updates where they say 72, as one takes Stoix seconds.
_WIDE = f"env=gymnax/cartpole preset=cpu num_envs=1024 {TWO_TORSOS} network.torso=[256,256]"
_DEEP = (
    "mpo env=gymnax/pendulum preset=cpu num_envs=1024 network.torso=[] network.activation=silu"
    " network.action_head=[256,256,256,256] network.critic_head=[256,256,256,256]"
    " system.rollout_length=8 system.updates=2 system.batch_size=256 system.sequence_length=16"
    " system.buffer_size=200000"
)
SIZES = {
    "MPO": (
        "mpo.ff_mpo",
        f"mpo {_WIDE} network.activation=silu system.rollout_length=8 system.updates=16"
        " system.batch_size=32 system.sequence_length=8 system.buffer_size=50000",
    ),
    "V-MPO": (
        "mpo.ff_vmpo",
        f"vmpo {_WIDE} network.activation=relu system.rollout_length=32 system.epochs=16"
        " system.minibatches=1",
    ),
    "SPO": (
        "spo.ff_spo",
        f"spo {_WIDE} network.activation=relu system.rollout_length=32 system.updates=128"
        " system.batch_size=32 system.sequence_length=32 system.buffer_size=65536"
        " system.num_particles=16 system.search_depth=4",
    ),
    "continuous MPO": (
        "mpo.ff_mpo_continuous env=gymnax/pendulum system.epochs=2",
        f"{_DEEP} system.num_samples=20",
        f"{_DEEP} system.num_samples=128",
    ),
}


def stoix_to_threshold(checkout: Path, python: str, system: str, env: str) -> dict[str, Any]:
    """It is ended as soon as it has printed the evaluation."""
    kind = "_continuous" if env == "gymnax/pendulum" else ""
    changes, period = FEW.get(system + kind, FEW[system])
    words = [f"env={env}", "arch.seed=0", "arch.evaluation_greedy=true", *changes.split()]
    words += [f"arch.total_timesteps={1000 * period}", "arch.num_evaluation=1000"]
    script = f"stoix/systems/{MODULES[system].replace('.', '/')}{kind}.py"
    with tempfile.TemporaryDirectory() as scratch:
        aside = [f"hydra.run.dir={scratch}", f"logger.base_exp_path={scratch}"]
        variables = {**measure.environment(scratch), "PYTHONPATH": os.curdir}
        pipes: Any = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        began = time.monotonic()
        command = [python, script, *words, *aside]
        with subprocess.Popen(command, cwd=checkout, env=variables, **pipes) as process:
            (limit := threading.Timer(CAP_SECONDS, process.kill)).start()
            scores, printed = _scores_until(process.stdout or (), THRESHOLDS[env])
            seconds = round(time.monotonic() - began, 2)
            limit.cancel()
            process.kill()
    reached = bool(scores) and scores[-1] >= THRESHOLDS[env]
    if not reached and seconds < CAP_SECONDS:
        raise SystemExit(f"{' '.join(command)} failed:\n{printed[-2000:]}")
    best = max(scores, default=None)
    outcome = {"reached": reached, "step": len(scores) * period, "return": best, "seconds": seconds}
    return {"seed": 0, **outcome, "settings": " ".join(words)}


def _scores_until(lines: Iterable[str], threshold: float) -> tuple[list[float], str]:
    scores, printed = [], ""
    for line in lines:
        printed += line
        if found := re.search(r"EVALUATOR.*Episode return mean: (-?[\d.]+)", line):
            scores.append(float(found[1]))
            if scores[-1] >= threshold:
                break
    return scores, printed


def launch(checkout: Path, python: str, facts: dict[str, str]) -> None:
    runs: list[dict[str, Any]] = []
    rows = []
    for system in MODULES:
        for env in CLASSIC:
            theirs, own = stoix_to_threshold(checkout, python, system, env), []
            for seed in SEEDS:
                with tempfile.TemporaryDirectory() as cache:
                    own.append(
                        {"seed": seed, **measure.to_threshold(system, env, seed, cache, EPISODES)}
                    )
            runs.append({"env": env, "system": system, "by": "Stoix", **theirs})
            runs += [{"env": env, "system": system, "by": "ours", **run} for run in own]
            measure.save("versus_stoix", runs, **facts)
            seconds, more = measure.median_seconds(own), "" if theirs["reached"] else "over "
            ratio = f"{more}{theirs['seconds'] / seconds:.1f}"
            rows.append((system, env, f"{more}{theirs['seconds']:.0f}", f"{seconds:.1f}", ratio))
            print(rows[-1], flush=True)
    measure.show(("System", "Task", "Stoix", "Ours", "Times as fast"), *rows)


def throughput(checkout: Path, python: str, facts: dict[str, str]) -> None:
    runs: list[dict[str, Any]] = []
    for name, (theirs, *own) in SIZES.items():
        peer = [python, "-m", "benchmarks.stoix_learner", str(checkout), *theirs.split()]
        results = race({theirs: peer} | {words: ours(words) for words in own}, rounds=3)
        for words, result in results.items():
            by = "Stoix" if words == theirs else "ours"
            runs.append({"name": name, "by": by, "settings": words, **result})
    measure.save("throughput_stoix", runs, **facts)
    rows = [(run["name"], run["by"], f"{run['rate']:,.0f}") for run in runs]
    measure.show(("System", "By", "Steps/s"), *rows)


def main() -> None:
    tables = {"launch": launch, "throughput": throughput}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=lambda path: Path(path).absolute())
    parser.add_argument("--python")
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    asked = parser.parse_args()
    python = asked.python or str(asked.checkout / ".venv/bin/python")
    for needed in (asked.checkout / "stoix/systems", Path(python)):
        if not needed.exists():
            parser.error(f"{needed} does not exist. Clone Stoix, and run `uv sync` there.")
    queries = {
        "stoix_commit": ["git", "-C", str(asked.checkout), "rev-parse", "--short", "HEAD"],
        "stoix_jax": [python, "-c", "import jax; print(jax.__version__)"],
    }
    facts = {name: subprocess.check_output(x, text=True).strip() for name, x in queries.items()}
    for name in asked.tables:
        tables[name](asked.checkout, python, facts)


if __name__ == "__main__":
    main()
