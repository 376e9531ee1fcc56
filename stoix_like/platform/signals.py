"""Handles SIGTERM, SIGHUP and Ctrl-C: at once where nothing can be lost, else at a safe point."""

import contextlib
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")

POLL_SECONDS = 0.05
_THREAD_NAME = "stoix-like background"


class Interrupted(BaseException):
    """A signal has asked the process to stop. `number` is that of the signal."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number


class Interrupts:
    """Receives SIGTERM, SIGHUP and SIGINT, and raises them as `Interrupted`."""

    def __init__(self) -> None:
        self.received = 0  # The number of the latest signal.
        self._deferred = False

    @contextlib.contextmanager
    def handled(self) -> Iterator["Interrupts"]:
        """Installs the handlers for this block, and then puts back the earlier ones.

        It does nothing outside the main thread, which alone can receive signals.
        """
        is_main = threading.current_thread() is threading.main_thread()
        numbers = [signal.SIGTERM, signal.SIGINT] if is_main else []
        if is_main and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under `nohup`.
            numbers.append(signal.SIGHUP)
        previous = {number: signal.signal(number, self._receive) for number in numbers}
        report = sys.unraisablehook

        def repeat_if_dropped(failure: Any) -> None:
            """Python drops what is raised during garbage collection, as a signal's error can be."""
            if isinstance(stop := failure.exc_value, Interrupted):
                threading.Timer(POLL_SECONDS, os.kill, (os.getpid(), stop.number)).start()
            else:
                report(failure)

        if is_main:
            sys.unraisablehook = repeat_if_dropped
        try:
            yield self
        finally:
            if is_main:
                sys.unraisablehook = report
            for number, handler in previous.items():
                signal.signal(number, handler)

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """In this block a signal is only noted, for `check` and `wait` to raise."""
        before, self._deferred = self._deferred, True
        try:
            yield
        finally:
            self._deferred = before

    def check(self) -> None:
        """Raises `Interrupted` if a signal has come."""
        if self.received:
            raise Interrupted(self.received)

    def wait(self, future: "Future[T]", seconds: float = math.inf) -> T:
        """The result of `future`, unless a signal or a `TimeoutError` comes first."""
        done, deadline = threading.Event(), time.monotonic() + seconds
        future.add_done_callback(lambda _: done.set())
        while not done.wait(POLL_SECONDS):
            self.check()
            if time.monotonic() > deadline:
                raise TimeoutError
        return future.result()

    def _receive(self, number: int, frame: FrameType | None) -> None:
        self.received = number
        if not self._deferred:
            self.check()


def in_background(function: Callable[[], T]) -> "Future[T]":
    """Calls `function` in a thread that, unlike an executor's, does not hold up the process's exit.

    Long calls go there because Python handles no signal while its main thread is inside XLA.
    """
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=_THREAD_NAME, daemon=True).start()
    return future


def background_work_remains() -> bool:
    """Whether any call that `in_background` started is still running."""
    return any(thread.name == _THREAD_NAME for thread in threading.enumerate())
