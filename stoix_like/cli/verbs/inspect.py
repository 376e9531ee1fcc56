"""`stoix-like inspect` lists the arrays of any Orbax checkpoint."""

import itertools
from dataclasses import dataclass
from typing import Any

from rich.filesize import decimal

from stoix_like.core.errors import UsageError
from stoix_like.core.settings import setting
from stoix_like.platform import cpu
from stoix_like.policies.readers import opening
from stoix_like.policies.request import Request
from stoix_like.storage import checkpoints, inspection, progress
from stoix_like.storage.run_directory import RunDirectory

PATHS = "PATH"


@dataclass(frozen=True)
class Options:
    """The keys of `stoix-like inspect`."""

    checkpoint: str | None = setting(
        None, "Which of a run's checkpoints: `last` (the default), `best` or a step.", text=True
    )


def run(paths: list[str], options: Options, overrides: dict[str, Any]) -> dict[str, Any]:
    """Finds the checkpoint that the path and the options name, and describes its arrays."""
    cpu.skip_absent_tpu()
    path, request = opening.existing_path(paths[0]), Request(options.checkpoint)
    directory = RunDirectory(path)
    if directory.member(0).path.exists():
        raise UsageError(f"each member has its own checkpoints: inspect {directory.member(0).path}")
    if directory.read_info() is not None:
        path, steps = directory.checkpoints, checkpoints.saved_steps(directory.checkpoints)
        best = checkpoints.best_step(path, directory.metrics) if options.checkpoint else None
        path /= str(request.choose_step(directory.path, steps, best) or steps[-1])
    elif steps := [x for x in progress.steps_in(path) if (path / str(x)).is_dir()]:
        path /= str(request.choose_step(path, steps, None) or steps[-1])
    else:
        request.refuse_choice(path, None)
    return inspection.inspect(path)


def show(result: dict[str, Any]) -> None:
    """Prints a line for each array, with its whole path so that it can be searched for."""
    items = itertools.groupby(result["leaves"], lambda leaf: leaf["item"])
    for tree, (_, group) in zip(result["trees"], items, strict=False):
        leaves = list(group)
        size = sum(leaf["bytes"] or 0 for leaf in leaves)
        print(f"{tree}: {len(leaves):,} entries" + f", {decimal(size)}" * bool(size))
        width = max(len(leaf["path"]) for leaf in leaves)
        for leaf in leaves:
            facts = "(empty)" * leaf["empty"]
            if leaf["shape"] is not None:
                facts = f"{leaf['dtype']:<8} {leaf['shape']!s:<18} {decimal(leaf['bytes']):>10}"
            print(f"  {leaf['path']:<{width}}  {facts}".rstrip())
