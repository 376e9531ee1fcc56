"""Writes api.md from the signatures, docstrings and field comments: make reference"""

import ast
import dataclasses
import importlib
import inspect
import pkgutil
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import stoix_like
from stoix_like.config import catalogue
from stoix_like.networks.distributions import Distribution
from stoix_like.rl.critics import Units

PAGE = Path(__file__).with_name("api.md")
_SURFACE = Path(__file__).parents[1] / "tests/data/surface.txt"
_OPENING = """\
# Python reference

`make reference` writes this page from the docstrings. [The Python guide](python.md) shows these
names in use. Shapes are in brackets: `[T, B]` is time by batch, `[]` is a scalar, and `[...]`
stands for any batch axes.
"""
_SECTIONS = {
    "Training and policies": "train load_policy load_state main Run Policy Callback UsageError"
    " RunError __version__",
    "Tasks": "Environment EnvSpec Outcome Discrete MultiDiscrete Box Numbers Image",
    "Algorithms": "System ActorCritic SystemConfig NetworkConfig setting Agent Observation Rollout"
    " Mode Params Optimiser lambda_returns",
}
_RETURNED = """\
## Returned objects

You get these from `ActorCritic.policy` and `Params.units`. The methods shown here are public, but
the classes cannot be imported from `stoix_like`.
"""
_SYSTEMS = """\
## The four systems

Subclass one of these to [change its loss](python.md#a-changed-loss).
"""
_BLOCKS = """\
## Building blocks

**Nothing in this section carries a promise of compatibility.** These are the parts from which the
four systems are made. You may import them, but a later release may change or remove any of them.
"""
_DATASET_METHODS = ("System.sequence_spec", "System.learn_with_dataset")
_OLD_NAMES = ("lesson", "study")  # Of those two.
_WIDTH = 100


def page() -> str:
    promised = re.findall(r"^python ([\w.]+)", _SURFACE.read_text(), re.MULTILINE)
    promised += _DATASET_METHODS
    parts = [_OPENING]
    for heading, names in _SECTIONS.items():
        parts.append(f"## {heading}\n\nImport these from `stoix_like`.\n")
        for name in names.split():
            parts += _public(name, getattr(stoix_like, name), promised)
    parts.append(_RETURNED)
    for returned in (Distribution, Units):
        parts += _public(returned.__name__, returned, promised)
    parts.append(_SYSTEMS)
    for name in catalogue.SYSTEMS:
        system, module = catalogue.find_system(name), importlib.import_module(f"systems.{name}")
        for own in (system, system.Config, module.Batch):
            parts += _public(f"systems.{name}.{own.__name__}", own, promised)
    parts.append(_BLOCKS)
    for package in ("stoix_like.rl", "stoix_like.search"):
        for found in pkgutil.iter_modules(importlib.import_module(package).__path__):
            parts += _blocks(importlib.import_module(f"{package}.{found.name}"), promised)
    return "\n".join(part for part in parts if part)


def _public(name: str, thing: Any, promised: list[str]) -> Iterator[str]:
    """A public name, and of a class only the members that are promised."""
    if name == "__version__":
        yield f"### `{name}`\n\nThe version of the package, as a string.\n"
        return
    yield from _entry(name, thing, level=3)
    members = [x.rpartition(".")[2] for x in promised if x.rpartition(".")[0] == name]
    for member in members:
        if _is_method(found := inspect.getattr_static(thing, member, None)):
            yield from _entry(f"{name}.{member}", found, level=4)


def _blocks(module: Any, promised: list[str]) -> Iterator[str]:
    """What a module defines, apart from what the public sections have shown."""
    yield f"### `{module.__name__}`\n\n{_prose(module.__doc__)}"
    for name, thing in vars(module).items():
        defined = inspect.isfunction(thing) or inspect.isclass(thing)
        if name.startswith("_") or not defined or thing.__module__ != module.__name__:
            continue
        if name not in promised:
            yield from _entry(name, thing, level=4)
        for member, found in vars(thing).items():
            if inspect.isfunction(found) and found.__module__ != module.__name__:
                continue  # A library's decorator has added it.
            skipped = member.startswith("_") or member in _OLD_NAMES
            if _is_method(found) and not (skipped or f"{name}.{member}" in promised):
                # `System` copies its renamed methods into every subclass.
                inherited = any(found is getattr(base, member, None) for base in thing.__bases__)
                yield from () if inherited else _entry(f"{name}.{member}", found, level=4)


def _is_method(member: Any) -> bool:
    return inspect.isfunction(member) or isinstance(member, property | classmethod | staticmethod)


def _entry(name: str, thing: Any, level: int) -> Iterator[str]:
    """The heading, the signature, the docstring and any fields."""
    is_property = isinstance(thing, property)
    source = textwrap.dedent(inspect.getsource(thing.fget if is_property else thing))
    node = ast.parse(source).body[0]
    assert isinstance(node, ast.ClassDef | ast.FunctionDef)
    if not (docstring := ast.get_docstring(node)):
        raise ValueError(f"{name} has no docstring.")
    yield f"{'#' * level} `{name}`\n"
    yield f"```python\n{_signature(node, is_property)}\n```\n"
    yield _prose(docstring)
    if isinstance(node, ast.ClassDef) and name.endswith("Config"):
        group = "network" if name == "NetworkConfig" else "system"
        yield f"Its fields are [`{group}.*` settings](reference.md#the-{group}).\n"
    elif isinstance(node, ast.ClassDef) and _is_record(thing):
        yield "".join(_fields(node, source.splitlines()))


def _is_record(thing: Any) -> bool:
    return dataclasses.is_dataclass(thing) or hasattr(thing, "_fields")


def _signature(node: ast.ClassDef | ast.FunctionDef, is_property: bool) -> str:
    if isinstance(node, ast.ClassDef):
        bases = ", ".join(map(ast.unparse, node.bases))
        return f"class {node.name}({bases})" if bases else f"class {node.name}"
    result = ast.unparse(node.returns).strip("'") if node.returns else "None"
    if is_property:
        return f"{node.name}: {result}"
    arguments = re.sub(r"^(self|cls)(, |$)", "", ast.unparse(node.args)).replace("=", " = ")
    if len(line := f"{node.name}({arguments}) -> {result}") <= _WIDTH:
        return line
    each = re.split(r", (?=[*/]|\w+:)", arguments)
    return "\n".join([f"{node.name}(", *(f"    {x}," for x in each), f") -> {result}"])


def _fields(node: ast.ClassDef, lines: list[str]) -> Iterator[str]:
    """A list item for each field, with the comments above it and beside it."""
    start = node.lineno
    for field in node.body:
        if isinstance(field, ast.AnnAssign):
            comments = re.findall(r"# (.*)", "\n".join(lines[start : field.end_lineno]))
            default = field.value and not isinstance(field.value, ast.Call)
            declared = f"{ast.unparse(field.target)}: {ast.unparse(field.annotation)}"
            about = f": {_escaped(' '.join(comments))}" if comments else ""
            yield f"- `{ast.unparse(field) if default else declared}`{about}\n"
        start = field.end_lineno or start


def _prose(docstring: str) -> str:
    """A docstring in Google's style, as Markdown."""
    return "\n".join(f"{_paragraph(text)}\n" for text in inspect.cleandoc(docstring).split("\n\n"))


def _paragraph(text: str) -> str:
    if text.startswith(" "):  # An equation or an example.
        return f"```\n{textwrap.dedent(text)}\n```"
    title, _, body = text.partition("\n")
    if title not in ("Args:", "Attributes:", "Raises:", "Returns:", "Yields:"):
        return _escaped(text)
    if title in ("Returns:", "Yields:"):
        return f"{title} {_escaped(' '.join(body.split()))}"
    items = (" ".join(x.split()).partition(": ") for x in re.split(r"\n(?=    \S)", body))
    return "\n".join([title, "", *(f"- `{name}`: {_escaped(about)}" for name, _, about in items)])


def _escaped(text: str) -> str:
    """Keeps Markdown from reading the mathematics outside backticks as emphasis, links or HTML."""
    marks = r"(`[^`]*`)|[*<~]|(?<![^\W_])_|_(?![^\W_])|(?<=\])\("
    return re.sub(marks, lambda found: found[1] or f"\\{found[0]}", text)


if __name__ == "__main__":
    PAGE.write_text(page())
