"""Which members of a sweep's runs fill which column of its report, as plan.json records it.

A run is named by its settings alone. So a column may draw on several runs, as after seeds were
added, and a run may serve several columns, or have members that the sweep no longer asks for.
"""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple


class Part(NamedTuple):
    """Some members of one run, in one column."""

    column: str  # The name of a variant, or of a system.
    run: str  # Its folder, within the sweep's.
    members: list[int]
    tried: list[str]  # The keys of the column's grid.
    arguments: list[str]  # The task's arguments that the variant itself sets.


def members_of(planned: Mapping[str, Any]) -> list[tuple[dict[str, Any], int]]:
    """The overrides and the seed of each member of the training job that has these settings."""
    shared, grid = planned["overrides"] | planned["point"], planned["grid"]
    points = (shared | dict(zip(grid, x, strict=True)) for x in itertools.product(*grid.values()))
    return list(itertools.product(points, planned["seeds"]))


def whole(planned: Mapping[str, Any]) -> Part:
    """All of a training job's members, under the name of its system."""
    members, tried = range(len(members_of(planned))), sorted(planned["point"] | planned["grid"])
    return Part(planned["system"], planned["run"], list(members), tried, [])


def trainings(plan: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The plan's training jobs, by their runs' folders."""
    return {job["settings"]["run"]: job for job in plan["jobs"] if job["kind"] == "train"}


def presentation(plan: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of the plan's report, which is its last job."""
    return plan["jobs"][-1]["settings"]


def parts_of(plan: Mapping[str, Any]) -> list[Part]:
    """The plan's parts. It lists none if each run is there whole, under its system."""
    if listed := presentation(plan).get("parts"):
        return [Part(**part) for part in listed]
    return [whole(job["settings"]) for job in trainings(plan).values()]
