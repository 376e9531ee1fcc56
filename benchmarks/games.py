"""Jumanji, Atari and Craftax: the adapters' speed, random play, learning, and the replay's memory.

python -m benchmarks.games [--tables adapters random learning memory] [--folder runs/games]
"""

import argparse
import dataclasses
import functools
import itertools
import json
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import measure
from benchmarks.turns import race
from stoix_like.config import catalogue, layers, presets
from stoix_like.core.environment import HostTask

Runs = list[dict[str, Any]]

ADAPTED = ("jumanji/Snake-v1", "craftax/Craftax-Classic-Symbolic-v1", "atari/Pong")
RANDOM, RANDOM_EPISODES = ("atari/Pong", "atari/Breakout", "atari/SpaceInvaders"), 100
PROTOCOLS = {"default": {}, "10 Hz": {"frame_skip": 6, "sticky_actions": 0, "noop_max": 30}}
LEARNT = {"craftax/Craftax-Classic-Symbolic-v1": 256, "atari/Pong": 20}  # With episodes to score.
HOUR = 3600


def adapters() -> Runs:
    command = [sys.executable, "-m", "benchmarks.random_steps"]
    table = {
        f"{env}, {how}": [*command, env, how] for env in ADAPTED for how in ("bare", "adapted")
    }
    return [{"name": name, "rate": facts["rate"]} for name, facts in race(table).items()]


def random_play() -> Runs:
    runs, random = [], np.random.default_rng(0)
    for env, protocol in itertools.product(RANDOM, PROTOCOLS):
        config = dataclasses.replace(layers.preset_env(env), kwargs=PROTOCOLS[protocol])
        task = catalogue.make_task(config)
        assert isinstance(task, HostTask)
        game, returns, options = task.make(), [], vars(task.spec.actions)["size"]
        for seed in range(RANDOM_EPISODES):
            outcome, score = game.reset(seed), 0.0
            while not any(outcome[2:4]):
                outcome = game.step(random.integers(options))
                score += outcome[1]
            returns.append(score)
        error = statistics.stdev(returns) / len(returns) ** 0.5
        published = presets.published_bounds()["random and human"][env][0]
        facts = {"env": env, "protocol": protocol, "mean": statistics.mean(returns)}
        runs.append(facts | {"error": round(error, 2), "published": published})
    return runs


def learnt(folder: Path, env: str, system: str) -> dict[str, Any]:
    """A preset on seed 0, for at most an hour. The last checkpoint samples its actions."""

    def trained(run_dir: str) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as cache:
            lines, cost = measure.train(system, run_dir, cache, f"env={env}", patience=HOUR)
            final = measure.final_return(run_dir, cache, "greedy=false", f"episodes={LEARNT[env]}")
        facts = {"env": env, "system": system, "steps": lines[-1]["step"], "return": final}
        return facts | cost | {"curve": measure.evaluations(lines)}

    return measure.kept(folder, (env, system), trained)


def learning(folder: Path) -> Runs:
    """Each run has a core to itself. One that has finished in `folder` is not repeated."""
    cases = itertools.product(LEARNT, ("mpo", "vmpo", "ppo"))
    return measure.one_on_each_core(functools.partial(learnt, folder, *case) for case in cases)


def memory() -> Runs:
    """MPO on Pong, with a full replay. It is filled by a warm-up, and then saved and resumed."""
    runs = []
    for steps in (100_000, 1_000_000):
        words = ["env=atari/Pong", f"system.buffer_size={steps}", f"system.warmup_steps={steps}"]
        words += ["eval.every_steps=0", "eval.max_steps=10", "checkpoint.every_seconds=0"]
        with tempfile.TemporaryDirectory() as run, tempfile.TemporaryDirectory() as cache:
            train = functools.partial(measure.train, "mpo", run, cache, *words, patience=HOUR)
            peaks = [train(f"total_steps={steps + x}")[1]["peak_memory_mb"] for x in (256, 512)]
            printed, _ = measure.timed(
                [sys.executable, "-m", "stoix_like", "inspect", run, "json=true"], cache
            )
        arrays = json.loads(printed)["leaves"]
        replay = (
            sum(x["bytes"] for x in arrays if "buffer_state" in x["path"] and not x["empty"]) / 1e6
        )
        runs.append({"steps": steps, "replay_mb": round(replay), "peak_mb_saving_resuming": peaks})
    return runs


def main() -> None:
    tables: dict[str, Callable[[], Runs]] = {
        "adapters": adapters,
        "random": random_play,
        "learning": lambda: learning(asked.folder.absolute()),
        "memory": memory,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    parser.add_argument("--folder", type=Path, default=measure.ROOT / "runs/games")
    asked = parser.parse_args()
    for name in asked.tables:
        measure.save(f"games_{name}", runs := tables[name]())
        head = [key for key in runs[0] if key != "curve"]
        measure.show(head, *([run[key] for key in head] for run in runs))


if __name__ == "__main__":
    main()
