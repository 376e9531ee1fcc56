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

from stoix_like.core.errors import CheckpointsLost, UsageError
from stoix_like.platform import hosts
from stoix_like.storage import files, lock, progress

DEFAULT_PARENT = Path("runs")
MAX_RETURNS = 10**7  # In evaluation.json, over all members.
MAX_EVALUATION_BYTES = 2**29  # Room for that many.
_HEADER = "# To change a setting, give it on the command line. Checksum of this file: "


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
    def config(self) -> Path:
        """The file of settings."""
        return self.path / "config.yaml"

    @property
    def metrics(self) -> Path:
        """The file of metric lines."""
        return self.path / "metrics.jsonl"

    @property
    def checkpoints(self) -> Path:
        """The folder that has a checkpoint for each saved step."""
        return self.path / "checkpoints"

    @property
    def profile(self) -> Path:
        """The folder of the profiler's traces, as XProf and TensorBoard expect it."""
        return self.path / "profile"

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
        """The content of config.yaml, or None if no run has started here."""
        own = (self.metrics, self.checkpoints, self.curve, self.config)
        # In this order, as a run that is starting writes run.json, config.yaml and then the rest.
        present, info = [path for path in own if path.exists()], self.read_info()
        if info is not None and self.config in present:
            return files.read_document(self.config)
        if present:
            missing = "run.json" if info is None else "config.yaml"
            has = self.config if self.config in present else present[0]
            raise UsageError(f"{self.path} has {has.name} but no {missing}: it is not a run.")
        return None

    def is_config_intact(self, values: Mapping[str, Any]) -> bool | None:
        """Whether these, read from config.yaml, have its checksum. None if it has none."""
        found = re.search(re.escape(_HEADER.encode()) + rb"(\w*)", self.config.read_bytes())
        return found[1].decode() == progress.digest(values) if found else None

    def read_evaluation(self) -> dict[str, Any]:
        """The content of evaluation.json, which is empty if there is no such file."""
        exists = self.evaluation.exists()
        return files.read_document(self.evaluation, MAX_EVALUATION_BYTES) if exists else {}

    def require_nothing_lost(self, info: Mapping[str, Any]) -> None:
        """For a run without checkpoints, refuses to go on if its run.json shows that it had any."""
        folder, local = self.checkpoints, not files.is_remote(self.path)
        if local and os.path.islink(folder) and not folder.exists():
            raise CheckpointsLost(
                f"{folder} is a link to {os.readlink(folder)}, which does not exist. Is its disk"
                " mounted? Nothing was changed."
            )
        ended = info.get("status") in ("finished", "interrupted")
        began_to_save = info.get("status") == "running" and local and not folder.is_dir()
        if info.get("has_checkpoint") or (info.get("step") and (ended or began_to_save)):
            raise CheckpointsLost(
                f"the run in {self.path} reached step {info.get('step')}, but {folder} has no"
                " checkpoint. Nothing was changed. Put them back, or to start again from step 0"
                " choose another run_dir."
            )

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
        text = yaml.safe_dump(unshared, sort_keys=False)
        files.write_atomic(self.config, f"{_HEADER}{progress.digest(unshared)}\n{text}")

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
