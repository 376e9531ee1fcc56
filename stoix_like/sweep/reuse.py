"""Finds the members that a sweep's folder already has, so that only the others are trained."""

import contextlib
import functools
import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from etils.epath import Path

from stoix_like.core.errors import UsageError
from stoix_like.report import layout
from stoix_like.storage import files
from stoix_like.sweep import inheritance
from stoix_like.sweep.expansion import Population
from stoix_like.sweep.ledger import Ledger, sha256

Key = tuple[str, int]  # A member: its system, task and overrides as text, and its seed.
Share = tuple[Population, list[int]]  # A population, and those of its members that are wanted.


class Earlier(NamedTuple):
    """A training job that an earlier launch started."""

    settings: dict[str, Any]
    steps: int
    members: list[Key]
    finished: bool
    planned: bool  # Whether the last launch had it in its plan.
    read_config: Callable[[], dict[str, Any]]


def earlier_trainings(ledger: Ledger, planned: Collection[str]) -> list[Earlier]:
    """The training jobs in the ledger. `planned` has the ids of the last launch's jobs."""
    found = []
    for folder in files.children(ledger.root / "ledger"):
        if folder.name.startswith("train-"):
            with contextlib.suppress(UsageError, KeyError, TypeError):  # Damage loses only reuse.
                job, _, _ = ledger.read_order(folder.name)
                outputs, path = ledger.recorded(job, {}), f"{job.settings['run']}/config.yaml"
                done = bool(outputs) and (ledger.root / path).exists()
                read = functools.partial(_config, ledger.root / path, (outputs or {}).get(path))
                facts = (job.budget["steps"], _keys(job.settings), done, job.id in planned, read)
                found.append(Earlier(job.settings, *facts))
    return found


def _config(file: Path, recorded: str | None) -> dict[str, Any]:
    if recorded and recorded != sha256(file):
        raise UsageError(f"{file} has changed since it was written.")
    return files.read_document(file)


class Stock:
    """Shares out the members that a sweep asks for between earlier runs and new ones."""

    def __init__(self, earlier: Sequence[Earlier], max_members: int, make_task: Callable) -> None:
        self._make_task = make_task
        self._earlier = [x for x in earlier if x.finished or len(x.members) <= max_members]
        self._holders: dict[Key, list[int]] = {}
        for number, job in enumerate(self._earlier):
            for key in job.members:
                self._holders.setdefault(key, []).append(number)

    def cover(self, wanted: Sequence[Population]) -> list[Share]:
        """Populations that have each member of one column on one task once, with those members.

        A finished run gives any members that it has. An unfinished one goes on only if all of its
        members are wanted. The rest are trained in as few new populations as their shape allows.
        """
        keys = [_keys(population.settings) for population in wanted]
        places = {key: place for place, key in enumerate(key for own in keys for key in own)}
        # In one order, whether a population is new or was started by an earlier launch.
        chosen = self._choose(wanted, keys)
        return sorted(chosen, key=lambda x: places[_keys(x[0].settings)[x[1][0]]])

    def _choose(self, wanted: Sequence[Population], keys: list[list[Key]]) -> Iterator[Share]:
        missing, exact = {key for own in keys for key in own}, set(map(tuple, keys))

        def merit(job: Earlier) -> tuple:
            """The same sweep makes the same choice again, even where runs overlap."""
            same, useful = tuple(job.members) in exact, len(missing.intersection(job.members))
            return job.finished, same, job.planned, useful, job.settings["run"]

        siblings: list[inheritance.Sibling] = []
        holders = {number for key in missing for number in self._holders.get(key, ())}
        for job in sorted((self._earlier[x] for x in holders), key=merit, reverse=True):
            members = [index for index, key in enumerate(job.members) if key in missing]
            if members and (job.finished or len(members) == len(job.members)):
                missing.difference_update(job.members)
                shape = {key: job.settings[key] for key in ("seeds", "point", "grid")}
                shape["inherited"] = job.settings.get("inherited", {})
                siblings.append((job.settings, job.read_config))
                fixed, steps = job.settings["overrides"], job.steps
                yield replace(wanted[0], **shape, fixed=fixed, total_steps=steps), members
        for population, own in zip(wanted, keys, strict=True):
            members_left = (
                (seed, *(overrides[name] for name in population.grid))
                for key, (overrides, seed) in zip(
                    own, layout.members_of(population.settings), strict=True
                )
                if key in missing
            )
            for seeds, *values in _boxes(frozenset(members_left)):
                grid = dict(zip(population.grid, values, strict=True))
                rest = replace(population, seeds=seeds, grid=grid)
                rest = inheritance.joined(rest, siblings, self._make_task) if siblings else rest
                yield rest, list(range(rest.members))


def _keys(settings: Mapping[str, Any]) -> list[Key]:
    """The same for the same member, whether a value came from the overrides or from the grid."""
    return [
        (json.dumps([settings["system"], settings["env"], overrides], sort_keys=True), seed)
        for overrides, seed in layout.members_of(settings)
    ]


def _boxes(points: frozenset[tuple]) -> Iterator[list[list]]:
    """Divides points into boxes. A box is every combination of some values on each axis."""
    if points == {()}:
        yield []
        return
    tails: dict[Any, set[tuple]] = {}
    for point in sorted(points):
        tails.setdefault(point[0], set()).add(point[1:])
    heads: dict[frozenset[tuple], list] = {}
    for head, own in tails.items():
        heads.setdefault(frozenset(own), []).append(head)
    for shared, values in heads.items():
        yield from ([values, *box] for box in _boxes(shared))
