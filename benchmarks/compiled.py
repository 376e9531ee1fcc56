"""What the accelerator presets and the shipped sweeps need, as a real compiler tells it.

python -m benchmarks.compiled [--tables kernels presets sweeps] [--target h100]

It needs the extra `cuda` or `tpu`, and no accelerator. It fails if a program does not fit.
"""

import argparse
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from benchmarks import measure
from stoix_like.config import catalogue, presets
from stoix_like.core.settings import nest_keys
from stoix_like.experiment import ahead_of_time
from stoix_like.experiment.build import Experiment, build
from stoix_like.experiment.resolve import resolve
from stoix_like.platform.targets import TPU_GIB, target_of
from stoix_like.sweep import settings
from stoix_like.sweep.expansion import Expansion

CHIP_BYTES = TPU_GIB["v5e"] * 2**30  # The smallest chip, which everything shipped is to fit.
LARGEST = (  # Of each group of tasks that shares a preset, the one that needs most memory.
    "gymnax/acrobot",
    "gymnax/Freeway-MinAtar",
    "brax/humanoid",
    "playground/HumanoidRun",
    "jumanji/Snake-v1",
    "craftax/Craftax-Symbolic-v1",
    "atari/Pong",
)
OF_ONE_SYSTEM = (  # Tasks that have sizes of their own in just these systems.
    "vmpo brax/ant",
    "ppo brax/ant",
    "spo gymnax/SpaceInvaders-MinAtar",
    "spo jumanji/RubiksCube-partly-scrambled-v0",
    "spo jumanji/Game2048-v1",
    "spo jumanji/Sokoban-v0",
)
PAPERS_SEARCH = {"system.search": "smc", "system.search_depth": 4, "system.search_value_share": 0}
PAPERS_SEARCH |= {"network.layer_norm": False, "network.unit_norm": False}


class Program(NamedTuple):
    system: str
    env: str
    keys: dict[str, Any]

    @property
    def members(self) -> int:
        axes = (x for key, x in self.keys.items() if key == "seeds" or key.startswith("grid."))
        return math.prod(map(len, axes))


def of_kernels() -> list[Program]:
    return [
        Program("mpo", "gymnax/pendulum", {}),
        Program("vmpo", "gymnax/cartpole", {}),
        Program("spo", "gymnax/Breakout-MinAtar", PAPERS_SEARCH),
        Program("mpo", "brax/hopper", {}),
    ]


def of_presets() -> list[Program]:
    programs = (Program(system, env, {}) for env in LARGEST for system in catalogue.SYSTEMS)
    others = [Program(system, env, {}) for system, env in map(str.split, OF_ONE_SYSTEM)]
    return [x for x in programs if (x.system, x.env) != ("spo", "atari/Pong")] + others


def of_sweep(name: str) -> list[Program]:
    """One population of each system, on the sweep's largest task."""
    (env,) = set(settings.read(name, {}).envs) & set(LARGEST)
    programs = {}
    for x in Expansion(settings.read(name, {"envs": [env]}), "accelerator", ()).populations():
        grid = {f"grid.{key}": values for key, values in x.grid.items()}
        programs[x.system] = Program(x.system, env, x.fixed | x.point | grid | {"seeds": x.seeds})
    return list(programs.values())


def of_sweeps() -> list[Program]:
    names = (name for name in presets.shipped_sweeps() if name.endswith("_tpu"))
    return [program for name in sorted(names) for program in of_sweep(name)]


def built(program: Program, target: str, devices: Sequence[jax.Device]) -> Experiment:
    keys = {"env.name": program.env, "compile_for": target, "overlap_kernels": False}  # As a TPU.
    overrides = nest_keys(program.keys | keys)
    return build(resolve(catalogue.find_system(program.system), overrides, devices))


def compiled(program: Program, target: str) -> dict[str, Any]:
    needs = ahead_of_time.needs_of(built(program, target, target_of(target).devices))
    facts = {"system": program.system, "env": program.env, "members": program.members}
    facts |= {"peak_mb": round(needs.peak_bytes / 1e6), "state_mb": round(needs.state_bytes / 1e6)}
    facts |= {"kernels": {where: x.kernels for where, x in needs.launches.items()}}
    iteration = needs.launches.get("an iteration")
    return facts | {"round_trips": iteration and iteration.round_trips}


def main() -> None:
    tables = {"kernels": of_kernels, "presets": of_presets, "sweeps": of_sweeps}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    parser.add_argument("--target", default="h100", help="as compile_for takes it")
    asked = parser.parse_args()
    for name in asked.tables:
        runs = []
        for program in tables[name]():
            runs.append(compiled(program, asked.target))
            print(runs[-1], flush=True)
        measure.save(f"compiled_{name}", runs, target=asked.target)
        if misfits := [run for run in runs if run["peak_mb"] * 1e6 > CHIP_BYTES]:
            raise SystemExit(f"These would not fit a v5e chip: {misfits}")


if __name__ == "__main__":
    main()
