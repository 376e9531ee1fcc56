"""Turns the way that a command ends into a message and an exit status."""

import gc
import os
import signal
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

from stoix_like.core.errors import RunError, UsageError
from stoix_like.platform.signals import Interrupted, Interrupts, background_work_remains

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
        print(f"error: {error}", file=sys.stderr)
        return MISUSED if isinstance(error, UsageError) else FAILED
    except Interrupted as stop:
        return SIGNALLED + stop.number
    except BrokenPipeError:  # As in `--help | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return SIGNALLED + signal.SIGPIPE
    except Exception:
        traceback.print_exc()
        return FAILED
    return 0


def run_and_exit(command: Callable[[], object]) -> NoReturn:
    """Runs a command, leaves the cluster if it did not succeed, and ends the process."""
    status = status_of(command)
    cluster = sys.modules.get("stoix_like.platform.cluster")  # Imported only to join a cluster.
    stranded = status and cluster and cluster.leave(patiently=status != FAILED)
    # Python can crash if it shuts down around a running compiler.
    if stranded or background_work_remains():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    gc.freeze()  # Otherwise Python would spend a second or two collecting garbage as it shuts down.
    sys.exit(status)
