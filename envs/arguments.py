"""Checks `env.kwargs` against what a suite's constructor takes."""

import inspect
from collections.abc import Callable, Iterable

from stoix_like.core.errors import unknown


def parameter_names(constructor: Callable) -> list[str]:
    parameters = inspect.signature(constructor).parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]


def refuse_unknown(given: Iterable[str], accepted: list[str]) -> None:
    for name in given:
        if name not in accepted:
            raise unknown("key under env.kwargs:", name, accepted)
