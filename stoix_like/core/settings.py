"""Settings are frozen dataclasses whose fields carry their own help and valid range."""

import dataclasses
import functools
import json
import math
import operator
import types
import typing
from collections.abc import Iterator, Mapping
from typing import Any, Literal, TypeVar

from stoix_like.core.errors import UsageError, unknown

T = TypeVar("T")

NAMED = ("env", "network", "system", "dataset")  # `env=X` is short for `env.name=X`.
MAX_COUNT = 2**31 - 1  # Whole numbers end up in int32 counters and shapes.
_BOUNDS = {"at least": operator.ge, "above": operator.gt, "at most": operator.le}
_hints: Any = functools.cache(typing.get_type_hints)


def setting(
    default: T,
    help: str,
    *,
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
    split: bool = False,
    acting: bool = False,
) -> T:
    """Declares a setting.

    `split` marks a global size that is divided among the devices. `acting` marks a setting of a
    system's search, which an evaluation may change.
    """
    bounds = dict(zip(_BOUNDS, (least, above, most), strict=True))
    metadata = {"help": help, "bounds": bounds, "split": split, "acting": acting}
    return dataclasses.field(default=default, metadata=metadata)


def group(help: str) -> dict[str, Any]:
    """Declares a group of settings whose names are not ours to check."""
    return dataclasses.field(default_factory=dict, metadata={"help": help, "open": True})


def inherited(base: type, name: str, default: T) -> T:
    """A setting of `base` with another default."""
    (field,) = (field for field in dataclasses.fields(base) if field.name == name)
    return dataclasses.field(default=default, metadata=field.metadata)


def nested(values: Mapping[Any, Any]) -> dict[str, Any]:
    """From keys that are dotted, or else tuples."""
    tree: dict[str, Any] = {}
    for key, value in values.items():
        *groups, name = key.split(".") if isinstance(key, str) else key
        functools.reduce(lambda node, x: node.setdefault(x, {}), groups, tree)[name] = value
    return tree


def dotted(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The inverse of `nested`."""
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            yield from dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def parse(cls: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    """Builds settings from nested plain data, refusing unknown keys and invalid values.

    A group of settings may also be given ready-made.
    """
    fields = {field.name: field for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
    hints = _hints(cls)
    parsed: dict[str, Any] = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        if name not in fields:
            raise unknown("key", key, (prefix + known for known in fields))
        bounds = fields[name].metadata.get("bounds", {})
        ready = dataclasses.is_dataclass(value)
        parsed[name] = value if ready else _convert(key, value, hints[name], bounds)
    return cls(**parsed)


def converted(config: Any, key: str, value: Any) -> Any:
    """`value` checked and typed as the setting with this dotted key, whatever the others are."""
    owner: Any = None
    for name in key.split("."):
        if not dataclasses.is_dataclass(config):  # A group whose names are not ours to check.
            return value
        owner, config = type(config), getattr(config, name)
    (field,) = (field for field in dataclasses.fields(owner) if field.name == name)
    return _convert(key, value, _hints(owner)[name], field.metadata.get("bounds", {}))


def walk(config: Any, prefix: str = "") -> Iterator[tuple[str, Any, Mapping[str, Any]]]:
    """Yields the dotted key, the value and the declaration of every setting."""
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if dataclasses.is_dataclass(value):
            yield from walk(value, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, value, field.metadata


def replaced(config: Any, key: str, value: Any) -> Any:
    """`config` with one setting, named by its dotted key, changed."""
    name, _, rest = key.partition(".")
    value = replaced(getattr(config, name), rest, value) if rest else value
    return dataclasses.replace(config, **{name: value})


def as_typed(value: Any) -> str:
    """A value as it is written on the command line."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def declared_type(config: Any, key: str) -> Any:
    """The annotation of the setting with this dotted key."""
    *groups, name = key.split(".")
    return _hints(type(functools.reduce(getattr, groups, config)))[name]


def float_settings(config: Any) -> dict[str, float]:
    """The settings declared as `float`, which reach a compiled program as arguments."""
    hints = _hints(type(config))
    return {name: getattr(config, name) for name, hint in hints.items() if hint is float}


def _convert(key: str, value: Any, hint: Any, bounds: Mapping[str, float | None]) -> Any:
    origin, options = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _convert(key, value, options[0], bounds)
    if origin is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_convert(key, item, options[0], bounds) for item in items)
    if origin is Literal:
        if str(value).lower() not in options:
            raise unknown(f"value for {key}:", str(value), options)
        return str(value).lower()
    if origin in (int, float):
        return _number(key, value, origin, bounds)
    if origin is dict or dataclasses.is_dataclass(origin):
        if not isinstance(value, Mapping):
            raise UsageError(f"{key} is a group of settings, not a value: write {key}.NAME=VALUE.")
        return dict(value) if origin is dict else parse(hint, value, f"{key}.")
    if origin is bool:
        if str(value).lower() not in ("true", "false"):
            raise UsageError(f"{key} must be true or false, not '{value}'.")
        return str(value).lower() == "true"
    if not isinstance(value, str | int | float) or value == "":
        raise UsageError(f"{key} must be some text, not {value!r}.")
    return str(value)


def _number(key: str, value: Any, kind: type, bounds: Mapping[str, float | None]) -> float:
    try:
        number = float(str(value))  # Through text, so that `true` is refused and "1e6" is not.
    except ValueError:
        number = math.nan
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        expected = "a whole number" if kind is int else "a finite number"
        raise UsageError(f"{key} must be {expected}, not '{value}'.")
    if kind is int and bounds.get("at most") is None:
        bounds = {**bounds, "at most": MAX_COUNT}
    for words, bound in bounds.items():
        if bound is not None and not _BOUNDS[words](number, bound):
            raise UsageError(f"{key} must be {words} {bound:,}, not {kind(number)}.")
    return int(number) if kind is int else number
