"""Processes that compile side by side, and are then timed one at a time, turn and turn about.

This file needs only the standard library, so a peer's interpreter can import it.
"""

import concurrent.futures
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

ROUNDS = 21
TURN_SECONDS = 0.5


def iterations_per_call(steps: int, platform: str) -> int:
    """Enough iterations of so many `steps` that a call outlasts its overhead, as in a run."""
    wanted, most = (2**15, 8) if platform == "cpu" else (2**23, 32)
    return min(max(wanted // steps, 1), most)


def compete(work: Callable[[], float], **facts: Any) -> None:
    """In a contestant. `work` waits for its result, and returns how much it has done."""
    work()
    print(json.dumps(facts), flush=True)
    for _ in sys.stdin:
        done, began = 0.0, time.perf_counter()
        while (seconds := time.perf_counter() - began) < TURN_SECONDS:
            done += work()
        print(json.dumps({"rate": done / seconds}), flush=True)


def race(commands: Mapping[str, Sequence[str]], rounds: int = ROUNDS) -> dict[str, dict[str, Any]]:
    """By name: a contestant's facts, its `rates`, and their median as `rate`."""
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        entries = dict(zip(commands, pool.map(_enter, commands.values()), strict=True))
    for _ in range(rounds):
        for process, facts in entries.values():
            if process.stdin and "failed" not in facts:
                print(file=process.stdin, flush=True)
                facts["rates"].append(float(f"{_answer(process)['rate']:.4g}"))
                facts["rate"] = statistics.median(facts["rates"])
    for process, _ in entries.values():
        process.communicate()
    return {name: facts for name, (_, facts) in entries.items()}


def _enter(command: Sequence[str]) -> tuple[subprocess.Popen, dict[str, Any]]:
    env = {**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # They share one GPU.
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = subprocess.Popen(command, cwd=Path(__file__).parents[1], env=env, **pipes)
    return process, {**_answer(process), "rates": []}


def _answer(process: subprocess.Popen) -> dict[str, Any]:
    lines = (line for line in process.stdout or () if line.startswith("{"))  # Libraries print too.
    return json.loads(next(lines, '{"failed": true}'))
