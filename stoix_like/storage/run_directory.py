"""A run's folder: who may write to it, and its two description files. It holds no absolute path."""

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
    path: Path

    @classmethod
    def at(cls, text: str | os.PathLike) -> Self:
        return cls(files.path_of(text))

    @classmethod
    def fresh(cls, label: str) -> Self:
        """A new folder under `runs/`. Making it is the test of whether its name is free."""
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
        return self.path / "metrics.jsonl"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def curve(self) -> Path:
        return self.path / "learning_curve.png"

    @property
    def evaluation(self) -> Path:
        """A sweep's final evaluation."""
        return self.path / "evaluation.json"

    @property
    def failure_report(self) -> Path:
        return self.path / "failure_report.json"

    def member(self, index: int) -> Self:
        """Where the members of a run train one after another, each is a run of its own."""
        return type(self)(self.path / "members" / str(index))

    @contextlib.contextmanager
    def claimed(self) -> Iterator[Callable[[], None]]:
        """Collective. Makes the folder and keeps other runs out, as `lock.held` does."""

        def claim() -> Callable[[], None]:
            with _blaming_run_dir(self.path):
                held = lock.held(files.made(self.path)) if hosts.is_leader() else None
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
        with files.failing_as(f"{self.path} cannot be reached", UsageError):
            if not (file := self.path / "run.json").exists():
                return None
        files.require_version(info := files.read_document(file), file)
        return info

    @hosts.leader_only
    def write_config(self, values: Mapping[str, Any]) -> None:
        unshared = json.loads(json.dumps(values))  # YAML would write a shared list as an alias.
        files.write_whole(self.path / "config.yaml", yaml.safe_dump(unshared, sort_keys=False))

    @hosts.leader_only
    def write_info(self, info: Mapping[str, Any]) -> None:
        files.write_json(self.path / "run.json", {"format_version": files.FORMAT_VERSION, **info})


@contextlib.contextmanager
def _blaming_run_dir(path: Path) -> Iterator[None]:
    with files.failing_as(f"run_dir={path} cannot be written", UsageError):
        try:
            yield
        except FileExistsError:
            raise OSError("a file is in the way") from None
