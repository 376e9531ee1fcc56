"""What SPO's search is worth: on puzzles and MinAtar, beside `gumbel`, and with a larger budget.

python -m benchmarks.search [--tables searches minatar ...] [--folder runs/search] [--levels DIR]

Each process has a core to itself and a cold cache. Finished runs are kept in `--folder`, so the
tables share them, and the same command goes on where it stopped.
"""

import argparse
import functools
import itertools
import json
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import measure
from benchmarks.throughput import ours
from benchmarks.turns import race

Runs = list[dict[str, Any]]

CUBE, SNAKE = "jumanji/RubiksCube-partly-scrambled-v0", "jumanji/Snake-v1"
GAME_2048, SOKOBAN = "jumanji/Game2048-v1", "jumanji/Sokoban-v0"
BREAKOUT = "gymnax/Breakout-MinAtar"
ITC = {  # Its published means after 1M steps.
    "gymnax/Asterix-MinAtar": 50,
    BREAKOUT: 99.5,
    "gymnax/Freeway-MinAtar": 71,
    "gymnax/SpaceInvaders-MinAtar": 189,
}
COMPARED = {  # With what is changed in the presets, to keep the runs of `gumbel` short.
    CUBE: "total_steps=1e6",
    SNAKE: "",
    GAME_2048: "total_steps=4e5",
    BREAKOUT: "total_steps=6e5 system.num_particles=4 system.search_depth=12 system.updates=16"
    " system.buffer_size=2048 system.ema_decay=0.995 network.torso=[128,128]",
}
EPISODES = {CUBE: 1000, SNAKE: 32, SOKOBAN: 1000}  # Elsewhere 100.
SIZES = ("num_particles", "search_depth")
# The factors of those two that make 4 and 16 times the training search's budget.
LARGER = dict.fromkeys(COMPARED, ((2, 2), (4, 4))) | {SNAKE: ((1, 4), (1, 16))}
SEEDS = [0, 1, 2]
HALF_AN_HOUR = 1800
DEEPER = "system.search_depth=32"
PPO_STEPS = 1_200_000  # On Snake these take about as long as SPO's preset.


class Run(NamedTuple):
    env: str
    seed: int
    agent: str = "spo"  # A system, or one of SPO's searches at the sizes of `COMPARED`.


def evaluated(run_dir: str, env: str, *keys: str) -> dict[str, Any]:
    """The last checkpoint, over episodes that no run has seen."""
    words = ["evaluate", run_dir, *measure.FINAL, f"episodes={EPISODES.get(env, 100)}", *keys]
    with tempfile.TemporaryDirectory() as cache:
        printed, _ = measure.timed([sys.executable, "-m", "stoix_like", *words], cache, 3600)
    return json.loads(printed)


def trained(folder: Path, run: Run, *keys: str) -> dict[str, Any]:
    """A preset's scores after at most half an hour. A task that can be solved scores the share."""

    def score(run_dir: str, *keys: str) -> float:
        result = evaluated(run_dir, run.env, *keys)
        return round(result.get("success_rate", result["mean_return"]), 3)

    def measured(run_dir: str) -> dict[str, Any]:
        system = "ppo" if run.agent == "ppo" else "spo"
        words = [f"env={run.env}", f"seed={run.seed}", *keys]
        if run.agent != system:
            words += [f"system.search={run.agent}", *COMPARED[run.env].split()]
        with tempfile.TemporaryDirectory() as cache:
            lines, cost = measure.train(system, run_dir, cache, *words, patience=HALF_AN_HOUR)
        searched = score(run_dir, "search=true") if system == "spo" else None
        facts = {"steps": lines[-1]["step"], "bare": score(run_dir), "searching": searched}
        return run._asdict() | facts | cost | {"curve": measure.evaluations(lines)}

    return measure.kept(folder, run, measured)


def all_trained(folder: Path, runs: Iterable[Run], *keys: str) -> Runs:
    return measure.one_on_each_core(functools.partial(trained, folder, run, *keys) for run in runs)


def searches(folder: Path) -> Runs:
    """Each search under the same learner. `smc` has one seed."""
    cases = itertools.product(COMPARED, ("halving", "gumbel", "smc"), SEEDS)
    runs = (Run(env, seed, search) for env, search, seed in cases if search != "smc" or not seed)
    return all_trained(folder, runs)


def snake(folder: Path) -> Runs:
    """SPO's preset, which then plays with a deeper search, and PPO for about as long."""

    def deeper(seed: int) -> dict[str, Any]:
        facts = trained(folder, run := Run(SNAKE, seed, "halving"))
        result = evaluated(str(measure.home(folder, run)), SNAKE, "search=true", DEEPER)
        return facts | {"deeper": round(result["mean_return"], 3)}

    runs = measure.one_on_each_core(functools.partial(deeper, seed) for seed in SEEDS)
    ppo = all_trained(folder, (Run(SNAKE, x, "ppo") for x in SEEDS), f"total_steps={PPO_STEPS}")
    return runs + [run | {"deeper": None} for run in ppo]


def minatar(folder: Path) -> Runs:
    return all_trained(folder, (Run(env, seed) for env in ITC for seed in SEEDS))


def sokoban(folder: Path, levels: Path) -> Runs:
    """On held-out levels: before any learning, and after the preset's."""
    run, keys = Run(SOKOBAN, 0), (f"env.kwargs.levels={levels}", "eval.episodes=256")
    before = functools.partial(trained, folder / "untrained", run, *keys, "total_steps=1")
    return measure.one_on_each_core([before, functools.partial(trained, folder, run, *keys)])


def checkpoint(folder: Path, env: str) -> str:
    """The directory of a finished run with `halving`, at the sizes of `COMPARED`."""
    trained(folder, run := Run(env, SEEDS[0], "halving"))
    return str(measure.home(folder, run))


def budgets(folder: Path) -> Runs:
    """One checkpoint of each task: bare, and with 1, 4 and 16 times the search of its training."""

    def played(env: str) -> Runs:
        run_dir = checkpoint(folder, env)
        results = [evaluated(run_dir, env), evaluated(run_dir, env, "search=true")]
        own = results[1]["search_settings"]
        for factors in LARGER[env]:
            keys = (f"system.{key}={own[key] * x}" for key, x in zip(SIZES, factors, strict=True))
            results.append(evaluated(run_dir, env, "search=true", *keys))
        return [
            {"env": env, "budget": budget}
            | {key: result["search_settings"].get(key, 0) for key in SIZES}
            | {"mean": round(result["mean_return"], 3)}
            | {"margin": round(result["interval"][1] - result["mean_return"], 3)}
            for budget, result in zip((0, 1, 4, 16), results, strict=True)
        ]

    jobs = (functools.partial(played, env) for env in COMPARED)
    return list(itertools.chain(*measure.one_on_each_core(jobs)))


def speed(folder: Path) -> Runs:
    """Decisions a second on one core, with the same trained network in both searches."""
    runs = []
    for env, at_once in itertools.product(COMPARED, (1, 64)):
        words = f"search cores=1 run={checkpoint(folder, env)} at_once={at_once} system.search="
        rates = race({name: ours(words + name) for name in ("halving", "gumbel")}, rounds=9)
        runs.append({"env": env, "at_once": at_once} | {x: rates[x]["rate"] for x in rates})
    return runs


def main() -> None:
    tables: dict[str, Callable[[Path], Runs]] = {
        table.__name__: table for table in (searches, snake, minatar, budgets, speed)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=[*tables, "sokoban"], default=list(tables))
    parser.add_argument("--folder", type=Path, default=measure.ROOT / "runs/search")
    parser.add_argument("--levels", type=Path, help="a copy of Boxoban, for `--tables sokoban`")
    asked = parser.parse_args()
    if "sokoban" in asked.tables and not asked.levels:
        parser.error("--tables sokoban needs --levels.")
    tables["sokoban"] = lambda folder: sokoban(folder, asked.levels.absolute())
    for name in asked.tables:
        measure.save(f"search_{name}", runs := tables[name](asked.folder.absolute()))
        head = [key for key in runs[0] if key != "curve"]
        measure.show(head, *([run[key] for key in head] for run in runs))


if __name__ == "__main__":
    main()
