"""Keeps a second writer out of a folder, and lets one in once the first has died."""

import contextlib
import fcntl
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator

from etils.epath import Path

from stoix_like.core.errors import RunError, UsageError
from stoix_like.storage.files import is_remote

RENEW_SECONDS = 5.0
LEASE_RENEWALS = 6  # A lease that misses this many has expired.


@contextlib.contextmanager
def held(folder: Path) -> Iterator[Callable[[], None]]:
    """Locks a folder, or raises `UsageError` if another process has it.

    It uses the kernel's lock where there is one, and otherwise a lease. It yields a function that
    raises if the lock has since been lost.
    """
    if not is_remote(folder):
        with open(folder / ".lock", "a") as file:
            if _flock(file.fileno(), folder):
                yield lambda: None
                return
    lease = _Lease(folder)
    try:
        yield lease.confirm
    finally:
        lease.release()


def _flock(descriptor: int, folder: Path) -> bool:
    """Takes the kernel's lock, which ends with its process. False if the file system has none."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise _refusal(folder) from None
    except OSError:
        return False
    return True


class _Lease:
    """A lock file that its holder keeps rewriting, and that expires when it stops changing.

    A newcomer watches the file for changes, so no two machines' clocks are ever compared.
    """

    def __init__(self, folder: Path) -> None:
        self._file, self._released = folder / ".lease", threading.Event()
        self._owner = f"{_machine()} {os.getpid()} {secrets.token_hex(8)}"
        self._lost, seen = False, self._read()
        for _ in range(2 * LEASE_RENEWALS if seen and not _known_dead(seen) else 0):
            time.sleep(RENEW_SECONDS / 2)
            if not (now := self._read()):
                break
            if now != seen:
                raise _refusal(folder)
        self._write()
        time.sleep(RENEW_SECONDS / 5)  # If two start together, the later write wins.
        if not self._read().startswith(self._owner):
            raise _refusal(folder)
        self._renewer = threading.Thread(target=self._renew, daemon=True)
        self._renewer.start()

    def confirm(self) -> None:
        if self._lost:
            raise RunError(f"another process has taken over run_dir={self._file.parent}.")

    def release(self) -> None:
        self._released.set()
        self._renewer.join()
        with contextlib.suppress(Exception):  # It expires by itself.
            if self._read().startswith(self._owner):
                self._file.unlink()

    def _renew(self) -> None:
        while not (self._lost or self._released.wait(RENEW_SECONDS)):
            with contextlib.suppress(Exception):  # The next renewal may get through.
                self._lost = not (self._read() or self._owner).startswith(self._owner)
                if not self._lost:
                    self._write()

    def _read(self) -> str:
        try:
            return self._file.read_text()
        except FileNotFoundError:
            return ""

    def _write(self) -> None:
        self._file.write_text(f"{self._owner} {time.time()}")


def _machine() -> str:
    """Identifies this host and PID namespace, within which a process id has one meaning."""
    namespace = "/proc/self/ns/pid"
    return socket.gethostname() + (os.readlink(namespace) if os.path.exists(namespace) else "")


def _known_dead(lease: str) -> bool:
    """Whether the lease's holder was a process on this machine that no longer exists."""
    machine, process, *_ = [*lease.split(), "", ""]
    try:
        if machine == _machine():
            os.kill(int(process), 0)  # Signal 0 only tests that the process exists.
    except ProcessLookupError:
        return True
    except (OSError, ValueError):
        pass
    return False


def _refusal(folder: Path) -> UsageError:
    return UsageError(f"another process is at work in run_dir={folder}.")
