"""How a user's own classes and functions are named in files, and found again.

A name is MODULE:ATTRIBUTE. Importing a module runs it, so a name that comes from a file must pass
`require_allowed` before it goes to `find`. A run records the `versions` of its modules, so that a
later change to them can be told.
"""

import ast
import contextlib
import functools
import hashlib
import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from stoix_like.core.errors import UsageError, first_line

_registered: dict[str, Any] = {}
_OURS = ("stoix_like", "systems")
_INSTALLED = {"site-packages", "dist-packages"}
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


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


def modules_in(names: Iterable[str | None]) -> set[str]:
    """The modules of those names that are of the form MODULE:ATTRIBUTE."""
    return {name.partition(":")[0] for name in names if name and ":" in name}


def versions(modules: Iterable[str]) -> dict[str, str]:
    """A hash of the source of each of these modules, and of the user's own that they import.

    Nothing is imported. Comments, docstrings and layout do not count. Imports lead into an
    installed package only if one of `modules` is in it. A module without source is left out.
    """
    pending = set(modules)
    packages, seen, found = {name.partition(".")[0] for name in pending}, set(), {}
    while pending:
        seen.add(module := pending.pop())
        package, file = module.partition(".")[0], _source_file(module)
        if file and (package in packages or not _INSTALLED & set(file.parts)):
            with contextlib.suppress(OSError):
                found[module], imports = _read(file.read_bytes(), module, file.stem == "__init__")
                pending |= imports - seen
        pending |= {module.rpartition(".")[0]} - seen  # Importing it runs its package too.
    return dict(sorted(found.items()))


def _source_file(module: str) -> Path | None:
    """The file that `imported` would run, unless it is Python's or this project's."""
    top, *rest = parts = module.split(".")
    if not all(re.fullmatch(r"[\w-]+", x) for x in parts) or top in (
        *_OURS,
        *sys.stdlib_module_names,
    ):
        return None
    try:
        spec = importlib.util.find_spec(top) or PathFinder.find_spec(top, [os.getcwd()])
    except (ImportError, ValueError):  # It was made in memory, as a notebook's is.
        return None
    if not spec:
        return None
    inside = [Path(folder, *rest) for folder in spec.submodule_search_locations or ()]
    files = [x for path in inside for x in (path / "__init__.py", Path(f"{path}.py"))]
    files = files if rest else [Path(spec.origin or "")]
    return next((file for file in files if file.suffix == ".py" and file.is_file()), None)


@functools.lru_cache(maxsize=1024)
def _read(source: bytes, module: str, is_package: bool) -> tuple[str, frozenset[str]]:
    """The hash of a module's source, and the names in it that may be of modules that it uses."""
    try:
        tree = ast.parse(source)
        for node in ast.walk(tree):
            if isinstance(node, _DOCUMENTED) and ast.get_docstring(node) is not None:
                del node.body[0]
        version = hashlib.sha256(ast.unparse(tree).encode()).hexdigest()[:16]
    except (SyntaxError, ValueError, RecursionError):  # As in the middle of an edit.
        return hashlib.sha256(source).hexdigest()[:16], frozenset()
    package = module if is_package else module.rpartition(".")[0]
    return version, frozenset(name for node in ast.walk(tree) for name in _named(node, package))


def _named(node: ast.AST, package: str) -> Iterator[str]:
    """The modules in an import, or in text such as the entry point of a Gymnasium task."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        with contextlib.suppress(ImportError):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield from re.findall(r"\A([\w.]+):\w+\Z", node.value)
