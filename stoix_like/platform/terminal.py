"""Writes to the terminal: tables, and a live progress bar that is plain lines in a file."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

import rich.console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

QUIET_SECONDS = 30  # Without a terminal, the longest wait for a line.


def duration(seconds: float) -> str:
    """A length of time in words, such as `2 min 05 s`."""
    minutes, whole = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60:02} min"
    return f"{minutes} min {whole:02} s" if minutes else f"{whole} s"


def score(value: float | None) -> str:
    """A return with as many digits as are worth reading, or a dash if there is none."""
    if value is None:
        return "-"
    return f"{value:,.1f}" if abs(value) >= 10 else f"{value:.3g}"


class Outlet:
    """A standard stream that may go away, as with `| head` or a dropped ssh, and never raises."""

    def __init__(self, stream: Any) -> None:
        self._stream, self.encoding = stream, getattr(stream, "encoding", "utf-8")

    def write(self, text: str) -> None:
        """Writes and flushes the text, if anyone is still there."""
        with self._tolerating():
            self._stream.write(text)
            self._stream.flush()

    def flush(self) -> None:
        """Does nothing, as `write` has."""

    def isatty(self) -> bool:
        """Whether it is a terminal."""
        with self._tolerating():
            return self._stream.isatty()
        return False

    @contextlib.contextmanager
    def _tolerating(self) -> Iterator[None]:
        try:
            yield
        except OSError:  # From now on the task's own prints go nowhere too, and do not fail.
            with contextlib.suppress(OSError), open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
        except (ValueError, AttributeError):  # It is closed, or is None.
            pass


def tell(text: str) -> None:
    """Prints a line on standard error."""
    Outlet(sys.stderr).write(f"{text}\n")


class Console:
    """Prints text as it is, with no markup. Unless it is `shown`, it prints nothing."""

    def __init__(self, shown: bool = True) -> None:
        plain = {"markup": False, "highlight": False, "emoji": False, "force_jupyter": False}
        self._out: Any = Outlet(sys.stdout)
        self._rich = rich.console.Console(file=self._out, quiet=not shown, **plain)  # type: ignore[arg-type]
        self._bar: Progress | None = None
        self._last_line = time.monotonic()

    def say(self, text: str) -> None:
        """Prints a line, above the bar if there is one."""
        self._rich.print(text, soft_wrap=True)
        self._last_line = time.monotonic()

    def table(self, heading: str, rows: Mapping[str, str]) -> None:
        """Prints a heading, and under it each row's name and text."""
        lines = (
            f"  {name:<11} {text}".replace("\n", "\n" + " " * 14) for name, text in rows.items()
        )
        self.say("\n".join([heading, *lines]))

    def start_bar(self, text: str) -> None:
        """Shows a live bar with this text on a terminal, and anywhere else just prints the text."""
        if self._rich.quiet or not self._out.isatty():
            self.say(text)
            return
        column = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True))
        self._bar = Progress(
            BarColumn(None), column, console=self._rich, transient=True, refresh_per_second=5
        )
        self._task = self._bar.add_task(text, total=None)
        self._bar.start()

    def stop_bar(self) -> None:
        """Removes the bar, if there is one."""
        if bar := self._bar:
            self._bar = None
            bar.stop()

    def progress(
        self, step: int, total: int, rate: float, result: str, left: float, evaluated: bool
    ) -> None:
        """Shows how far the run is, and the seconds `left`. `result` is new if `evaluated`."""
        done = f"{min(step, total):>{len(f'{total:,}')},}/{total:,}"
        text = f"{done}  {rate:,.0f} steps/s  {result}  {duration(left)} left"
        if self._bar:
            self._bar.update(self._task, completed=step, total=total, description=text)
        elif evaluated or time.monotonic() - self._last_line > QUIET_SECONDS:
            self.say(f"step {text}")
