"""Lists the members and checkpoints of our own runs, and reads a whole learner state."""

import dataclasses
from collections.abc import Iterator
from typing import Any, TypeVar

import jax
from etils.epath import Path

from stoix_like.config import population
from stoix_like.core.errors import UsageError
from stoix_like.policies.readers import runs
from stoix_like.policies.request import Request
from stoix_like.storage import checkpoints
from stoix_like.storage.progress import newest_progress, read_progress
from stoix_like.storage.run_directory import RunDirectory

R = TypeVar("R", bound=Request)


def every_request(path: Path, request: R) -> Iterator[R]:
    """A request for each policy that `all` stands for: by member, and then by step."""
    run = _run_at(path)
    if run is None:
        settings = read_progress(path)["config"]
    else:
        settings = (newest_progress(run.checkpoints) or {}).get("config") or run.read_config() or {}
    members: Any = [request.member]
    if str(request.member) == "all":
        members = range(len(population.members_in(settings)))
    for member in members:
        names = [request.checkpoint]
        if (request.checkpoint or "").lower() == "all":
            own = run and (run.member(member or 0) if run.member(0).path.exists() else run)
            steps = checkpoints.saved_steps(own.checkpoints) if own else []
            names = [str(step) for step in steps] or [None]
        yield from (dataclasses.replace(request, member=member, checkpoint=x) for x in names)


def read(path: Path, request: Request) -> tuple[dict[str, Any], list[str]]:
    """The requested learner state as plain data, and a note for each checkpoint passed over."""
    if (run := _run_at(path)) is None:
        request.refuse_choice(path, read_progress(path)["step"])
        return _read(path, request), []
    if run.member(0).path.exists():
        count = len(population.members_in(run.read_config() or {}))
        if request.member is None:
            raise UsageError(f"each of the {count:,} members of {path} has its own. Give member=.")
        own = run.member(request.choose_member(path, count))
        return read(own.path, dataclasses.replace(request, member=None))
    if step := runs.chosen_step(run, request):
        return _read(run.checkpoints / str(step), request), []
    state, faults = checkpoints.newest_readable(run.checkpoints, lambda x: _read(x, request))
    return state, [f"{fault}. An earlier one is used instead." for fault in faults.values()]


def _read(checkpoint: Path, request: Request) -> dict[str, Any]:
    count = len(population.members_in(read_progress(checkpoint)["config"]))
    index, state = request.choose_member(checkpoint, count), checkpoints.read_plain(checkpoint)
    whole = count == 1 or request.member is None
    return state if whole else jax.tree.map(lambda x: x[index], state)


def _run_at(path: Path) -> RunDirectory | None:
    """The run at `path`, or None if that is one of our checkpoints."""
    if (path / "run.json").exists():
        return RunDirectory(path)
    if not runs.is_checkpoint(path):
        raise UsageError(f"{path} is neither a run directory nor one of a run's checkpoints.")
    return None
