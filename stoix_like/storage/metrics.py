"""Reads and writes metrics.jsonl, which has one object of strict JSON on each line."""

import json
import os
import statistics
import time
from typing import Any

from etils.epath import Path

from stoix_like.core.errors import UsageError
from stoix_like.platform import hosts
from stoix_like.storage import files

Line = dict[str, Any]

UPLOAD_SECONDS = 10


def read_lines(path: Path) -> list[Line]:
    """The lines of a metrics file, if it exists. A last line that a crash cut short is left out."""
    written = path.read_bytes() if path.exists() else b""
    texts = written.decode("utf-8-sig", "replace").rstrip().splitlines()
    lines = []
    for number, text in enumerate(texts, 1):
        try:
            line = json.loads(text)
        except (ValueError, RecursionError):
            line = None
        if isinstance(line, dict) and isinstance(line.get("step"), int):
            lines.append(line)
        elif text.strip() and number < len(texts):
            files.refuse_lfs_pointers(path.parent, depth=1)
            raise UsageError(f"line {number} of {path} is not a JSON object with a step.")
    return lines


def evaluation_returns(lines: list[Line]) -> dict[int, float]:
    """The evaluation return at each step, averaged over the members that were evaluated there."""
    return {step: statistics.fmean(each) for step, each in returns_of_members(lines).items()}


def returns_of_members(lines: list[Line]) -> dict[int, list[float]]:
    """The evaluation returns at each step, one for each member that was evaluated there."""
    by_step: dict[int, list[float]] = {}
    for line in lines:
        if "eval/return" in line:
            by_step.setdefault(line["step"], []).append(line["eval/return"])
    return by_step


def by_member(lines: list[Line]) -> dict[int, list[Line]]:
    """Groups the lines by member. Those of a run without a population belong to member 0."""
    members: dict[int, list[Line]] = {}
    for line in lines:
        members.setdefault(line.get("member", 0), []).append(line)
    return members


class MetricsWriter:
    """Appends to a metrics file. In a bucket, which cannot append, it uploads the whole file."""

    def __init__(self, path: Path, lines: list[Line]) -> None:
        """Starts the file anew, with `lines`."""
        self._path, self._remote = path, files.is_remote(path)
        text = "".join(map(_encoded, lines))
        hosts.leader_only(files.write_atomic)(path, text)
        self._texts, self._sent_at = [text] if self._remote else [], time.monotonic()

    @hosts.leader_only
    def append(self, lines: list[Line]) -> None:
        """Adds lines: at once on a disk, and at most every `UPLOAD_SECONDS` in a bucket."""
        text = "".join(map(_encoded, lines))
        if self._remote:
            self._texts.append(text)
            if time.monotonic() - self._sent_at > UPLOAD_SECONDS:
                self.flush()
            return
        with files.reraise_as(f"{self._path} could not be written"), open(self._path, "ab") as file:
            file.write(text.encode())

    @hosts.leader_only
    def flush(self) -> None:
        """Makes all lines durable. Call it before a checkpoint, since a resume relies on them."""
        if not self._remote:
            with files.reraise_as(f"{self._path} could not be written"), open(self._path) as file:
                os.fsync(file.fileno())
        elif len(self._texts) > 1:
            files.write_atomic(self._path, text := "".join(self._texts))
            self._texts, self._sent_at = [text], time.monotonic()


def _encoded(line: Line) -> str:
    return json.dumps(line, allow_nan=False) + "\n"
