"""A run's folder: the names of its files, its lock, and its config.yaml and run.json."""

import contextlib
import itertools
import json
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import yaml
from etils.epath import Path

from stoix_like.core.errors import UsageError
from stoix_like.platform import hosts
from stoix_like.storage import files, lock

DEFAULT_PARENT = Path("runs")


@dataclass(frozen=True)
class RunDirectory:
    """The folder of one run. Nothing in it holds an absolute path, so it can be moved."""

    path: Path

    @classmethod
    def at(cls, text: str | os.PathLike) -> Self:
        """The run directory at a local or `gs://` path, which need not exist yet."""
        return cls(files.path_of(text))

    @classmethod
    def fresh(cls, label: str) -> Self:
        """Creates a new folder under `runs/`, named by `label` and the time.

        Creating it is the test of whether a name is free, so simultaneous runs cannot collide.
        """
        stem = re.sub(r"[^a-z0-9_]+", "-", label.lower())[:80] + time.strftime("-%Y%m%d-%H%M%S")
        with _blaming_run_dir(DEFAULT_PARENT):
            DEFAULT_PARENT.mkdir(exist_ok=True)
            for number in itertools.count(1):
                path = DEFAULT_PARENT / (stem if number == 1 else f"{stem}-{number}")
                with contextlib.suppress(FileExistsError):
                    os.mkdir(path)
                    break
        return cls(path)

    @property
    def metrics(self) -> Path:
        """The file of metric lines."""
        return self.path / "metrics.jsonl"

    @property
    def checkpoints(self) -> Path:
        """The folder that has a checkpoint for each saved step."""
        return self.path / "checkpoints"

    @property
    def curve(self) -> Path:
        """The picture of the learning curve."""
        return self.path / "learning_curve.png"

    @property
    def evaluation(self) -> Path:
        """The scores of a sweep's final evaluation."""
        return self.path / "evaluation.json"

    @property
    def failure_report(self) -> Path:
        """The findings of a sweep's diagnosis."""
        return self.path / "failure_report.json"

    def member(self, index: int) -> Self:
        """A member's own run directory, which exists only if members train one after another."""
        return type(self)(self.path / "members" / str(index))

    @contextlib.contextmanager
    def claimed(self) -> Iterator[Callable[[], None]]:
        """Creates the folder and locks it, yielding the check of `lock.held`. Collective."""

        def claim() -> Callable[[], None]:
            with _blaming_run_dir(self.path):
                held = lock.held(files.make_folder(self.path)) if hosts.is_leader() else None
                return stack.enter_context(held) if held else lambda: None

        with contextlib.ExitStack() as stack:
            yield hosts.raise_together(claim)

    def read_config(self) -> dict[str, Any] | None:
        """The saved settings, or None if no run has started here."""
        info = self.read_info()
        if info is not None and (self.path / "config.yaml").exists():
            return files.read_document(self.path / "config.yaml")
        for path in (self.path / "config.yaml", self.metrics, self.checkpoints):
            if path.exists():
                missing = "run.json" if info is None else "config.yaml"
                raise UsageError(f"{self.path} has {path.name} but no {missing}: it is not a run.")
        return None

    def read_info(self) -> dict[str, Any] | None:
        """The content of run.json, such as the status and step, or None if there is none."""
        with files.reraise_as(f"{self.path} cannot be reached", UsageError):
            if not (file := self.path / "run.json").exists():
                return None
        files.require_version(info := files.read_document(file), file)
        return info

    @hosts.leader_only
    def write_config(self, values: Mapping[str, Any]) -> None:
        """Writes the resolved settings to config.yaml."""
        unshared = json.loads(json.dumps(values))  # YAML would write a shared list as an alias.
        files.write_atomic(self.path / "config.yaml", yaml.safe_dump(unshared, sort_keys=False))

    @hosts.leader_only
    def write_info(self, info: Mapping[str, Any]) -> None:
        """Writes run.json, adding the format version."""
        files.write_json(self.path / "run.json", {"format_version": files.FORMAT_VERSION, **info})


@contextlib.contextmanager
def _blaming_run_dir(path: Path) -> Iterator[None]:
    with files.reraise_as(f"run_dir={path} cannot be written", UsageError):
        try:
            yield
        except FileExistsError:
            raise OSError("a file is in the way") from None
