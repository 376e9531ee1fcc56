"""Every system's accelerator preset, compiled by the real TPU compiler for three slices.

python -m benchmarks.slices

It fails if a program gathers anything but V-MPO's advantages: a float for each step of a minibatch.
"""

import itertools
import time
from typing import Any

from benchmarks.measure import save
from stoix_like.config import catalogue
from stoix_like.experiment import ahead_of_time
from stoix_like.experiment.build import build
from stoix_like.experiment.resolve import resolve
from stoix_like.platform.targets import target_of

SLICES = ("v4:2x2x1", "v5e:2x4", "v6e:4x4")
ENVS = ("gymnax/Breakout-MinAtar", "brax/hopper")


def compiled(system: str, env: str, name: str) -> dict[str, Any]:
    overrides, began = {"env": env, "compile_for": name}, time.monotonic()
    experiment = build(resolve(catalogue.find_system(system), overrides, target_of(name).devices))
    needs, steps = ahead_of_time.needs_of(experiment), experiment.runtime.steps_per_iteration
    allowed = 4 * steps // experiment.config.system.minibatches if system == "vmpo" else 0
    for kind, _, size in needs.collectives:
        if kind != "all-reduce" and size > allowed:
            raise SystemExit(f"{system} on {env} for {name} has an {kind} of {size} bytes.")
    return {
        **{"system": system, "env": env, "slice": name},
        **{"peak_mb": round(needs.peak_bytes / 1e6), "state_mb": round(needs.state_bytes / 1e6, 1)},
        "flops_per_step": round(needs.flops_per_iteration / steps),
        "largest_collective_bytes": {x.kind: x.largest_bytes for x in needs.collectives},
        "seconds": round(time.monotonic() - began),
    }


def main() -> None:
    runs = []
    for env, system, name in itertools.product(ENVS, catalogue.SYSTEMS, SLICES):
        runs.append(compiled(system, env, name))
        print(runs[-1], flush=True)
    save("slices", runs)


if __name__ == "__main__":
    main()
