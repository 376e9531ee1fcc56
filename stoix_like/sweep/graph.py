"""A sweep's plan: jobs, and what each needs of the others. Paths are within the sweep's folder."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from stoix_like.storage.files import FORMAT_VERSION

Resource = Literal["accelerator", "cpu", "io"]
Hashes = dict[str, str | None]  # SHA-256 by path. None for what is not there.


def digest(meaning: Any) -> str:
    return hashlib.sha256(json.dumps(meaning, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class Job:
    id: str
    kind: Literal["train", "evaluate", "diagnose", "select", "report"]
    resource: Resource
    seed: int
    budget: dict[str, int]
    settings: dict[str, Any]
    outputs: list[str]
    depends_on: list[str] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)
    needs_all: bool = True  # If not, it makes do with those of `depends_on` that succeeded.

    @functools.cached_property
    def fingerprint(self) -> str:
        return digest(self.to_json())

    def to_json(self) -> dict[str, Any]:
        return {x.name: getattr(self, x.name) for x in dataclasses.fields(self)}


@dataclass(frozen=True)
class Graph:
    jobs: list[Job]  # Each comes after those that it depends on.
    preset: str
    spellings: dict[str, str]  # By a task's id, what the file calls it. No part of the meaning.

    @functools.cached_property
    def hash(self) -> str:
        return digest([job.fingerprint for job in self.jobs])

    def to_json(self, hashes: Mapping[str, str | None], statuses: Mapping[str, str]) -> dict:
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
