"""Runs one job in its own process: python -m stoix_like.sweep.worker FOLDER JOB [CORE ...]

It exits with 0 after writing a record to the ledger, with 1 after writing an error there, and with
143 if it was asked to stop and has saved.
"""

import contextlib
import os
import signal
import sys
import threading
import time
import traceback

from stoix_like.core.errors import RunError, UsageError, first_line
from stoix_like.platform.signals import Interrupted, Interrupts
from stoix_like.storage import files, lock
from stoix_like.sweep.ledger import Ledger


def work(ledger: Ledger, job_id: str) -> int:
    """Does the job that the ledger describes, unless it is done, and returns the exit status."""
    try:
        with Interrupts().handled(), _wait_for_lock(ledger, job_id):
            job, inputs, allowed = ledger.read_order(job_id)
            if not ledger.intact(job, inputs):  # A process from before a crash may have done it.
                from stoix_like.sweep import handlers

                handlers.perform(job, ledger, inputs, allowed)
                ledger.write_record(job, inputs)
    except Interrupted:
        return 128 + signal.SIGTERM
    except Exception as error:
        traceback.print_exc()
        known = isinstance(error, UsageError | RunError)
        message = str(error) if known else f"{type(error).__name__}: {first_line(error)}"
        ledger.write_error(job_id, message)
        return 1
    return 0


def _wait_for_lock(ledger: Ledger, job_id: str) -> contextlib.ExitStack:
    """Takes the job's lock, waiting for an earlier process that may still be saving."""
    stack = contextlib.ExitStack()
    while True:
        with contextlib.suppress(UsageError):
            stack.enter_context(lock.held(ledger.folder(job_id)))
            return stack
        time.sleep(0.2)


def _stop_when_orphaned() -> None:
    """Asks this process to save and stop once its parent dies, which closes standard input."""
    while os.read(0, 1):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


def main(root: str, job_id: str, *cores: str) -> None:
    """Runs a job of the sweep in the folder `root`, pinned to `cores` if any are given."""
    # Slurm warns every process of a job. This one's parent then asks it to save, by SIGTERM.
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    if cores and hasattr(os, "sched_setaffinity"):  # Before any library starts its threads.
        os.sched_setaffinity(0, map(int, cores))
    threading.Thread(target=_stop_when_orphaned, daemon=True).start()
    status = work(Ledger(files.path_of(root)), job_id)
    sys.stdout.flush()
    os._exit(status)  # A compiler may still be running in the background.


if __name__ == "__main__":
    main(*sys.argv[1:])
