"""Runs jobs on Slurm through submitit. If the coordinator is killed, the next one adopts them."""

import contextlib
import dataclasses
import os
import shutil
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import submitit

from stoix_like.core.errors import RunError, UsageError, first_line
from stoix_like.storage import files
from stoix_like.sweep.engines.base import Engine, JobProcess
from stoix_like.sweep.graph import Job
from stoix_like.sweep.ledger import Ledger

DEFAULT_WORKERS = 16
QUEUE_SECONDS = 10.0  # Between calls of squeue, since Slurm's controller is shared.
WARNING_SECONDS = 90  # How long before its time limit a job is told to save.
MAX_REQUEUES = 10_000


@dataclass
class Requeued:
    """A job that saves and goes back into the queue when it reaches its time limit."""

    job_process: JobProcess

    def __call__(self) -> int | None:
        return self.job_process()

    def checkpoint(self) -> Any:
        """submitit calls this on Slurm's warning, and requeues what it returns."""
        self.job_process.stop()
        fresh = dataclasses.replace(self.job_process)  # Without its open files.
        return submitit.helpers.DelayedSubmission(Requeued(fresh))


class Slurm(Engine):
    """The engine for `engine=slurm`."""

    def accelerated(self) -> bool:
        """Whether the settings ask Slurm for GPUs."""
        slurm = self.config.slurm
        return bool(slurm.gpus) or any(_is_for_gpus(*option) for option in slurm.options.items())

    def open(self, ledger: Ledger, trainings: int) -> None:
        """Checks that Slurm can be used from here, and reads its queue."""
        if not shutil.which("sbatch"):
            raise UsageError("engine=slurm needs sbatch, and this machine has none.")
        if files.is_remote(ledger.root):
            raise UsageError("engine=slurm needs a run_dir on a shared file system.")
        super().open(ledger, trainings)
        self._running: dict[str, Any] = {}
        self._queue, self._asked_at = _queued() or set(), time.monotonic()

    def start(self, job: Job) -> None:
        """Submits the job, or adopts it if an earlier coordinator's submission is still queued."""
        folder = files.absolute(self.ledger.folder(job.id) / "slurm")
        id_file = files.make_folder(folder) / "job_id"
        if id_file.exists() and (number := id_file.read_text()) in self._queue:
            adopted: Any = submitit.SlurmJob(folder, number)
            if not adopted.paths.result_pickle.exists():
                self._running[job.id] = adopted
                return
        executor = submitit.SlurmExecutor(folder, max_num_timeout=MAX_REQUEUES)
        executor.update_parameters(**self._parameters(job))
        try:
            with _outside_any_job():
                submitted = executor.submit(Requeued(self._job_process(job)))
        except RuntimeError as error:
            raise RunError(f"Slurm refused {job.id}: {first_line(error)}") from error
        self._running[job.id] = submitted
        files.write_atomic(id_file, submitted.job_id)
        self._queue.add(submitted.job_id)

    def poll(self) -> dict[str, int | None]:
        """The exit statuses of the jobs that have ended, with None where there is no result.

        It asks squeue, because submitit's own polling uses sacct, which needs an accounting
        database.
        """
        if time.monotonic() - self._asked_at > QUEUE_SECONDS:
            queued, self._asked_at = _queued(), time.monotonic()
            self._queue = self._queue if queued is None else queued
        endings: dict[str, int | None] = {}
        for job_id, submitted in list(self._running.items()):
            result = submitted.paths.result_pickle
            if result.exists() or submitted.job_id not in self._queue:
                endings[job_id] = None
                with contextlib.suppress(Exception):  # Of many kinds, if it was killed.
                    endings[job_id] = submitted.result() if result.exists() else None
                del self._running[job_id]
                if endings[job_id] != 0:  # Slurm might requeue it, beside our own next try.
                    _cancel(submitted.job_id)
        return endings

    def close(self) -> None:
        """Cancels the jobs that are queued or running."""
        if numbers := [submitted.job_id for submitted in self._running.values()]:
            _cancel(*numbers)

    def _capacity(self) -> int:
        return DEFAULT_WORKERS

    def _parameters(self, job: Job) -> dict[str, Any]:
        """The job's options for sbatch. Only training and evaluation jobs ask for GPUs."""
        slurm, training = self.config.slurm, job.resource == "accelerator"
        options = {
            name.replace("-", "_"): value  # Spelt like submitit's defaults, to replace them.
            for name, value in slurm.options.items()
            if value is not False and (training or not _is_for_gpus(name, value))
        }
        return {
            "job_name": job.id,
            "partition": slurm.partition if training else slurm.cpu_partition or slurm.partition,
            "time": slurm.minutes,
            "ntasks_per_node": 1,
            "cpus_per_task": slurm.cpus if training else 1,
            "gpus_per_node": slurm.gpus if training and slurm.gpus else None,
            "signal_delay_s": min(WARNING_SECONDS, 20 * slurm.minutes),
            "additional_parameters": {"requeue": True, **options},
        }


@contextlib.contextmanager
def _outside_any_job() -> Iterator[None]:
    """Hides what describes the coordinator's own job, and keeps what configures sbatch."""
    settings = ("SBATCH_", "SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT")
    kept = {name: value for name, value in os.environ.items() if name.startswith(settings)}
    with submitit.helpers.clean_env():
        os.environ.update(kept)
        yield


def _is_for_gpus(name: str, value: object) -> bool:
    return "gpu" in name or (name == "gres" and "gpu" in str(value))


def _cancel(*numbers: str) -> None:
    subprocess.run(["scancel", *numbers], capture_output=True)


def _queued() -> set[str] | None:
    """The user's jobs that wait or run. None if Slurm does not answer."""
    done = subprocess.run(["squeue", "--me", "-h", "-o", "%i"], capture_output=True, text=True)
    return None if done.returncode else set(done.stdout.split())
