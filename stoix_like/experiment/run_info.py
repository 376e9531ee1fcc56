"""The facts in run.json about how, where and with what a run was made."""

import contextlib
import os
import platform
import re
import resource
import secrets
import shlex
import subprocess
import sys
from collections.abc import Sequence
from importlib import metadata
from typing import Any

import stoix_like
from stoix_like.config.catalogue import SUITES, system_name
from stoix_like.core import user_code
from stoix_like.experiment.build import Experiment
from stoix_like.platform import hosts
from stoix_like.storage.run_directory import RunDirectory

_PACKAGES = ("jax", "jaxlib", "flax", "optax", "chex", "flashbax", "orbax-checkpoint", "numpy")


def read(directory: RunDirectory) -> dict[str, Any]:
    """The run's run.json, or for a new run just a fresh id. Collective."""
    return hosts.from_leader(lambda: {"id": secrets.token_hex(8)} | (directory.read_info() or {}))


def provenance(experiment: Experiment, command: Sequence[str]) -> dict[str, Any]:
    """The command, the commit, the versions, the devices, the task and the user's code. No path."""
    versions = {"python": platform.python_version(), "stoix-like": stoix_like.__version__}
    task, devices = experiment.task, experiment.devices
    for package in (*_PACKAGES, *(x for suite in SUITES.values() for x in suite.packages)):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = versions.get(package) or metadata.version(package)
    spec, commit = task.spec, _git("rev-parse", "HEAD")
    changes = _git("status", "--porcelain", "--untracked-files=no")
    return {
        "command": shlex.join(map(_without_folders, command)),
        "system": system_name(type(experiment.runtime.system)),
        "git": {"commit": commit, "dirty": bool(changes) if commit else None},
        "versions": versions,
        "devices": [device.device_kind for device in devices],
        "processes": len({device.process_index for device in devices}),
        "env": {
            "id": spec.id,
            "version": versions.get(SUITES[spec.suite].packages[0]),
            "time_limit": spec.time_limit,
            "backend": spec.backend,
            "precision": getattr(task, "precision", None),
            "sticky_actions": spec.sticky_actions,
            "critic_only": spec.critic_only,
        },
        **_code(experiment),
    }


def peak_memory(devices: Sequence[Any]) -> dict[str, int]:
    """The peak memory in MB of this process, and of the fullest accelerator if there is one."""
    unit = 1 if sys.platform == "darwin" else 1024
    peaks = {"peak_memory_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit}
    if on_device := max((d.memory_stats() or {}).get("peak_bytes_in_use", 0) for d in devices):
        peaks["peak_device_memory_mb"] = on_device
    return {name: round(size / 1e6) for name, size in peaks.items()}


def _code(experiment: Experiment) -> dict[str, list[dict[str, str]]]:
    """Each version of the user's modules with which the run has trained, if it has any."""
    if not (present := user_code.versions(experiment.user_modules)):
        return {}
    folder = experiment.config.run_dir
    info = (RunDirectory.at(folder).read_info() if folder else None) or {}
    earlier = info.get("code", []) if info.get("step") else []
    return {"code": [*(code for code in earlier if code != present), present]}


def _without_folders(argument: str) -> str:
    return re.sub(
        r"(^|=['\"]?)(/.*)", lambda m: m[1] + os.path.basename(m[2].rstrip("/")), argument
    )


def _git(*arguments: str) -> str | None:
    """Runs git in the working directory, which is where the researcher's own code is."""
    command = ["git", "--no-optional-locks", *arguments]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=5, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.strip()
