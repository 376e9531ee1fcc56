"""The interface of an engine, and the subprocess in which every engine runs a job."""

import os
import subprocess
import sys
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field

from stoix_like.platform.signals import POLL_SECONDS
from stoix_like.storage import files
from stoix_like.sweep.graph import Job
from stoix_like.sweep.ledger import Ledger
from stoix_like.sweep.settings import SweepConfig

OFF_THE_ACCELERATOR = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
SHARING_A_GPU = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
STOPPING_SECONDS = 60  # How long a job has to save before it is killed.


class Engine(ABC):
    """Runs jobs somewhere. Making one starts nothing: jobs run between `open` and `close`."""

    caps: dict[str, int]  # The most jobs at once, by resource class. `open` sets it.

    def __init__(self, config: SweepConfig) -> None:
        self.config = config

    @abstractmethod
    def accelerated(self) -> bool:
        """Whether training gets a GPU or a TPU."""

    def open(self, ledger: Ledger, trainings: int) -> None:
        """Prepares to run a sweep that has this ledger and this number of training jobs."""
        workers, self.ledger = self.config.workers, ledger
        most = workers.accelerator or max(1, min(self._capacity(), trainings))
        self.caps = {"accelerator": most, "cpu": workers.cpu, "io": workers.io}

    def has_room(self) -> bool:
        """Whether another job can start now, apart from the limits in `caps`."""
        return True

    @abstractmethod
    def start(self, job: Job) -> None:
        """Starts a job whose order is in the ledger, without waiting for it."""

    @abstractmethod
    def poll(self) -> dict[str, int | None]:
        """The exit statuses of the jobs that have ended since the last call. None if lost."""

    @abstractmethod
    def close(self) -> None:
        """Asks the jobs that are still running to save and stop."""

    @abstractmethod
    def _capacity(self) -> int:
        """How many training jobs it can run at once."""

    def _job_process(self, job: Job) -> "JobProcess":
        variables = {} if job.resource == "accelerator" else OFF_THE_ACCELERATOR
        return JobProcess(str(files.absolute(self.ledger.root)), job.id, os.getcwd(), variables)


@dataclass
class JobProcess:
    """Runs `sweep.worker` for one job. Until it starts it can be pickled for another machine."""

    root: str
    job_id: str
    working_directory: str
    variables: Mapping[str, str]
    _process: subprocess.Popen | None = field(default=None, repr=False)

    def __call__(self) -> int | None:
        """Runs the job to its end, and returns its exit status."""
        self.start()
        try:
            while self._process and self.poll() is None:
                time.sleep(POLL_SECONDS)
            return self.poll()
        finally:
            self.stop()

    def start(self, *cores: int) -> None:
        """Starts the process, pinned to `cores` if any are given, with its output in the log."""
        self._log = Ledger(files.path_of(self.root)).log(self.job_id)
        remote = files.is_remote(self._log)
        self._output = tempfile.TemporaryFile() if remote else open(self._log, "ab")  # noqa: SIM115
        arguments = [self.root, self.job_id, *map(str, cores)]
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-m", "stoix_like.sweep.worker", *arguments],
            cwd=self.working_directory if os.path.isdir(self.working_directory) else None,
            env={**os.environ, **self.variables},
            stdin=subprocess.PIPE,  # The worker sees it close if this process dies.
            stdout=self._output,
            stderr=subprocess.STDOUT,
            process_group=0,  # Ctrl-C reaches only the coordinator, which passes it on.
        )

    def poll(self) -> int | None:
        """The exit status, or None if the process is still running or `stop` has been called."""
        return self._process.poll() if self._process else None

    def ask_to_stop(self) -> None:
        """Sends SIGTERM, on which the job saves and exits, and does not wait."""
        if self._process:
            self._process.terminate()

    def stop(self) -> None:
        """Ends the process, by force if it takes too long, and uploads a remote log."""
        process, self._process = self._process, None
        if process is None:
            return
        with process, self._output:
            process.terminate()
            try:
                process.wait(STOPPING_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
            if files.is_remote(self._log):
                self._output.seek(0)
                files.write_atomic(self._log, self._output.read())
