"""The names under which a report shows its tasks and columns."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from stoix_like.core.errors import UsageError, unknown
from stoix_like.core.suite import same_task
from stoix_like.report.results import Result

MAX_LENGTH = 100
OVERALL = "Normalised IQM"  # The last row of the table of returns.


def tidied(name: Any, what: str) -> str:
    """A name that a person has given, on one line. `what` says whose it is, for the error."""
    if type(name) not in (str, int, float):
        raise UsageError(f"{what} must be some text, not {name!r}. Put it in quotes.")
    if not 0 < len(text := " ".join(str(name).split())) <= MAX_LENGTH:
        raise UsageError(f"{what} must have 1 to {MAX_LENGTH} characters, not {len(text):,}.")
    if any(unicodedata.category(x) in ("Cc", "Cs") for x in text):
        raise UsageError(f"{what}, {text!r}, has a control character.")
    return unicodedata.normalize("NFC", text)


def is_task(typed: str, env: str) -> bool:
    """Whether `typed` stands for `env`, which is an id and any arguments that set it apart."""
    (name, _, arguments), (env_id, _, own) = typed.partition(" "), env.partition(" ")
    return (name == env_id or same_task(name, env_id)) and arguments in ("", own)


def checked(given: Mapping[str, Any], results: Sequence[Result]) -> dict[str, str]:
    """Validates the user's `TASK: NAME` and `SYSTEM: NAME`, and keys them as `results` do."""
    known = sorted({name for x in results for name in (x.env, x.env_id)})
    systems, names = sorted({x.system for x in results}), {}
    for key, name in ((str(key), name) for key, name in given.items()):
        matches = [x for x in known if is_task(key, x) and (" " in x) == (" " in key)]
        matches = matches or [x for x in systems if x.lower() == key.lower()]
        if not (matches := [key] if key in matches else matches):
            raise unknown("task or system in the names:", key, [*known, *systems])
        if matches[1:]:
            raise UsageError(f"{key}, in the names, could be {' or '.join(matches)}.")
        if matches[0] in names:
            raise UsageError(f"the names have {matches[0]} twice.")
        names[matches[0]] = tidied(name, f"the name of {key}")
    return dict(sorted(names.items()))


def applied(
    names: Mapping[str, str], results: Sequence[Result]
) -> tuple[list[Result], dict[str, str]]:
    """The results with their columns renamed, and the name of each of their tasks."""
    tasks = {
        x.env: names.get(x.env) or names.get(x.env_id, x.env_id) + x.env.removeprefix(x.env_id)
        for x in results
    }
    columns = {x.system: names.get(x.system, x.system) for x in results}
    for shown in ({"the table's last row": OVERALL} | tasks, columns):
        owners: dict[str, str] = {}
        for key, name in shown.items():
            if owners.setdefault(name, key) != key:
                raise UsageError(f"{owners[name]} and {key} would both be named '{name}'.")
    return [replace(x, system=columns[x.system]) for x in results], tasks
