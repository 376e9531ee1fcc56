"""Steps per second once compiled: beside Rejax, a bare product, bare Brax and a single core.

python -m benchmarks.throughput [--tables rejax product ...] [--rejax PYTHON]
"""

import argparse
import json
import sys
from typing import Any

from benchmarks.measure import CLASSIC, REJAX, device, rejax_python, save, show
from benchmarks.rejax_settings import SETTINGS
from benchmarks.turns import race

Table = dict[str, list[str]]

TWO_TORSOS = "network.shared=false network.critic_head=[] network.layer_norm=false"
_SIZES = ("num_envs", "num_steps", "num_epochs", "num_minibatches")
_CARTPOLE = SETTINGS["gymnax/cartpole"]["PPO"]
LARGE = _CARTPOLE | dict(zip(_SIZES, (4096, 32, 4, 8), strict=True))  # For an accelerator.
AS_VMPO = _CARTPOLE | dict(zip(_SIZES, (16, 32, 4, 4), strict=True))
AS_VMPO |= {"agent_kwargs": {"activation": "relu"}}
# Batches of 4,096 through layers of 256, with enough passes that acting is a fiftieth of the work.
WIDE = (
    "ppo env=gymnax/cartpole preset=cpu num_envs=256 network.torso=[256,256,256]"
    " network.critic_head=[] network.layer_norm=false system.minibatches=2 system.epochs=32"
)
SMALL_SMC = (
    "system.search=smc system.num_particles=8 system.search_depth=4 system.preconditioner=null"
    " system.updates=16 network.torso=[128,128] network.unit_norm=false network.layer_norm=false"
)
PER_DEVICE = {
    "V-MPO on hopper": ("vmpo env=brax/hopper", {"num_envs": 128}),
    "SPO on Breakout": (
        f"spo env=gymnax/breakout {SMALL_SMC}",
        {"num_envs": 64, "system.batch_size": 32, "system.buffer_size": 8192},
    ),
    "V-MPO on CartPole": ("vmpo env=gymnax/cartpole", {"num_envs": 16}),
}


def ours(words: str) -> list[str]:
    return [sys.executable, "-m", "benchmarks.contestant", *words.split()]


def beside_rejax(python: str, theirs: dict[str, Any], seeds: int = 1, system: str = "ppo") -> Table:
    env, (envs, length, epochs, minibatches) = theirs["env"], (theirs[name] for name in _SIZES)
    activation = theirs["agent_kwargs"]["activation"].replace("swish", "silu")
    words = (
        f"{system} env=gymnax/{env} preset=cpu num_seeds={seeds} num_envs={envs} {TWO_TORSOS}"
        f" network.torso=[64,64] network.activation={activation}"
        f" system.rollout_length={length} system.epochs={epochs} system.minibatches={minibatches}"
        f" system.normalise_observations={theirs.get('normalize_observations', False)}"
    )
    row = f"{env}, {envs} environments" + f", {seeds} seeds" * (seeds > 1)
    return {
        f"{row}: {system}": ours(words),
        f"{row}: Rejax": [python, "-m", "benchmarks.rejax_ppo", json.dumps(theirs), str(seeds)],
    }


def on_cores() -> Table:
    return {
        f"{name}: {count} x CPU": ours(
            f"{words} cores={count} " + " ".join(f"{key}={count * x}" for key, x in sizes.items())
        )
        for name, (words, sizes) in PER_DEVICE.items()
        for count in (1, 2)
    }


def lone_mpo() -> Table:
    """The same work on one core, on two with XLA's threads, and on two with a device each."""
    return {
        f"MPO, preset={preset}: {cores}": ours(f"mpo env=gymnax/reacher preset={preset} {cores}")
        for preset in ("cpu", "large")
        for cores in ("cores=1", "cores=2 devices=1", "cores=2")
    }


def tables(python: str, accelerated: bool) -> dict[str, Table]:
    published = [SETTINGS[env]["PPO"] for env in CLASSIC] + [LARGE] * accelerated
    brax = f"env=brax/hopper num_envs={4096 if accelerated else 128}"
    return {
        "rejax": {name: x for row in published for name, x in beside_rejax(python, row).items()},
        "seeds": beside_rejax(python, AS_VMPO, 16, "vmpo") | beside_rejax(python, AS_VMPO, 16),
        "product": {"bare product, FLOP/s": ours("product"), "learner": ours(WIDE)},
        "brax": {"bare Brax": ours(f"bare {brax}"), "wrapped": ours(f"wrapped {brax}")},
        "devices": {} if accelerated else on_cores(),
        "cores": {} if accelerated else lone_mpo(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=list(tables("", False)))
    parser.add_argument("--rejax", help="An interpreter that has it. Default: .venv-rejax.")
    asked = parser.parse_args()
    known = tables(asked.rejax or rejax_python(), accelerated=device() != "cpu")
    for name in asked.tables or filter(known.get, known):
        runs: list[dict[str, Any]] = [
            {"name": row, "settings": " ".join(known[name][row][3:]), **facts}
            for row, facts in race(known[name]).items()
        ]
        save(f"throughput_{name}", runs, peer=REJAX)
        show(("Program", "Per second", "Useful GFLOP/s"), *map(_cells, runs))


def _cells(run: dict[str, Any]) -> tuple[str, str, str]:
    if "failed" in run:
        return run["name"], "failed", ""
    useful = run["rate"] * run.get("flops_per_step", 0) / 1e9
    return run["name"], f"{run['rate']:,.0f}", f"{useful:.0f}" if useful else ""


if __name__ == "__main__":
    main()
