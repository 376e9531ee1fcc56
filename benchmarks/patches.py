"""What each patch that is there for speed gains, and each `compile_effort`, on one short run.

python -m benchmarks.patches
"""

import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import measure
from stoix_like.storage.files import path_of
from stoix_like.storage.metrics import read_lines

ROUNDS = 5
SETTINGS = ("env=gymnax/cartpole", "total_steps=200000", "eval.every_steps=100000")
# By patch, the code that takes it out.
WITHOUT = {
    "none": "",
    "unrolled threefry": "patches._unrolled_threefry = contextlib.nullcontext",
    "deferred imports": "patches.deferred_imports = lambda *_: contextlib.nullcontext()",
    "garbage collector": "gc.set_threshold(700)",
    "program cache": "import stoix_like.experiment.programs as x; x.is_predictable = lambda _: 0",
    "full effort, for low": "sys.argv.append('compile_effort=low')",
    "full effort, for least": "sys.argv.append('compile_effort=least')",
}
COMMAND = """
import contextlib, gc, runpy, sys
from stoix_like.platform import patches
patches.prepare_command()
{change}
runpy.run_module("systems.vmpo", run_name="__main__", alter_sys=True)
"""


def cold_and_warm(patch: str) -> dict[str, Any]:
    """The same run twice: with an empty compilation cache, and then with what that one left."""
    result: dict[str, Any] = {"without": patch}
    with tempfile.TemporaryDirectory() as scratch:
        for start in ("cold", "warm"):
            run, code = Path(scratch, start), COMMAND.format(change=WITHOUT[patch])
            command = [sys.executable, "-c", code, *SETTINGS, f"run_dir={run}"]
            result[start] = measure.timed(command, f"{scratch}/cache")[1]["seconds"]
        rates = [
            line.get("train/steps_per_s") for line in read_lines(path_of(run / "metrics.jsonl"))
        ]
    return result | {"steps_per_s": list(filter(None, rates))[-1]}


def main() -> None:
    runs = [cold_and_warm(patch) for _ in range(ROUNDS) for patch in WITHOUT]
    measure.save("patches", runs)
    columns = ("cold", "warm", "steps_per_s")
    medians = (
        [
            patch,
            *(
                statistics.median(x[name] for x in measure.matching(runs, without=patch))
                for name in columns
            ),
        ]
        for patch in WITHOUT
    )
    measure.show(("without", *columns), *medians)


if __name__ == "__main__":
    main()
