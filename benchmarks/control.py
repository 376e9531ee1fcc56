"""MPO's continuous preset on MuJoCo and the Control Suite, beside XQC's published scores.

python -m benchmarks.control [--tables mujoco dmc ...] [--folder runs/control]

Each process has a core to itself and a cold cache. Finished runs are kept in `--folder`, so the
same command goes on where it stopped.
"""

import argparse
import functools
import itertools
import statistics
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import measure

# XQC's means over 10 seeds at 100,000 simulator steps (Palenicek et al. 2025), on MuJoCo's v4.
XQC = {
    "gymnasium/HalfCheetah-v5": 8597,
    "gymnasium/Hopper-v5": 2828,
    "gymnasium/Walker2d-v5": 3612,
    "gymnasium/Ant-v5": 3018,
    "gymnasium/Humanoid-v5": 3265,
    "dmc/cheetah-run": 722,
    "dmc/walker-run": 661,
    "dmc/quadruped-run": 352,
    "dmc/finger-turn_hard": 326,
}
MUJOCO, DMC = list(XQC)[:5], list(XQC)[5:]
SEEDS = [4, 5, 6]  # The first four were seen while tuning.
HUMANOID_SEEDS = [7, 8, 9]  # Its scores on the others led to the preset's `many_actions`.
PATIENCE = 4 * 3600


class Run(NamedTuple):
    env: str
    seed: int
    steps: int
    variant: str = "preset"
    keys: str = ""  # Those that the variant adds.


def seeds_of(env: str) -> list[int]:
    return HUMANOID_SEEDS if "Humanoid" in env else SEEDS


WITHOUT = {  # The preset with one part taken out.
    "preset": "",
    "no trust region": "system.epsilon_mean=1e3 system.epsilon_scale=1e3 system.initial_alpha=1e-6",
    "sampled E-step": "system.e_step_form=sampled system.num_samples=8",
    "shared torso": "network.shared=true",
    "Adam": "system.preconditioner=null",
    "1-step returns": "system.n_step=1",
    "uncut 5-step returns": "system.returns=n_step",
    "no unit norm": "network.unit_norm=false",
    "one Q head": "network.q_heads=1",
    "scalar critic": "system.critic=scalar",
    "no entropy floor": "system.entropy_floor=null",
    "uniform replay": "system.recency=null",
}
TABLES = {
    "mujoco": [Run(env, seed, 100_000) for env in MUJOCO for seed in seeds_of(env)],
    "dmc": [Run(env, seed, 50_000) for env in DMC for seed in SEEDS],
    "long": [Run("gymnasium/Walker2d-v5", 4, 500_000), Run("dmc/humanoid-walk", 4, 250_000)],
    "ablations": [
        Run(env, seed, 20_000, *variant)
        for variant in WITHOUT.items()
        for env in ("gymnasium/HalfCheetah-v5", "dmc/walker-run")
        for seed in (100, 101)
    ],
    "pendulum": [Run("brax/inverted_pendulum", seed, 100_000) for seed in measure.SEEDS],
    # `system.recency` at full length. These pair with runs of the first table.
    "uniform": [
        Run(env, seed, 100_000, "uniform replay", WITHOUT["uniform replay"])
        for env in ("gymnasium/HalfCheetah-v5", "gymnasium/Ant-v5")
        for seed in SEEDS
    ],
}


def measured(folder: Path, run: Run) -> dict[str, Any]:
    """The last checkpoint's score, the curve and the cost.

    An ablation's score is its last evaluation, which saves a fifth of its time.
    """

    def trained(run_dir: str) -> dict[str, Any]:
        words = [f"env={run.env}", f"seed={run.seed}", f"total_steps={run.steps}"]
        with tempfile.TemporaryDirectory() as cache:
            lines, cost = measure.train(
                "mpo", run_dir, cache, *words, *run.keys.split(), patience=PATIENCE
            )
            curve = measure.evaluations(lines)
            as_is = run in TABLES["ablations"]
            score = curve[-1][2] if as_is else measure.final_return(run_dir, cache, "episodes=50")
        return {**run._asdict(), "return": score, **cost, "curve": curve}

    return measure.kept(folder, run[:4], trained)


def _summary(runs: list[dict[str, Any]]) -> tuple[Any, ...]:
    first, scores = runs[0], [run["return"] for run in runs]
    steps = 50_000 if first["env"] in DMC else 100_000
    as_published = first["env"] in XQC and first["steps"] == steps
    share = f"{statistics.mean(scores) / XQC[first['env']]:.2f}" if as_published else ""
    minutes = max(run["seconds"] for run in runs) / 60
    each = ", ".join(f"{x:.0f}" for x in scores)
    return first["env"], first["variant"], each, share, f"{minutes:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--folder", type=Path, default=measure.ROOT / "runs/control")
    asked = parser.parse_args()
    for name in asked.tables:
        jobs = (functools.partial(measured, asked.folder.absolute(), run) for run in TABLES[name])
        runs = measure.one_on_each_core(jobs)
        measure.save(f"control_{name}", runs)
        groups = itertools.groupby(runs, lambda run: (run["env"], run["variant"]))
        head = ("Task", "Variant", "Returns", "Share of XQC", "Most minutes")
        measure.show(head, *(_summary(list(group)) for _, group in groups))


if __name__ == "__main__":
    main()
