"""Reads and writes metrics.jsonl, which has one object of strict JSON on each line.

The file can be far larger than memory, so it is read as a stream.
"""

import collections
import io
import json
import os
import statistics
import tempfile
import time
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from etils.epath import Path

from stoix_like.core.errors import UsageError
from stoix_like.platform import hosts
from stoix_like.storage import files

Line = dict[str, Any]

UPLOAD_SECONDS = 10
MAX_LINE = 2**20  # In characters.
SAMPLE_LINES, SAMPLE_LINES_EACH = 4000, 400  # The most in a sample: in all, or else for a member.


class Tally(NamedTuple):
    """How many lines there are, and their CRC-32. A checkpoint records it, to notice a change."""

    lines: int = 0
    checksum: int = 0

    def after(self, line: Line) -> "Tally":
        """The tally with one more line."""
        return Tally(self.lines + 1, zlib.crc32(json.dumps(line).encode(), self.checksum))


def iter_lines(path: Path) -> Iterator[Line]:
    """The lines of a metrics file, if it exists. A last line that a crash cut short is left out."""
    if not path.exists():
        return
    raw: Any = path.open("rb")
    with io.TextIOWrapper(raw, "utf-8-sig", "replace") as file:
        damaged = 0
        for number, text in enumerate(iter(lambda: file.readline(MAX_LINE), ""), 1):
            if not text.strip():
                continue
            if damaged:
                files.refuse_lfs_pointers(path.parent, depth=1)
                raise UsageError(f"line {damaged} of {path} is not a JSON object with a step.")
            try:
                line = json.loads(text)
            except (ValueError, RecursionError):
                line = None
            if isinstance(line, dict) and isinstance(line.get("step"), int):
                yield line
            else:
                damaged = number


def read_lines(path: Path) -> list[Line]:
    """All lines of a metrics file."""
    return list(iter_lines(path))


def sample(lines: Iterable[Line], extremes: bool = True) -> list[Line]:
    """All lines if they are few, and otherwise an even sample of them, for curves and summaries.

    It is taken from each member's training lines and from its evaluations. It has the first and the
    last of each, and with `extremes` those with the lowest and the highest return.
    """
    kept: list[tuple[int, int, Line]] = []  # With its place in the file, and in its own series.
    counts: collections.Counter = collections.Counter()
    marked: dict[tuple, tuple[int, Line]] = {}
    stride = 1
    for place, line in enumerate(lines):
        name = "eval/return" if "eval/return" in line else "train/return"
        series = (line.get("member", 0), name)
        if not counts[series] % stride:
            kept.append((place, counts[series], line))
        counts[series] += 1
        marked[series, 0] = place, line
        for sign in (-1, 1) if extremes and line.get(name) is not None else ():
            _, held = marked.get((series, sign), (place, line))
            if sign * line[name] >= sign * held[name]:
                marked[series, sign] = place, line
        if len(kept) > max(SAMPLE_LINES, SAMPLE_LINES_EACH * len(counts) // 2):
            stride *= 2
            kept = [x for x in kept if not x[1] % stride]
    chosen = {place: line for place, _, line in kept} | dict(marked.values())
    return [chosen[place] for place in sorted(chosen)]


def evaluation_returns(lines: Iterable[Line]) -> dict[int, float]:
    """The evaluation return at each step, averaged over the members that were evaluated there."""
    return {step: statistics.fmean(each) for step, each in returns_of_members(lines).items()}


def returns_of_members(lines: Iterable[Line]) -> dict[int, list[float]]:
    """The evaluation returns at each step, one for each member that was evaluated there."""
    by_step: dict[int, list[float]] = {}
    for line in lines:
        if "eval/return" in line:
            by_step.setdefault(line["step"], []).append(line["eval/return"])
    return by_step


def by_member(lines: Iterable[Line]) -> dict[int, list[Line]]:
    """Groups the lines by member. Those of a run without a population belong to member 0."""
    members: dict[int, list[Line]] = {}
    for line in lines:
        members.setdefault(line.get("member", 0), []).append(line)
    return members


class MetricsWriter:
    """Appends to a metrics file. A bucket cannot append, so it is sent a local copy of it whole.

    Only process 0 writes, and only its `tally` counts.
    """

    def __init__(self, path: Path, lines: Iterable[Line]) -> None:
        """Starts the file anew with `lines`, which may be a stream from that same file."""
        self._path, self.tally, self._sent = path, Tally(), -1
        self._copy = tempfile.TemporaryFile() if files.is_remote(path) else None  # noqa: SIM115
        if not hosts.is_leader():
            return
        if self._copy:
            self._copy.writelines(map(self._counted, lines))
            self.flush()
        else:
            files.write_atomic(path, map(self._counted, lines))

    @hosts.leader_only
    def append(self, lines: list[Line]) -> None:
        """Adds lines: at once on a disk, and at most every `UPLOAD_SECONDS` in a bucket."""
        written = b"".join(map(self._counted, lines))
        with files.reraise_as(f"{self._path} could not be written"):
            if not self._copy:
                with open(self._path, "ab") as file:
                    file.write(written)
                return
            self._copy.write(written)
        if time.monotonic() - self._sent_at > UPLOAD_SECONDS:
            self.flush()

    @hosts.leader_only
    def flush(self) -> None:
        """Makes all lines durable. Call it before a checkpoint, which counts them."""
        if not self._copy:
            with files.reraise_as(f"{self._path} could not be written"), open(self._path) as file:
                os.fsync(file.fileno())
        elif self._sent != self.tally.lines:
            self._copy.seek(0)
            files.write_atomic(self._path, self._copy)
            self._sent, self._sent_at = self.tally.lines, time.monotonic()

    def _counted(self, line: Line) -> bytes:
        self.tally = self.tally.after(line)
        return json.dumps(line, allow_nan=False).encode() + b"\n"
