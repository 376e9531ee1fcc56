"""A checkpoint's `progress` item: its step, settings, scores and checksums, as JSON.

It is read without Orbax, which is slow to import.
"""

import contextlib
import hashlib
import json
from collections.abc import Mapping
from typing import Any

from etils.epath import Path

from stoix_like.core.errors import Unreadable, UsageError
from stoix_like.storage import files

Progress = dict[str, Any]

# Release 0.1.0 wrote these keys and no others, so their names are all that can be checked there.
_UNSEALED = {"format_version", "step", "wall_s", "tallies", "diverged", "learning_from"}
_UNSEALED |= {"has_replay", "system", "spec", "config", "checksums"}


def digest(content: Any) -> str:
    """A checksum of plain data, which does not depend on how a file lays it out."""
    canonical = json.dumps(json.loads(json.dumps(content, default=str)), sort_keys=True)
    return hashlib.sha256(canonical.encode()).hexdigest()[:16]


def sealed(facts: Mapping[str, Any]) -> Progress:
    """The facts with the format version, and a `digest` by which any later change shows."""
    facts = {"format_version": files.FORMAT_VERSION, **facts}
    return {**facts, "digest": digest(facts)}


def read_progress(checkpoint: Path) -> Progress:
    """A checkpoint's progress, or `Unreadable` if it is not as it was saved."""
    try:
        progress = files.read_document(checkpoint / "progress/metadata")
    except UsageError as error:
        files.refuse_lfs_pointers(checkpoint)
        raise Unreadable(str(error)) from error
    if type(version := progress.get("format_version")) is int and version > files.FORMAT_VERSION:
        files.require_version(progress, checkpoint)
    facts = {key: value for key, value in progress.items() if key != "digest"}
    if "digest" in progress:
        intact = progress["digest"] == digest(facts)
    else:
        intact = set(facts) - {"dataset"} == _UNSEALED and version == files.FORMAT_VERSION
    if not intact:
        raise Unreadable(f"{checkpoint} cannot be read: its progress is not as it was saved")
    in_a_run = checkpoint.parent.name == "checkpoints" and checkpoint.name.isdecimal()
    if in_a_run and str(progress["step"]) != checkpoint.name:
        raise Unreadable(f"{checkpoint} cannot be read: its progress has step {progress['step']}")
    return progress


def steps_in(folder: Path) -> list[int]:
    """The entries of `folder` whose names are whole numbers, in rising order."""
    names = (path.name for path in files.children(folder))
    return sorted(int(name) for name in names if name.isdecimal() and name == str(int(name)))


def newest_progress(folder: Path) -> Progress | None:
    """The progress of the newest checkpoint in `folder` for which it can be read, if any."""
    for step in reversed(steps_in(folder)):
        with contextlib.suppress(Unreadable):
            return read_progress(folder / str(step))
    return None
