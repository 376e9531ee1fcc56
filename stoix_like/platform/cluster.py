"""Joins the other processes of a run, through `jax.distributed`."""

import concurrent.futures
import ipaddress
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax

from stoix_like.core.errors import RunError, UsageError, first_line
from stoix_like.core.settings import setting
from stoix_like.platform.signals import Interrupts, in_background

LEAVING_SECONDS = 10


@dataclass(frozen=True)
class ClusterConfig:
    """The `cluster.*` settings, by which the processes of one run find each other."""

    coordinator: str | None = setting(None, "HOST:PORT at which process 0 meets the others.")
    processes: int | None = setting(None, "How many processes the run has.", least=1)
    process: int | None = setting(None, "The number of this process, from 0.", least=0)
    detect: bool | None = setting(
        None, "Have JAX detect the cluster. Default: only on a TPU slice, or under a parallel srun."
    )
    start_timeout: int = setting(300, "Seconds to wait for the other processes to start.", least=1)
    timeout: int = setting(60, "Seconds of silence after which a process counts as dead.", least=2)

    def __post_init__(self) -> None:
        keys = {name: getattr(self, name) for name in ("coordinator", "processes", "process")}
        missing = [f"cluster.{name}" for name, value in keys.items() if value is None]
        if 0 < len(missing) < len(keys) and not self.detect:
            raise UsageError(f"a cluster given by keys also needs {' and '.join(missing)}.")
        host, _, port = (self.coordinator or "localhost:1").rpartition(":")
        if not (host and port.isdecimal() and 0 < int(port) < 2**16):
            raise UsageError(f"cluster.coordinator must be HOST:PORT, not '{self.coordinator}'.")
        if self.processes and (self.process or 0) >= self.processes:
            raise UsageError(
                f"cluster.process={self.process} must be below cluster.processes={self.processes}."
            )


def running_on_one(environment: Mapping[str, str]) -> bool:
    """Whether these environment variables show a cluster. No network is asked."""
    if int(environment.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        return True
    # JAX sets this one on import, if the machine has TPU chips.
    if "TPU_ML_PLATFORM" not in environment or "TPU_VISIBLE_CHIPS" in environment:
        return False
    if "tpu" not in (environment.get("JAX_PLATFORMS") or "tpu"):
        return False
    listed = environment.get("TPU_PROCESS_ADDRESSES") or environment.get("TPU_WORKER_HOSTNAMES")
    return "," in listed if listed else "TPU_SKIP_MDS_QUERY" not in environment


def owns_its_gpus(environment: Mapping[str, str]) -> bool:
    """Whether this is a task of Slurm's that shares none of the GPUs which it sees."""
    tasks, nodes = (environment.get(f"SLURM_STEP_NUM_{x}") for x in ("TASKS", "NODES"))
    asked = "SLURM_GPUS_PER_TASK" in environment or "gpu" in environment.get(
        "SLURM_TRES_PER_TASK", ""
    )
    sees_one = "," not in environment.get("CUDA_VISIBLE_DEVICES", ",")
    return bool(tasks) and (tasks == nodes or asked or sees_one)


def is_wanted(config: ClusterConfig) -> bool:
    """Whether the run has several processes, by its settings or else by its surroundings."""
    if config.detect is None and not config.coordinator:
        return running_on_one(os.environ)
    return config.detect or (config.processes or 1) > 1


def join(config: ClusterConfig) -> None:
    """Meets the other processes, which must come before any use of JAX's devices.

    It does nothing for a run that has one process.
    """
    if jax.distributed.is_initialized() or not is_wanted(config):
        return
    detect = config.detect or not config.coordinator
    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM from us.
    options: dict[str, Any] = {
        "cluster_detection_method": None if detect else "deactivate",
        "coordinator_bind_address": config.coordinator if _is_loopback(config) else None,
        "initialization_timeout": config.start_timeout + LEAVING_SECONDS,  # Then it would abort.
        "heartbeat_timeout_seconds": config.timeout,
    }
    if detect and owns_its_gpus(os.environ) and "JAX_LOCAL_DEVICE_IDS" not in os.environ:
        options["local_device_ids"] = []  # JAX would pick one GPU, by the task's rank on its node.
    place = (config.coordinator, config.processes, config.process)
    try:
        with Interrupts().handled() as interrupts:
            meeting = in_background(lambda: jax.distributed.initialize(*place, **options))
            interrupts.wait(meeting, config.start_timeout)
    except TimeoutError:
        raise RunError(
            f"the processes did not all reach {config.coordinator or 'their coordinator'} within"
            f" cluster.start_timeout={config.start_timeout} seconds."
        ) from None
    except ValueError as error:
        raise UsageError(
            f"no cluster was found: {first_line(error)} Give cluster.coordinator,"
            " cluster.processes and cluster.process, or cluster.detect=false."
        ) from error
    except RuntimeError as error:
        # A TPU VM looks like a slice until JAX has started, and then it is too late to join.
        guessed = not (config.detect or config.coordinator) and "before any JAX" in str(error)
        if guessed and jax.default_backend() == "tpu" and jax.process_count() == 1:
            return
        raise RunError(f"the cluster could not be joined: {first_line(error)}") from error


def leave(patiently: bool) -> bool:
    """Leaves the cluster, and tells whether there was one. JAX would wait for minutes at exit.

    `patiently` gives the others a little time to stop too, as JAX aborts them when process 0 goes.
    """
    if (joined := jax.distributed.is_initialized()) and patiently:
        concurrent.futures.wait([in_background(jax.distributed.shutdown)], LEAVING_SECONDS)
    return joined


def _is_loopback(config: ClusterConfig) -> bool:
    host = (config.coordinator or "").rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
