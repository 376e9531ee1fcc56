"""A sweep's plan: its jobs and their dependencies. Paths are relative to the sweep's folder."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from stoix_like.storage.files import FORMAT_VERSION

Kind = Literal["train", "evaluate", "diagnose", "select", "report"]
Resource = Literal["accelerator", "cpu", "io"]
Hashes = dict[str, str | None]  # SHA-256 by path. None for a file that does not exist.


def digest(content: Any) -> str:
    """The SHA-256 of plain data, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class Job:
    """One step of a sweep, which reads the files `inputs` and writes the files `outputs`."""

    id: str
    kind: Kind
    resource: Resource
    seed: int
    budget: dict[str, int]
    settings: dict[str, Any]
    outputs: list[str]
    depends_on: list[str] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)
    needs_all: bool = True  # If false, it runs even when some of `depends_on` failed.

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of every field. A finished job is reused only if this is unchanged."""
        return digest(self.to_json())

    def to_json(self) -> dict[str, Any]:
        """The fields as plain data, from which `Job(**data)` makes the job again."""
        return {x.name: getattr(self, x.name) for x in dataclasses.fields(self)}


@dataclass(frozen=True)
class Graph:
    """All the jobs of a sweep."""

    jobs: list[Job]  # Each comes after those that it depends on.
    preset: str
    spellings: dict[str, str]  # By task id, its spelling in the sweep file. This is not hashed.

    @functools.cached_property
    def hash(self) -> str:
        """Identifies the plan: two sweep files that mean the same have the same hash."""
        return digest([job.fingerprint for job in self.jobs])

    def with_report(self, settings: Mapping[str, Any]) -> "Graph":
        """The graph with more settings for its last job, which writes the report."""
        *others, report = self.jobs
        report = dataclasses.replace(report, settings=report.settings | dict(settings))
        return dataclasses.replace(self, jobs=[*others, report])

    def to_json(self, hashes: Mapping[str, str | None], statuses: Mapping[str, str]) -> dict:
        """The content of plan.json, given the files' hashes and the jobs' statuses so far."""

        def described(job: Job) -> dict[str, Any]:
            paths = {"inputs": job.inputs, "outputs": job.outputs}
            files = {k: [{"path": x, "sha256": hashes.get(x)} for x in v] for k, v in paths.items()}
            return job.to_json() | files | {"status": statuses.get(job.id, "waiting")}

        return {
            "schema_version": FORMAT_VERSION,
            "hash": self.hash,
            "preset": self.preset,
            "spellings": self.spellings,
            "jobs": [described(job) for job in self.jobs],
        }
