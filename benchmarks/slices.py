"""Every system's accelerator preset, compiled by the real TPU compiler for three slices.

python -m benchmarks.slices

It fails if a program gathers anything but V-MPO's advantages: a float for each step of a minibatch.
"""

import itertools
import time
from typing import Any

from benchmarks.measure import save
from stoix_like.config import catalogue
from stoix_like.experiment import slices
from stoix_like.experiment.plan import make_plan

SLICES = ("v4:2x2x1", "v5e:2x4", "v6e:4x4")
ENVS = ("gymnax/Breakout-MinAtar", "brax/hopper")


def compiled(system: str, env: str, name: str) -> dict[str, Any]:
    typed, began = {"env": env, "compile_for": name}, time.monotonic()
    plan = make_plan(catalogue.find_system(system), typed, slices.devices_of(name))
    needs, steps = slices.needs_of(plan), plan.runtime.steps_per_iteration
    allowed = 4 * steps // plan.config.system.minibatches if system == "vmpo" else 0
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
