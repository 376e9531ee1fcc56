"""The ways a command can end badly."""

import collections
import difflib
import importlib.util
from collections.abc import Iterable, Sequence

MAX_LISTED = 40
MIN_LIKENESS = 0.6


class UsageError(ValueError):
    """A mistake in the arguments. Its message names the cause and what to change."""


class RunError(RuntimeError):
    """A run cannot go on, for a reason that the message gives in full."""


class TaskError(RunError):
    """An environment failed. The learner is unharmed, so it can still be saved."""


class Diverged(RunError):
    """A loss, a weight or something that they are learnt from is NaN or infinite."""


class Unreadable(RunError):
    """A checkpoint's files are missing or damaged."""


class CheckpointsLost(UsageError):
    """A run that had checkpoints has none, so going on would start it again."""


def first_line(error: BaseException) -> str:
    """What a library's exception says, without the pages that some of them add."""
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    return text.partition(" [source locations")[0].strip().partition("\n")[0] or repr(error)


def require_extra(extra: str, module: str, asked: str) -> None:
    """Refuses what was `asked` unless `module` is installed, and names the extra that has it."""
    # A folder of that name in the working directory is found too, but has no origin.
    if not ((spec := importlib.util.find_spec(module)) and spec.origin):
        raise UsageError(f'{asked} needs {module}. In the checkout, run: pip install ".[{extra}]"')


def require_distinct(key: str, values: Iterable[object]) -> None:
    """Refuses a setting that lists a value twice."""
    for value, count in collections.Counter(values).most_common(1):
        if count > 1:
            raise UsageError(f"{key} has {value} twice.")


def unknown(
    what: str, name: str, choices: Iterable[str], nearest: Sequence[str] = ()
) -> UsageError:
    """An error for a name that is not among `choices`. It offers the nearest, or else all."""
    by_lower = {choice.lower(): choice for choice in choices}
    likeness = {
        choice: difflib.SequenceMatcher(None, lower, name.lower()).ratio()
        for lower, choice in by_lower.items()
    }
    best = max([*likeness.values(), MIN_LIKENESS])
    if offers := nearest or [choice for choice, ratio in likeness.items() if ratio == best]:
        advice = f"Did you mean {' or '.join(map(repr, offers))}?"
    elif len(by_lower) > MAX_LISTED:
        advice = "See --help."
    else:
        advice = f"Choose from: {', '.join(by_lower.values()) or 'none'}."
    return UsageError(f"unknown {what} '{name}'. {advice}")
