"""Runs jobs as tasks on a local Ray, or on a cluster whose nodes have the package and folder."""

import functools
import logging
import os
from collections.abc import Mapping
from typing import Any

from stoix_like.core.errors import UsageError, first_line
from stoix_like.sweep.engines import base, local
from stoix_like.sweep.graph import Job
from stoix_like.sweep.ledger import Ledger

os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")


def run_job_process(job_process: base.JobProcess) -> int | None:
    """The function that Ray runs as a task. It returns the job's exit status."""
    return job_process()


def variables_for(needs: Mapping[str, float]) -> dict[str, str]:
    """The environment variables for a task that reserves these Ray resources.

    Ray itself neither hides the GPUs from a task that asks for none, nor divides a GPU's memory.
    """
    if not {"GPU", "TPU"} & set(needs):
        return base.OFF_THE_ACCELERATOR
    return base.SHARING_A_GPU if needs.get("GPU", 1) < 1 else {}


class Ray(base.Engine):
    """The engine for `engine=ray`."""

    def accelerated(self) -> bool:
        """Whether training jobs ask for a GPU or a TPU, by the settings or by what Ray has."""
        settings = self.config.ray
        if settings.gpus is not None or settings.tpus is not None:
            return bool(settings.gpus or settings.tpus)
        return bool({"GPU", "TPU"} & set(self._needs) if settings.address else local.chips()[1])

    def open(self, ledger: Ledger, trainings: int) -> None:
        """Connects to Ray, and refuses jobs that a local Ray could never fit."""
        self._running: dict[Any, str] = {}
        self._task, offered = self._ray.remote(run_job_process), self._ray.cluster_resources()
        for name, amount in self._needs.items():
            if amount > (has := offered.get(name, 0)) and not self.config.ray.address:
                raise UsageError(f"a job would need {amount:g} {name}, and Ray has {has:g}.")
        super().open(ledger, trainings)

    def start(self, job: Job) -> None:
        """Submits the job as a task that reserves the resources it needs."""
        needs = dict(self._needs) if job.resource == "accelerator" else {"CPU": 1}
        job_process = self._job_process(job)
        job_process.variables = variables_for(needs)
        sizes = {"num_cpus": needs.pop("CPU", 0), "num_gpus": needs.pop("GPU", 0)}
        # The scheduler does the retrying, as it knows whether a job makes progress.
        task = self._task.options(name=job.id, max_retries=0, resources=needs, **sizes)
        self._running[task.remote(job_process)] = job.id

    def poll(self) -> dict[str, int | None]:
        """The exit statuses of the tasks that have ended, with None where a node was lost."""
        ray, endings = self._ray, {}
        pending = list(self._running)
        for task in ray.wait(pending, num_returns=len(pending), timeout=0)[0] if pending else ():
            job_id = self._running.pop(task)
            try:
                endings[job_id] = ray.get(task)
            except ray.exceptions.RayTaskError as error:
                self.ledger.write_error(job_id, f"Ray could not run it: {first_line(error.cause)}")
                endings[job_id] = 1
            except ray.exceptions.RayError:  # Its worker or its node has died.
                endings[job_id] = None
        return endings

    def close(self) -> None:
        """Cancels the running tasks, gives them time to save, and disconnects."""
        for task in self._running:
            self._ray.cancel(task)
        if tasks := list(self._running):
            self._ray.wait(tasks, num_returns=len(tasks), timeout=base.STOPPING_SECONDS)
        self._ray.shutdown()

    @functools.cached_property
    def _ray(self) -> Any:
        """The `ray` module, connected to the cluster or to a new local instance."""
        address = self.config.ray.address
        options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
        if not address:
            os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On any system: loopback only.
            options |= {"include_dashboard": False, "object_store_memory": 2**27}
        import ray

        try:
            ray.init(address or "local", **options)
        except (ConnectionError, ValueError) as error:
            cause = first_line(error)
            raise UsageError(f"ray.address={address} cannot be reached: {cause}") from error
        return ray

    @functools.cached_property
    def _needs(self) -> dict[str, float]:
        """The Ray resources that a training job reserves."""
        settings = self.config.ray
        needs = {"CPU": settings.cpus, "GPU": settings.gpus, "TPU": settings.tpus}
        unspecified = settings.gpus is None and settings.tpus is None
        if unspecified and (settings.address or local.chips()[1]):
            offered = self._ray.cluster_resources()
            needs |= {"TPU": 1} if "TPU" in offered else {"GPU": 1 if "GPU" in offered else 0}
        return {name: amount for name, amount in needs.items() if amount}

    def _capacity(self) -> int:
        offered = self._ray.cluster_resources()
        return int(min((offered.get(name, 0) // x for name, x in self._needs.items()), default=1))
