"""Tasks on Ray: a local one, or a cluster whose nodes have this package and see the folder."""

import functools
import logging
import os
from collections.abc import Mapping
from typing import Any

from stoix_like.core.errors import UsageError, first_line
from stoix_like.sweep.engines import local
from stoix_like.sweep.engines.base import (
    OFF_THE_ACCELERATOR,
    SHARING_A_GPU,
    STOPPING_SECONDS,
    Engine,
)
from stoix_like.sweep.graph import Job
from stoix_like.sweep.ledger import Ledger

os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")


def run_job_process(job_process: Any) -> int | None:
    return job_process()


def variables_for(needs: Mapping[str, float]) -> dict[str, str]:
    """Ray hides no GPU from a task that asks for none, and divides no GPU's memory."""
    if not {"GPU", "TPU"} & set(needs):
        return OFF_THE_ACCELERATOR
    return SHARING_A_GPU if needs.get("GPU", 1) < 1 else {}


class Ray(Engine):
    def accelerated(self) -> bool:
        asked = self.config.ray
        if asked.gpus is not None or asked.tpus is not None:
            return bool(asked.gpus or asked.tpus)
        return bool({"GPU", "TPU"} & set(self._needs) if asked.address else local.chips()[1])

    def open(self, ledger: Ledger, trainings: int) -> None:
        self._running: dict[Any, str] = {}
        for name, amount in self._needs.items():
            if amount > (has := self._ray.cluster_resources().get(name, 0)) and self._is_local:
                raise UsageError(f"a job would need {amount:g} {name}, and Ray has {has:g}.")
        super().open(ledger, trainings)

    def start(self, job: Job) -> None:
        needs = dict(self._needs) if job.resource == "accelerator" else {"CPU": 1}
        job_process = self._job_process(job)
        job_process.variables = variables_for(needs)
        sizes = {"num_cpus": needs.pop("CPU", 0), "num_gpus": needs.pop("GPU", 0)}
        # The scheduler does the retrying, as it knows whether a job makes progress.
        task = self._task.options(name=job.id, max_retries=0, resources=needs, **sizes)
        self._running[task.remote(job_process)] = job.id

    def poll(self) -> dict[str, int | None]:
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
        for task in self._running:
            self._ray.cancel(task)
        if tasks := list(self._running):
            self._ray.wait(tasks, num_returns=len(tasks), timeout=STOPPING_SECONDS)
        self._ray.shutdown()

    @property
    def _is_local(self) -> bool:
        return not self.config.ray.address

    @functools.cached_property
    def _ray(self) -> Any:
        options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
        if self._is_local:
            os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On any system: loopback only.
            options |= {"include_dashboard": False, "object_store_memory": 2**27}
        import ray

        try:
            ray.init(self.config.ray.address or "local", **options)
        except (ConnectionError, ValueError) as error:
            where = self.config.ray.address
            raise UsageError(
                f"ray.address={where} cannot be reached: {first_line(error)}"
            ) from error
        return ray

    @functools.cached_property
    def _task(self) -> Any:
        return self._ray.remote(run_job_process)

    @functools.cached_property
    def _needs(self) -> dict[str, float]:
        """Of a training job."""
        asked = self.config.ray
        needs = {"CPU": asked.cpus, "GPU": asked.gpus, "TPU": asked.tpus}
        if asked.gpus is None and asked.tpus is None and (asked.address or local.chips()[1]):
            offered = self._ray.cluster_resources()
            needs |= {"TPU": 1} if "TPU" in offered else {"GPU": 1 if "GPU" in offered else 0}
        return {name: amount for name, amount in needs.items() if amount}

    def _capacity(self) -> int:
        offered = self._ray.cluster_resources()
        return int(min((offered.get(name, 0) // x for name, x in self._needs.items()), default=1))
