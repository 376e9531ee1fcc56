"""Runs host environments in this process or in worker processes, and reports their failures."""

import concurrent.futures
import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
import numpy as np

from stoix_like.config.schema import ActorsConfig
from stoix_like.core import spaces
from stoix_like.core.encoding import mask_width
from stoix_like.core.environment import HostTask
from stoix_like.core.errors import TaskError, first_line
from stoix_like.platform import cpu
from stoix_like.platform.signals import POLL_SECONDS
from stoix_like.runtime.sebulba import worker

T = TypeVar("T")

CLOSING_SECONDS = 0.5  # How long a worker may take to close its environments before it is killed.
_DTYPES = {spaces.Numbers: "float32", spaces.Discrete: "int32", spaces.MultiDiscrete: "int32"}


def worker_count(task: HostTask, config: ActorsConfig, envs: int) -> int:
    """How many worker processes step `envs` environments. With 0 they run in this process.

    The default is one for each core if the task's code could crash the process, and otherwise 0.
    """
    return min(len(cpu.cores()) * task.isolate if config.workers is None else config.workers, envs)


class TaskMistake(TaskError):
    """An environment does not keep to its interface. The message says what to change."""


class Pool:
    """Numbered environments that are reset and stepped in batches.

    One thread makes the calls. Another waits for it, and may `close` the pool at any time.
    """

    def __init__(self, task: HostTask, workers: int, timeout: float) -> None:
        spec, self._name, self._timeout = task.spec, task.spec.id, timeout
        parts = [
            (path, part.shape, _DTYPES.get(type(part)) or vars(part)["dtype"])
            for path, part in spaces.parts(spec.observations)
        ]
        width = mask_width(spec)
        other_masks = width > 0 and spec.masked is not None
        masking = (spec.actions, width, other_masks)
        self._recipe = worker.EnvRecipe(
            task.make, parts, *masking, dict(spec.metrics), task.schedule
        )
        self._group, self._count = worker.EnvGroup(self._recipe, self._pulse), workers
        self._workers: list[_Worker] = []
        self._starting, self._closed = threading.Lock(), False
        self._busy_with: str | None = None
        self._waited = 0.0

    def call(self, method: str, numbers: np.ndarray, arguments: Sequence) -> list[np.ndarray]:
        """Runs `EnvGroup.call` wherever the environments are. A failure becomes a `TaskError`."""
        with self._busy(method):
            if not self._count:
                return self._group.call(method, numbers.tolist(), arguments)
            return self._call_workers(method, numbers, arguments)

    def ask(self, doing: str, name: str, *arguments: Any) -> Any:
        """Calls any method of the first `EnvGroup`. `doing` names that in a failure."""
        with self._busy(doing):
            if not self._count:
                return getattr(self._group, name)(*arguments)
            (first := (self._workers or self._start())[0]).send((name, *arguments))
            return first.receive(self._pulse)

    def watch(self, calls: "concurrent.futures.Future[T]") -> T:
        """The result of another thread's `calls`, unless an environment hangs."""
        while not concurrent.futures.wait([calls], POLL_SECONDS).done:
            self.note_waiting(POLL_SECONDS)
        return calls.result()

    def note_waiting(self, seconds: float) -> None:
        """Counts time spent waiting for one environment, and raises once it passes the timeout.

        A clock is not used, as it would also count the time for which the job was suspended.
        """
        self._waited += seconds
        if (method := self._busy_with) and self._waited > self._timeout:
            raise TaskError(
                f"env={self._name} hangs: its {method} did not return within"
                f" actors.timeout={self._timeout:g} seconds."
            )

    def close(self, patient: bool = False) -> None:
        """Closes the environments and ends the workers. During a call it kills them at once.

        If it is `patient`, they have until the timeout to close, as others will then be opened.
        """
        with self._starting:
            self._closed, workers, self._workers = True, self._workers, []
        idle = self._busy_with is None
        for each in workers if idle else ():
            with contextlib.suppress(OSError):
                each.connection.send(None)
        for each in workers:
            each.end((self._timeout if patient else CLOSING_SECONDS) * idle)
        if idle:
            with contextlib.suppress(Exception):  # Its work is done, or has failed already.
                self._group.close()

    def _pulse(self) -> None:
        self._waited = 0.0

    @contextlib.contextmanager
    def _busy(self, method: str) -> Iterator[None]:
        self._waited, self._busy_with = 0.0, method
        try:
            yield
        except BaseException as error:  # Some environments call `sys.exit`.
            relayed = isinstance(error, _WorkerError)
            text, is_mistake = worker.Failure(*error.args) if relayed else worker.described(error)
            kind = TaskMistake if is_mistake else TaskError
            cause = None if relayed else error
            raise kind(f"env={self._name} failed in {method}: {text}") from cause
        finally:
            self._busy_with = None

    def _call_workers(self, method: str, numbers: np.ndarray, arguments: Sequence) -> list:
        workers, owners = self._workers or self._start(), numbers % self._count
        owned = (np.flatnonzero(owners == i) for i in range(len(workers)))
        shares = [(each, rows) for each, rows in zip(workers, owned, strict=True) if len(rows)]
        for each, rows in shares:
            each.send(("call", method, numbers[rows].tolist(), np.asarray(arguments)[rows]))
        answers = [each.receive(self._pulse) for each, _ in shares]
        order = np.argsort(np.concatenate([rows for _, rows in shares]))
        return [np.concatenate(column)[order] for column in zip(*answers, strict=True)]

    def _start(self) -> list["_Worker"]:
        try:
            pickled = cloudpickle.dumps(self._recipe)
        except Exception as error:
            problem = f"it cannot be sent to a worker: {first_line(error)}."
            advice = "With actors.workers=0 it stays in this process."
            raise _WorkerError(f"{problem} {advice}") from None
        with self._starting:
            if self._closed:
                raise _WorkerError("the run is over")
            self._workers = workers = [_Worker() for _ in range(self._count)]
        for each in workers:
            each.send((sys.path, pickled))
        return workers


class _WorkerError(Exception):
    """A worker process failed. Its arguments are the fields of a `worker.Failure`."""


class _Worker:
    """A worker process and the connection to it.

    It is a new interpreter, as a fork of a process with threads can deadlock. It does not import
    the user's `__main__`.
    """

    def __init__(self) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        path = [str(Path(worker.__file__).parents[3]), *filter(None, [os.getenv("PYTHONPATH")])]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", worker.__name__, str(theirs.fileno())],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(path), "JAX_PLATFORMS": "cpu"},
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def send(self, message: Any) -> None:
        """Sends a message. If the process has died, the next `receive` reports it."""
        with contextlib.suppress(ConnectionError):
            self.connection.send(message)

    def receive(self, pulse: Callable[[], None]) -> Any:
        """Waits for the answer to a call, and raises `_WorkerError` if the worker fails.

        The process is polled too, as a child of it could hold the connection open after it died.
        """
        try:
            answer = None
            while answer is None:
                if self.connection.poll(0.5):
                    answer = self.connection.recv()
                    pulse()
                elif self._process.poll() is not None:
                    raise EOFError
        except (EOFError, OSError):
            code = self._process.wait()
            how = f"died of {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
            raise _WorkerError(f"its worker process {how}.") from None
        if isinstance(answer, worker.Failure):
            raise _WorkerError(*answer)
        return answer

    def end(self, patience: float) -> None:
        """Waits up to `patience` seconds for the process, then kills its whole process group."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()
