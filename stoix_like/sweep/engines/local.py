"""Runs jobs as processes on this machine, each with its own cores and accelerators."""

import functools
import glob
import importlib.util
import os
import shutil
import subprocess

from stoix_like.platform.cpu import cores
from stoix_like.sweep.engines.base import SHARING_A_GPU, Engine, JobProcess
from stoix_like.sweep.graph import Job
from stoix_like.sweep.ledger import Ledger

FIRST_TPU_PORT = 8476


class Local(Engine):
    """The engine for `engine=local`."""

    @functools.cached_property
    def _chips(self) -> tuple[str, list[str]]:
        return chips()

    def accelerated(self) -> bool:
        """Whether this machine has a GPU or a TPU that JAX would use."""
        return bool(self._chips[1])

    def open(self, ledger: Ledger, trainings: int) -> None:
        """Divides the cores and the accelerators among the jobs that can run at once."""
        super().open(ledger, trainings)
        kind, numbers = self._chips
        if kind == "tpu":  # Only one process can use a TPU chip.
            self.caps["accelerator"] = min(self.caps["accelerator"], len(numbers))
        # With an accelerator, CPU jobs get cores of their own, so that they never keep it idle.
        slots = self.caps["accelerator"] + self.accelerated() * self.caps["cpu"]
        self._free_cores = shares(cores(), slots)
        self._free_chips = shares(numbers, self.caps["accelerator"])
        self._running: dict[str, tuple[JobProcess, list[int], list[str] | None]] = {}

    def has_room(self) -> bool:
        """Whether a share of the cores is free."""
        return bool(self._free_cores)

    def start(self, job: Job) -> None:
        """Starts the job on a free share of the cores and, if it needs them, the accelerators."""
        job_process, own_cores = self._job_process(job), self._free_cores.pop()
        own_chips = self._free_chips.pop() if job.resource == "accelerator" else None
        if own_chips:
            job_process.variables = confining(*self._chips, own_chips, self.caps["accelerator"])
        job_process.start(*own_cores)
        self._running[job.id] = (job_process, own_cores, own_chips)

    def poll(self) -> dict[str, int | None]:
        """The exit statuses of the jobs that have ended, whose shares become free again."""
        endings: dict[str, int | None] = {}
        for job_id, (job_process, own_cores, own_chips) in list(self._running.items()):
            if (status := job_process.poll()) is not None:
                endings[job_id] = status
                job_process.stop()
                del self._running[job_id]
                self._free_cores.append(own_cores)
                self._free_chips += [] if own_chips is None else [own_chips]
        return endings

    def close(self) -> None:
        """Lets all running jobs save at the same time, and waits for them."""
        for job_process, _, _ in self._running.values():
            job_process.ask_to_stop()
        for job_process, _, _ in self._running.values():
            job_process.stop()

    def _capacity(self) -> int:
        return len(self._chips[1] or cores())


def shares(things: list, count: int) -> list[list]:
    """Splits a list into `count` equal parts, which overlap only if there are too few things."""
    size = max(len(things) // count, 1)
    return [things[(part * size) % max(len(things), 1) :][:size] for part in range(count)]


def chips() -> tuple[str, list[str]]:
    """The kind and the numbers of the accelerators that a job's JAX would use. None is opened."""
    if os.environ.get("JAX_PLATFORMS", "").startswith("cpu"):
        return "cpu", []
    if "TPU_ML_PLATFORM" in os.environ:  # JAX sets it on import, if the machine has TPU chips.
        count = len(glob.glob("/dev/accel[0-9]*") or glob.glob("/dev/vfio/[0-9]*"))
        return "tpu", _visible("TPU_VISIBLE_CHIPS", count)
    if importlib.util.find_spec("jax_plugins") and shutil.which("nvidia-smi"):
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
        count = sum(line.startswith("GPU ") for line in listed.splitlines())
        return "gpu", _visible("CUDA_VISIBLE_DEVICES", count)
    return "cpu", []


def confining(kind: str, every: list[str], own: list[str], workers: int) -> dict[str, str]:
    """The environment variables that confine a job to its own accelerators.

    Args:
        kind: `gpu` or `tpu`.
        every: The numbers of all the machine's accelerators.
        own: The numbers of those for this job.
        workers: How many jobs use accelerators at once.
    """
    if kind == "gpu":
        sharing = SHARING_A_GPU if workers > len(every) else {}
        return {"CUDA_VISIBLE_DEVICES": ",".join(own), **sharing}
    if own == every:
        return {}
    port = str(FIRST_TPU_PORT + int(own[0]))  # One chip only: a larger part needs a topology.
    return {
        "TPU_VISIBLE_CHIPS": own[0],
        "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1",
        "TPU_PROCESS_BOUNDS": "1,1,1",
        "TPU_MESH_CONTROLLER_ADDRESS": f"localhost:{port}",
        "TPU_MESH_CONTROLLER_PORT": port,
    }


def _visible(variable: str, count: int) -> list[str]:
    named = os.environ.get(variable, ",".join(map(str, range(count))))
    return [number for number in named.split(",") if number not in ("", "-1")]
