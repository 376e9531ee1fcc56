"""From a sweep file and the command line to a `SweepConfig`."""

from collections.abc import Iterator, Mapping
from typing import Any

from stoix_like.config import presets
from stoix_like.core.errors import UsageError, unknown
from stoix_like.core.settings import NAMED, nested, parse
from stoix_like.storage import files, typed_yaml
from stoix_like.sweep.settings import SweepConfig

# Below these, names are someone else's, and keep their letter case and their dots.
_FOREIGN = ("bounds", "slurm.options")


def read(text: str, typed: Mapping[str, Any]) -> SweepConfig:
    """`text` is a path, or the name of a sweep that is shipped."""
    path, shipped = files.path_of(text), presets.shipped_sweeps()
    if not path.exists():
        if "/" in text or "." in text:
            raise UsageError(f"{text} does not exist.")
        if text.lower() not in shipped:
            raise unknown("file or shipped sweep", text, sorted(shipped))
        path = files.path_of(str(shipped[text.lower()]))
    values = _flat(typed_yaml.read(path)) | _flat(typed)
    rules = values.get(("rules",), [])
    values[("rules",)] = [nested(_flat(x)) for x in (rules if isinstance(rules, list) else [rules])]
    config = parse(SweepConfig, nested(values))
    for key in ("systems", "envs", "seeds"):
        if not getattr(config, key):
            raise UsageError(f"{text} names no {key}.")
    return config


def _flat(values: Any) -> dict[tuple[str, ...], Any]:
    """By path, however keys are dotted, nested or capitalised. An empty section says nothing."""
    if not isinstance(values, Mapping):
        raise UsageError(f"a rule has keys and values, and {values!r} does not.")
    flat: dict[tuple[str, ...], Any] = {}
    for path, value in _leaves(values, ()):
        if path in flat:
            raise UsageError(f"{'.'.join(path)} is given twice.")
        flat[path] = value
    for path in flat:
        for group in (path[:end] for end in range(1, len(path)) if path[:end] in flat):
            raise UsageError(f"{'.'.join(group)} is given both a value and keys.")
    return {path: x for path, x in flat.items() if x is not None or len(path) > 1}


def _leaves(values: Mapping, prefix: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in values.items():
        path, rest = prefix, str(key).strip()
        while rest:
            name, _, rest = (rest, "", "") if ".".join(path) in _FOREIGN else rest.partition(".")
            path += (name if "kwargs" in path or ".".join(path) in _FOREIGN else name.lower(),)
        if isinstance(value, Mapping):
            yield from _leaves(value, path)
        else:
            short = len(path) == 2 and path[0] in ("overrides", "grid") and path[1] in NAMED
            yield (*path, "name") if short else path or ("",), value
