"""A run's folder: who may write to it, and its two description files. It holds no absolute path."""

import contextlib
import dataclasses
import fcntl
import itertools
import json
import os
import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml

from stoix_like.core.errors import UsageError
from stoix_like.experiment.config import RunConfig

FORMAT_VERSION = 1
DEFAULT_PARENT = Path("runs")


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    @classmethod
    def at(cls, text: str) -> Self:
        if "://" in text:
            raise UsageError(f"{text} is not a local folder, which a run directory must be.")
        return cls(Path(os.path.expanduser(text)))

    @classmethod
    def fresh(cls, label: str) -> Self:
        """A new folder under `runs/`. Making it is the test of whether its name is free."""
        stem = re.sub(r"[^a-z0-9_]+", "-", label.lower()) + time.strftime("-%Y%m%d-%H%M%S")
        with _blaming_run_dir(DEFAULT_PARENT):
            DEFAULT_PARENT.mkdir(exist_ok=True)
            for number in itertools.count(1):
                path = DEFAULT_PARENT / (stem if number == 1 else f"{stem}-{number}")
                with contextlib.suppress(FileExistsError):
                    path.mkdir()
                    break
        return cls(path)

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def curve(self) -> Path:
        return self.path / "learning_curve.png"

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Makes the folder and keeps other writers out. The lock dies with its process."""
        with _blaming_run_dir(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("w")
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UsageError(f"another process is training in run_dir={self.path}.") from None
            yield

    def read_config(self) -> dict[str, Any] | None:
        """The saved settings, or None if no run has started here."""
        info = self.read_info()
        if info is not None and os.path.exists(self.path / "config.yaml"):
            return _read(self.path / "config.yaml", yaml.safe_load)
        for path in (self.path / "config.yaml", self.metrics, self.checkpoints):
            if os.path.exists(path):
                missing = "run.json" if info is None else "config.yaml"
                raise UsageError(f"{self.path} has {path.name} but no {missing}: it is not a run.")
        return None

    def read_info(self) -> dict[str, Any] | None:
        if not os.path.exists(file := self.path / "run.json"):
            return None
        info = _read(file, json.loads)
        if (version := info.get("format_version")) != FORMAT_VERSION:
            raise UsageError(
                f"{file} has format_version {version}, and this release reads {FORMAT_VERSION}."
            )
        return info

    def write_config(self, config: RunConfig) -> None:
        values = dataclasses.asdict(config)
        del values["run_dir"]
        write_whole(self.path / "config.yaml", yaml.safe_dump(values, sort_keys=False))

    def write_info(self, info: Mapping[str, Any]) -> None:
        text = json.dumps({"format_version": FORMAT_VERSION, **info}, indent=2, allow_nan=False)
        write_whole(self.path / "run.json", text + "\n")


def write_whole(path: Path, text: str) -> None:
    """A reader, or a crash, finds the old file or the new one and never a part."""
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def _read(path: Path, load: Any) -> dict[str, Any]:
    try:
        content = load(path.read_bytes())  # As bytes, so that the parser sees to BOMs and UTF-16.
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise UsageError(f"{path} cannot be read: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict):
        raise UsageError(f"{path} cannot be read: it should hold keys and values.")
    return content


@contextlib.contextmanager
def _blaming_run_dir(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = "a file is in the way" if isinstance(error, FileExistsError) else error.strerror
        raise UsageError(f"run_dir={path} cannot be written: {cause}.") from error
