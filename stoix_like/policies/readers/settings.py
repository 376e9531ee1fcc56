"""Reads a run's settings. Its checkpoint decides them, and config.yaml is held against that."""

from typing import Any, NamedTuple

from stoix_like.config.schema import RunConfig
from stoix_like.core.errors import UsageError
from stoix_like.core.settings import flatten_keys, format_value, settings_with
from stoix_like.core.system import SystemConfig
from stoix_like.storage.progress import Progress, newest_progress
from stoix_like.storage.run_directory import RunDirectory

MAX_NAMED = 8  # Keys, in a message.


class SavedSettings(NamedTuple):
    """What a run directory says about its run."""

    values: dict[str, Any] | None  # None if no run has started there.
    progress: Progress | None = None  # Of the newest checkpoint.
    warnings: tuple[str, ...] = ()


def saved_settings(directory: RunDirectory) -> SavedSettings:
    """The settings of the newest checkpoint, with what a later launch has changed in config.yaml.

    If anything else has changed that file, the checkpoint's settings stand, with a warning.
    """
    progress = newest_progress(directory.checkpoints) if directory.read_info() else None
    if progress is None:
        written = directory.read_config()
        if written is not None and directory.is_config_intact(written) is False:
            raise UsageError(
                f"{directory.config} has been changed, and no checkpoint tells what it was. Undo"
                " the change, and give settings on the command line. Or choose another run_dir."
            )
        return SavedSettings(written)
    try:
        written = directory.read_config() or {}
    except UsageError as error:
        problem = str(error).removesuffix(": it is not a run.").rstrip(".")
    else:
        if not (problem := _disagreement(directory, written, progress)):
            return SavedSettings(written, progress)
    warning = f"{problem}. The settings of checkpoint {progress['step']} are used."
    return SavedSettings(progress["config"], progress, (warning,))


def _disagreement(directory: RunDirectory, written: dict[str, Any], progress: Progress) -> str:
    own, theirs = dict(flatten_keys(progress["config"])), dict(flatten_keys(written))
    intact = directory.is_config_intact(written)
    lacking = [key for key in own if key not in theirs]
    changed = [key for key in own if key in theirs and repr(theirs[key]) != repr(own[key])]
    # Release 0.1.0 sealed neither file. A later launch adds the keys that are newer than it.
    if intact or (intact is None and "digest" not in progress and own.keys() == theirs.keys()):
        adjustable = settings_with(RunConfig(system=SystemConfig()), "adjustable")
        free = {*adjustable, *progress.get("adjustable", ()), "dataset.name"}
        changed = [key for key in changed if key not in free]
    else:
        changed += [key for key in theirs if key not in own]
    faults = [
        f"{key}={format_value(theirs[key])} for {format_value(own.get(key, 'nothing'))}"
        for key in changed
    ]
    parts = (f"{verb} {_listed(x)}" for verb, x in (("has", faults), ("lacks", lacking)) if x)
    return f"{directory.config} {' and '.join(parts)}" if faults or lacking else ""


def _listed(words: list[str]) -> str:
    more = f" and {len(words) - MAX_NAMED} more" if words[MAX_NAMED:] else ""
    return ", ".join(words[:MAX_NAMED]) + more
