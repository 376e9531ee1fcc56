"""Steps per second once compiled, beside Rejax, a bare matrix product and bare Brax.

python -m benchmarks.throughput [--tables rejax product ...] [--rejax PYTHON]
"""

import argparse
import json
import sys
from typing import Any

from benchmarks.measure import REJAX, device, rejax_python, save
from benchmarks.turns import race

Table = dict[str, list[str]]

# Environments, steps, epochs, minibatches and activation, as in Rejax's configs/gymnax/.
REJAX_PPO = {
    "CartPole-v1": (5, 100, 5, 5, "tanh"),
    "Acrobot-v1": (5, 100, 5, 5, "tanh"),
    "Pendulum-v1": (100, 100, 10, 10, "swish"),
}
LARGE = (4096, 32, 4, 8, "tanh")  # What one would choose for an accelerator.
TWO_TORSOS = "network.shared=false network.critic_head=[] network.layer_norm=false"


def ours(words: str) -> list[str]:
    return [sys.executable, "-m", "benchmarks.contestant", *words.split()]


def beside_rejax(python: str, env: str, sizes: tuple, seeds: int = 1, system: str = "ppo") -> Table:
    envs, length, epochs, minibatches, activation = sizes
    normalised = env != "CartPole-v1"
    theirs = {"env": env, "num_envs": envs, "num_steps": length, "num_epochs": epochs}
    theirs |= {"num_minibatches": minibatches, "normalize_observations": normalised}
    theirs |= {"agent_kwargs": {"activation": activation}}
    words = (
        f"{system} env=gymnax/{env} preset=cpu num_seeds={seeds} num_envs={envs} {TWO_TORSOS}"
        f" network.torso=[64,64] network.activation={activation.replace('swish', 'silu')}"
        f" system.rollout_length={length} system.epochs={epochs} system.minibatches={minibatches}"
        f" system.normalise_observations={normalised}"
    )
    row = f"{env}, {envs} environments" + f", {seeds} seeds" * (seeds > 1)
    return {
        f"{row}: {system}": ours(words),
        f"{row}: Rejax": [python, "-m", "benchmarks.rejax_ppo", json.dumps(theirs), str(seeds)],
    }


def tables(python: str, accelerated: bool) -> dict[str, Table]:
    published = [beside_rejax(python, *row) for row in REJAX_PPO.items()]
    large = [beside_rejax(python, "CartPole-v1", LARGE)] * accelerated
    seeds = (16, 32, 4, 4, "relu")  # V-MPO's own sizes on CartPole.
    wide = "ppo env=gymnax/cartpole preset=cpu num_envs=256 network.torso=[256,256,256]"
    wide += " network.critic_head=[] network.layer_norm=false system.minibatches=2 system.epochs=32"
    brax = f"env=brax/hopper num_envs={4096 if accelerated else 128}"
    sizes = [4**power for power in range(4, 9)]
    return {
        "rejax": {name: x for table in published + large for name, x in table.items()},
        "seeds": beside_rejax(python, "CartPole-v1", seeds, 16, "vmpo")
        | beside_rejax(python, "CartPole-v1", seeds, 16),
        "product": {"bare product": ours("product"), "learner": ours(wide)},
        "brax": {"bare Brax": ours(f"bare {brax}"), "wrapped": ours(f"wrapped {brax}")},
        "environments": {
            f"{system} on {env}, {size} environments": ours(f"{system} env={env} num_envs={size}")
            for system, env in (("vmpo", "gymnax/cartpole"), ("ppo", "brax/ant"))
            for size in (sizes if accelerated else ())
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=list(tables("", False)))
    parser.add_argument(
        "--rejax", help="An interpreter that has it. Default: .venv-rejax, made now."
    )
    asked, kind = parser.parse_args(), device()
    known = tables(asked.rejax or rejax_python(), accelerated=kind != "cpu")
    for name in asked.tables or filter(known.get, known):
        results = race(known[name])
        runs: list[dict[str, Any]] = [
            {"name": row, "settings": " ".join(known[name][row][3:]), **facts}
            for row, facts in results.items()
        ]
        save(f"throughput_{name}", runs, peer=REJAX)
        for run in runs:
            print(f"| {run['name']} | {run.get('rate', float('nan')):,.0f} |", flush=True)


if __name__ == "__main__":
    main()
