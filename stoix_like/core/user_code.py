"""How a user's own classes and functions are named in files, and found again.

A name is MODULE:ATTRIBUTE. Importing a module runs it, so a name that comes from a file must pass
`require_allowed` before it goes to `find`.
"""

import importlib
import os
import sys
from collections.abc import Collection, Iterable
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from stoix_like.core.errors import UsageError, first_line

_registered: dict[str, Any] = {}


def qualified(thing: Any) -> str:
    """The name of a class or function, as MODULE:ATTRIBUTE."""
    module = thing.__module__
    if module == "__main__":  # A later process imports the script by its own name.
        main = sys.modules[module]
        module = (
            main.__spec__.name if main.__spec__ else Path(vars(main).get("__file__", module)).stem
        )
    return f"{module}:{thing.__qualname__}"


def name_of(thing: Any) -> str:
    """Registers `thing` under its qualified name, and returns that name."""
    return register(qualified(thing), thing)


def register(name: str, thing: Any) -> str:
    """Makes `name` find `thing` in this process, even if it could not be imported."""
    _registered[name] = thing
    return name


def is_registered(name: str) -> bool:
    """Whether the object was passed in from Python, and so needs no import."""
    return name in _registered


def find(name: str) -> Any:
    """The object that a name stands for. Its module is imported unless it is registered."""
    if name in _registered:
        return _registered[name]
    module, _, attribute = name.partition(":")
    if attribute.endswith("()"):
        raise UsageError(
            f"{name} was given arguments that could not be saved. Hand over the same object again:"
            " load_policy(PATH, torso=...)."
        )
    if (found := vars(imported(module)).get(attribute)) is None:
        raise UsageError(f"{name} does not exist: define it at the top level of {module}.")
    return found


def imported(module: str) -> ModuleType:
    """Imports a module as `python -m` would, which also looks in the working directory."""
    if "" not in sys.path and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return importlib.import_module(module)
    except Exception as error:
        absent = isinstance(error, ModuleNotFoundError) and error.name == module.partition(".")[0]
        hint = ". Install it, or put its folder on PYTHONPATH." if absent else ""
        raise UsageError(
            f"module {module} cannot be imported: {first_line(error)}{hint}"
        ) from error


def search_path(modules: Iterable[str]) -> str:
    """The PYTHONPATH that a later process needs, if `modules` lie beside a script elsewhere."""
    folder = os.path.relpath(sys.path[0] or ".")
    if folder == "." or not any(PathFinder.find_spec(x.split(".")[0], [folder]) for x in modules):
        return ""
    return os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))


def require_allowed(names: Iterable[str | None], allowed: Collection[str], where: object) -> None:
    """Refuses names from modules that are not `allowed`. A name without a colon has no module."""
    foreign = [name for name in names if name and ":" in name and name not in _registered]
    if modules := sorted({name.partition(":")[0] for name in foreign} - set(allowed)):
        raise UsageError(
            f"{where} needs code from {', '.join(modules)}, and importing a module runs it."
            f" If you trust that code, add allow={','.join(sorted({*modules, *allowed}))}"
        )
