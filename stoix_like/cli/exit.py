"""Turns the way that a command ends into a message and an exit status."""

import gc
import io
import os
import signal
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

from stoix_like.core.errors import RunError, UsageError
from stoix_like.platform.signals import Interrupted, Interrupts, background_work_remains
from stoix_like.platform.terminal import Outlet, tell

FAILED, MISUSED, SIGNALLED = 1, 2, 128


def status_of(command: Callable[[], object]) -> int:
    """Runs a command, prints its error if it fails, and returns the exit status.

    The status is 0 on success, 1 for a failure, 2 for a mistake in the arguments, and 128 plus the
    signal's number after a signal.
    """
    try:
        with Interrupts().handled():
            command()
    except (UsageError, RunError) as error:
        tell(f"error: {error}")
        return MISUSED if isinstance(error, UsageError) else FAILED
    except Interrupted as stop:
        return SIGNALLED + stop.number
    except BrokenPipeError:  # As in `--help | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return SIGNALLED + signal.SIGPIPE
    except Exception:
        tell(traceback.format_exc().rstrip())
        return FAILED
    return 0


def run_and_exit(command: Callable[[], object]) -> NoReturn:
    """Runs a command, leaves the cluster if it did not succeed, and ends the process."""
    _prepare_streams()
    status = status_of(command)
    for stream in (sys.stdout, sys.stderr):
        Outlet(stream).write("")
    cluster = sys.modules.get("stoix_like.platform.cluster")  # Imported only to join a cluster.
    stranded = status and cluster and cluster.leave(patiently=status != FAILED)
    # Python can crash if it shuts down around a running compiler.
    if stranded or background_work_remains():
        os._exit(status)
    gc.freeze()  # Otherwise Python would spend a second or two collecting garbage as it shuts down.
    sys.exit(status)


def _prepare_streams() -> None:
    """Puts the null device in the place of a closed stream, and escapes what a locale lacks."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if (stream := getattr(sys, name)) is None:  # Or a run's file would be given its number.
            os.dup2(os.open(os.devnull, os.O_RDWR), number)
            setattr(sys, name, os.fdopen(number, "w" if number else "r"))
        elif number and isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
