"""Optional copies of the metrics, for TensorBoard and for Weights & Biases.

Each logger works in a thread of its own, so that none can stop a run or hold it up.
"""

import concurrent.futures
import dataclasses
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from stoix_like.config.schema import RunConfig
from stoix_like.core.errors import UsageError, first_line
from stoix_like.experiment.callbacks.base import Callback, Ending, RunContext
from stoix_like.platform.signals import POLL_SECONDS, in_background
from stoix_like.storage import files
from stoix_like.storage.metrics import Line
from stoix_like.storage.run_directory import RunDirectory

MAX_WAITING = 20_000  # Lines that a logger may fall behind by, before it is given up.
PATIENCE = 20.0  # Seconds for which a run waits for a logger, at its start and at its end.
HURRIED_PATIENCE = 3.0  # At the end of a run that has been told to stop.


def loggers_for(context: RunContext, warn: Callable[[str], None]) -> list[Callback]:
    """The loggers that the `log.*` settings ask for. `warn` is told if one is given up."""
    config = context.experiment.config
    kinds = {"tensorboard": TensorBoardLogger, "wandb": WandbLogger}
    return [
        Detached(kind(config, context.directory), f"log.{name}", warn)
        for name, kind in kinds.items()
        if getattr(config.log, name)
    ]


class Detached(Callback):
    """Passes a run's start, lines and end to a logger's thread, until that fails or lags."""

    def __init__(self, logger: Callback, name: str, warn: Callable[[str], None]) -> None:
        self._logger, self._name, self._warn = logger, name, warn
        self._events: queue.SimpleQueue[Line | Ending] = queue.SimpleQueue()
        self._thread: concurrent.futures.Future | None = None  # None unless it is at work.

    def on_start(self, step: int) -> None:
        """Waits a little for the logger to open, so that a missing account is told at once."""
        opened = threading.Event()
        self._thread = thread = in_background(lambda: self._serve(step, opened))
        deadline = time.monotonic() + PATIENCE
        while not (opened.wait(POLL_SECONDS) or thread.done() or time.monotonic() > deadline):
            pass
        if thread.done() and isinstance(error := thread.exception(), UsageError):
            self._thread = None
            raise error

    def on_metrics(self, line: Line) -> None:
        """Queues the line."""
        if self._thread and (self._thread.done() or self._events.qsize() > MAX_WAITING):
            self._give_up()
        if self._thread:
            self._events.put(line)

    def on_end(self, ending: Ending) -> None:
        """Waits a little for the logger to finish."""
        if self._thread:
            self._events.put(ending)
            concurrent.futures.wait([self._thread], HURRIED_PATIENCE if ending.brief else PATIENCE)
            if not self._thread.done() or self._thread.exception():
                self._give_up()

    def _serve(self, step: int, opened: threading.Event) -> None:
        self._logger.on_start(step)
        opened.set()
        while not isinstance(event := self._events.get(), Ending):
            self._logger.on_metrics(event)
        self._logger.on_end(event)

    def _give_up(self) -> None:
        thread, self._thread = self._thread, None
        error = thread.exception() if thread and thread.done() else None
        cause = first_line(error) if error else "it does not respond"
        self._warn(f"{self._name} has stopped: {cause}. metrics.jsonl still gets every line.")


@dataclasses.dataclass
class _Logger(Callback):
    config: RunConfig
    directory: RunDirectory
    _writer: Any = None  # The library's own, once training has started.


class TensorBoardLogger(_Logger):
    """Writes to `tensorboard/`. It avoids `SummaryWriter`, whose thread hides a failed write."""

    def on_start(self, step: int) -> None:
        """Opens a new file, which hides what a crashed run wrote after `step`."""
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import SessionLog

        folder = files.make_folder(self.directory.path / "tensorboard")
        self._writer = EventsWriter(f"{folder}/events", f".{time.time_ns()}")
        self._write(step + 1, session_log=SessionLog(status=SessionLog.START))

    def on_metrics(self, line: Line) -> None:
        """Writes each of the line's numbers as a scalar."""
        from tensorboardX.summary import scalar

        for name, value in _scalars(line).items():
            self._write(line["step"], summary=scalar(name, value))
        if not files.is_remote(self.directory.path):  # There, a flush would upload the whole file.
            self._writer.flush()

    def on_end(self, ending: Ending) -> None:
        """Closes the file."""
        self._writer.close()

    def _write(self, step: int, **content: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event

        self._writer.write_event(Event(wall_time=time.time(), step=step, **content))


class WandbLogger(_Logger):
    """Sends to Weights & Biases. Its files hold absolute paths, so they are kept out of the run."""

    def on_start(self, step: int) -> None:
        """Starts or resumes the W&B run that has this run's id."""
        import wandb

        log = self.config.log
        try:
            self._writer = wandb.init(
                project=log.wandb_project,
                entity=log.wandb_entity,
                name=log.wandb_name or self.directory.path.name,
                group=log.wandb_group,
                tags=log.wandb_tags or None,
                id=(self.directory.read_info() or {})["id"],
                resume="allow",
                settings=wandb.Settings(silent=True, console="off"),
            )
        except (wandb.errors.UsageError, wandb.errors.AuthenticationError) as error:
            raise UsageError(
                f"log.wandb=true: {error} To log without an account, set WANDB_MODE=offline."
            ) from error
        self._writer.config.update(dataclasses.asdict(self.config), allow_val_change=True)
        self._writer.define_metric("*", step_metric="step")

    def on_metrics(self, line: Line) -> None:
        """Sends the line's numbers."""
        self._writer.log({"step": line["step"], **_scalars(line)})

    def on_end(self, ending: Ending) -> None:
        """Finishes the W&B run, with an exit code of 0 only if this run has finished."""
        self._writer.finish(exit_code=0 if ending.status == "finished" else 1)


def _scalars(line: Line) -> dict[str, float]:
    whose = f"/member_{line['member']}" if "member" in line else ""
    return {name + whose: x for name, x in line.items() if "/" in name and x is not None}
