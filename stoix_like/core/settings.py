"""Settings are fields of frozen dataclasses, and each carries its help, range and properties."""

import dataclasses
import functools
import json
import math
import operator
import types
import typing
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from stoix_like.core.errors import UsageError, unknown

T = TypeVar("T")

NAMED_GROUPS = ("env", "network", "system", "dataset")  # `env=X` is short for `env.name=X`.
MAX_COUNT = 2**31 - 1  # Whole numbers end up in int32 counters and shapes.
_BOUNDS = {"at least": operator.ge, "above": operator.gt, "at most": operator.le}
_DECLARED = "stoix_like"  # The key of a declaration in a field's metadata.
_hints: Any = functools.cache(typing.get_type_hints)


@dataclass(frozen=True)
class Setting:
    """All that is declared about a setting. Code that treats some settings specially asks here."""

    help: str = ""
    bounds: Mapping[str, float | None] = dataclasses.field(default_factory=dict)
    free_keys: bool = False  # It is a dictionary whose keys are not ours to check.
    split: bool = False  # It is a global size that is divided among the devices.
    acting: bool = False  # It belongs to a search, so an evaluation may change it.
    adjustable: bool = False  # A resumed run may change it.
    compiled: bool = True  # It can change a compiled program.
    defines_method: bool = True  # A report keeps runs that differ in it apart.
    defines_critic: bool = False  # It decides what the critic's outputs mean.
    saved: bool = True  # It is written to config.yaml.
    per_process: bool = False  # The processes of one run may differ in it.
    text: bool = False  # The command line never reads its value as a number or a list.
    sweep_key: str | None = None  # A sweep sets it itself, and offers this in its place.


def setting(
    default: T,
    help: str,
    *,
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
    split: bool = False,
    acting: bool = False,
    **properties: Any,
) -> T:
    """Declares a field of a config dataclass as a setting, with its help and its valid range.

    Args:
        default: Its value unless a preset or the user gives another.
        help: One sentence, which `--help` shows.
        least: The smallest valid value.
        above: A value that it must exceed.
        most: The largest valid value.
        split: Whether it is a global size that must divide over the devices.
        acting: Whether it belongs to a search, so that an evaluation may change it.
        properties: For example `adjustable=True`, which lets a resumed run change it, or
            `defines_critic=True` if the meaning of the critic's outputs depends on it.
    """
    bounds = dict(zip(_BOUNDS, (least, above, most), strict=True))
    declared = {"help": help, "bounds": bounds, "split": split, "acting": acting, **properties}
    Setting(**declared)  # Refuses a misspelt property.
    return dataclasses.field(default=default, metadata={_DECLARED: declared})


def free_keys(help: str, **properties: Any) -> dict[str, Any]:
    """Declares a dictionary of settings whose keys are not ours to check, such as `env.kwargs`."""
    declared = {"help": help, "free_keys": True, **properties}
    return dataclasses.field(default_factory=dict, hash=False, metadata={_DECLARED: declared})


def section(default: T, **properties: Any) -> T:
    """Declares a nested config, whose settings have `properties` unless they say otherwise."""
    return dataclasses.field(default=default, metadata={_DECLARED: properties})


def inherited(default: T) -> T:
    """Gives another default to a setting that a base class declares."""
    return dataclasses.field(default=default, metadata={_DECLARED: {}})


def nest_keys(values: Mapping[Any, Any]) -> dict[str, Any]:
    """Turns `{"a.b": 1}` or `{("a", "b"): 1}` into `{"a": {"b": 1}}`."""
    tree: dict[str, Any] = {}
    for key, value in values.items():
        *groups, name = key.split(".") if isinstance(key, str) else key
        functools.reduce(lambda node, x: node.setdefault(x, {}), groups, tree)[name] = value
    return tree


def flatten_keys(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the pair `("a.b", 1)` for `{"a": {"b": 1}}`. It is the inverse of `nest_keys`."""
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            yield from flatten_keys(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def parse(cls: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    """Builds settings from nested plain data, refusing unknown keys and invalid values.

    A group of settings may also be given ready-made.
    """
    fields = [field.name for field in dataclasses.fields(cls)]  # type: ignore[arg-type]
    parsed: dict[str, Any] = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        if name not in fields:
            raise unknown("key", key, (prefix + known for known in fields))
        ready = dataclasses.is_dataclass(value)
        parsed[name] = value if ready else _convert_field(cls, name, key, value)
    return cls(**parsed)


def converted(config: Any, key: str, value: Any) -> Any:
    """Checks and converts `value` as the setting `key` of `config`, whatever the others are."""
    owner: Any = None
    for name in key.split("."):
        if not dataclasses.is_dataclass(config):  # A group whose names are not ours to check.
            return value
        owner, config = type(config), getattr(config, name)
    return _convert_field(owner, name, key, value)


def iter_settings(
    config: Any, prefix: str = "", properties: Mapping[str, Any] | None = None
) -> Iterator[tuple[str, Any, Setting]]:
    """Yields the dotted key, the value and the declaration of every setting in `config`."""
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        declared = {**(properties or {}), **_declared(type(config), field.name)}
        if dataclasses.is_dataclass(value):
            yield from iter_settings(value, f"{prefix}{field.name}.", declared)
        else:
            yield prefix + field.name, value, Setting(**declared)


def settings_with(config: Any, name: str, wanted: bool = True) -> dict[str, Any]:
    """By dotted key, the values of the settings whose property `name` is as `wanted`."""
    return {key: x for key, x, declared in iter_settings(config) if vars(declared)[name] == wanted}


def replaced(config: Any, key: str, value: Any) -> Any:
    """A copy of `config` in which the setting with this dotted key has `value`."""
    name, _, rest = key.partition(".")
    value = replaced(getattr(config, name), rest, value) if rest else value
    return dataclasses.replace(config, **{name: value})


def format_value(value: Any) -> str:
    """A value as it is written on the command line."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def declared_type(config: Any, key: str) -> Any:
    """The annotation of the setting with this dotted key."""
    *groups, name = key.split(".")
    return _hints(type(functools.reduce(getattr, groups, config)))[name]


def float_settings(config: Any) -> dict[str, float]:
    """The settings declared as `float`. They reach a compiled program as arguments."""
    hints = _hints(type(config))
    return {name: getattr(config, name) for name, hint in hints.items() if hint is float}


def _declared(cls: type, name: str) -> dict[str, Any]:
    """What `cls` and its bases declare about a field. A subclass overrides what it states."""
    fields = (vars(base).get("__dataclass_fields__", {}).get(name) for base in cls.__mro__[::-1])
    plain = {"bounds": {}, "split": False, "acting": False}  # A field declared without `setting`.
    return {k: x for f in fields if f for k, x in f.metadata.get(_DECLARED, plain).items()}


def _convert_field(cls: type, name: str, key: str, value: Any) -> Any:
    return _convert(key, value, _hints(cls)[name], _declared(cls, name).get("bounds", {}))


def _convert(key: str, value: Any, hint: Any, bounds: Mapping[str, float | None]) -> Any:
    origin, options = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        words = [x for x in options if str(value).lower() in typing.get_args(x)]  # Of a `Literal`.
        return None if value is None else _convert(key, value, (words or options)[0], bounds)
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
