"""Decides which results are of one task, which of one method, and which are the same twice.

A task is its id with its arguments. A method is a system with every setting that can change what is
learnt or how it is scored.
"""

import dataclasses
import functools
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from stoix_like.config import catalogue
from stoix_like.config.schema import RunConfig
from stoix_like.core.settings import flatten_keys, settings_with
from stoix_like.core.system import SystemConfig
from stoix_like.report.results import ARGUMENTS, Result, by_settings, grouped, in_words

_INCIDENTAL = settings_with(RunConfig(system=SystemConfig()), "defines_method", False)
_NOT_METHOD = tuple(f"{key}." for key in _INCIDENTAL)


def distinguished(results: Sequence[Result]) -> tuple[list[Result], list[str]]:
    """The results in order, each once and with what sets it apart, and a note on each repeat."""
    kept, notes = [], []
    for own in grouped(_with_tasks(results), _identity).values():
        first, *repeats = sorted(own, key=_merit, reverse=True)
        kept.append(first)
        notes += [(x.run, first.run, x.code[:1] != first.code[:1]) for x in repeats]
    said = [
        f"{repeat.name} repeats the settings and the seed of {first.name}, so they count once."
        + f" Their code differs, and the score is that of {first.name}." * differs
        for repeat, first, differs in dict.fromkeys(notes)
    ]
    said += dict.fromkeys(note for result in kept for note in result.notes)
    return sorted(_with_differences(kept), key=_order), said


def _with_tasks(results: Sequence[Result]) -> Iterator[Result]:
    """Adds to a task's id the arguments in which it differs from others with that id."""
    for group in grouped(results, lambda x: x.env).values():
        keys = _differing([x.arguments for x in group])
        for x in group:
            own = {key: x.arguments[key] for key in keys if key in x.arguments}
            settings = {k: value for k, value in x.settings.items() if not k.startswith(ARGUMENTS)}
            yield replace(
                x, env=f"{x.env} {in_words(own)}".rstrip(), env_id=x.env, settings=settings
            )


def _with_differences(results: list[Result]) -> Iterator[Result]:
    """Labels results so that those of one method, and no others, have the same settings."""
    for group in grouped(results, lambda x: (x.system, x.env)).values():
        # A sweep's grid has labelled its runs. Any other run of such a method takes that label.
        methods = grouped((x for x in group if x.config), lambda x: _text(_method(x)))
        labels = {key: max((x.settings for x in own), key=len) for key, own in methods.items()}
        group = [replace(x, settings=labels[_text(_method(x))]) if x.config else x for x in group]
        for alike in by_settings(group):
            keys = _differing([_method(x) for x in alike if x.config])
            for x in alike:
                own = {key: value for key, value in _method(x).items() if key in keys}
                yield replace(x, settings=x.settings | dict(sorted(own.items())))


def _method(result: Result) -> dict[str, Any]:
    """The settings that define a result's method. One that is newer than the run is its default."""
    if not result.config:
        return {}
    config = _defaults(result.config["system.name"]) | result.config
    if not config.get("system.anneal") or config["anneal_steps"] == config["total_steps"]:
        config["anneal_steps"] = None
    of_task = {ARGUMENTS + name for name in result.arguments}
    kept = (key for key in config if key not in of_task and not f"{key}.".startswith(_NOT_METHOD))
    return {key: config[key] for key in kept}


@functools.cache
def _defaults(system: str) -> dict[str, Any]:
    """A user's own system is not imported, so it is given the defaults that all systems have."""
    config = (
        catalogue.find_system(system).Config() if system in catalogue.SYSTEMS else SystemConfig()
    )
    values = json.loads(json.dumps(dataclasses.asdict(RunConfig(system=config))))
    saved = RunConfig(system=config).as_saved()
    return {key: x for key, x in flatten_keys({name: values[name] for name in saved}) if x != {}}


def _identity(result: Result) -> Any:
    """Equal for a run and its copy, and for two runs of one method with one seed."""
    if not result.config:
        return result.system, result.run, result.member
    return result.system, result.env, result.seed, _text(_method(result))


def _merit(result: Result) -> tuple:
    return result.score is not None, result.fresh, result.step, bool(result.settings)


def _differing(each: list[dict[str, Any]]) -> list[str]:
    keys = sorted({key for values in each for key in values})
    return [key for key in keys if len({_text(x.get(key, ...)) for x in each}) > 1]


def _text(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=repr)


def _order(result: Result) -> tuple:
    settings = result.settings.items()
    values = [(key, x if isinstance(x, int | float) else 0, str(x)) for key, x in settings]
    return result.env, result.system, values, result.seed, result.run.name
