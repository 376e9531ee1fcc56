"""Reads YAML that people write: in any Unicode encoding, with `3e-4` as a number, no key twice."""

import re
from typing import Any

import yaml
from etils.epath import Path

from stoix_like.core.errors import UsageError
from stoix_like.storage.files import MAX_NESTING

MAX_BYTES = 2**20
MAX_VALUES = 200_000  # Counted with every alias expanded.
_TAG = "tag:yaml.org,2002:"
_NUMBERS = {
    "int": r"[-+]?\d[\d_]*$",  # YAML 1.1 would read 010 as 8, and 1:30 as 90.
    "float": r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?$",
}


class _Loader(yaml.SafeLoader):
    """The safe loader, but with decimal numbers only and with dates left as text."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [x for x in resolvers if not x[0].endswith((*_NUMBERS, "timestamp"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


for _kind, _pattern in _NUMBERS.items():
    _Loader.add_implicit_resolver(_TAG + _kind, re.compile(_pattern), list("-+.0123456789"))
_Loader.add_constructor(_TAG + "int", lambda _, node: int(node.value.replace("_", "")))


def read(path: Path) -> dict[str, Any]:
    """Reads a mapping, or raises a `UsageError` that says what is wrong and on which line."""
    try:
        with path.open("rb") as file:
            written: Any = file.read(MAX_BYTES + 1)
        if len(written) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES // 2**20} MiB")
        loader = _Loader(_as_text(written))
        if not isinstance(root := _only_document(loader), yaml.MappingNode):
            raise ValueError("it should hold keys and values")
        _check(root)
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise UsageError(f"{path} cannot be read: {line}{error.problem}.") from error
    except RecursionError:
        raise UsageError(f"{path} is nested more than {MAX_NESTING} deep.") from None
    except (OSError, ValueError, yaml.YAMLError) as error:
        cause = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise UsageError(f"{path} cannot be read: {cause}.") from error


def _as_text(written: bytes) -> str:
    wide = written[:2] in (b"\xff\xfe", b"\xfe\xff")
    try:
        text = written.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        text = written.decode("cp1252", "replace")
    text = re.sub(r"(?m)^```\w*", "", text)  # A Markdown fence, copied with the text.
    return text.replace("\xa0", " ").expandtabs(2)  # YAML takes neither for a space.


def _only_document(loader: _Loader) -> Any:
    documents = []
    while loader.check_node():
        documents.append(loader.get_node())
    filled = [node for node in documents if node and node.value]
    if filled[1:]:
        raise ValueError("it has several documents")
    return next(iter(filled), None)


def _check(root: yaml.Node) -> None:
    """Refuses duplicate keys, and a document that is too deep or too large once expanded."""
    pending, count = [(root, 0)], 0
    while pending:
        (node, depth), count = pending.pop(), count + 1
        if depth > MAX_NESTING:
            raise ValueError(f"it is nested more than {MAX_NESTING} deep")
        if count > MAX_VALUES:
            raise ValueError(f"it stands for more than {MAX_VALUES:,} values")
        if isinstance(node, yaml.SequenceNode):
            pending += [(child, depth + 1) for child in node.value]
        elif isinstance(node, yaml.MappingNode):
            _refuse_duplicates([key for key, _ in node.value])
            pending += [(child, depth + 1) for _, child in node.value]


def _refuse_duplicates(keys: list[yaml.Node]) -> None:
    lines: dict[str, int] = {}
    for key in keys:
        name, line = str(key.value), key.start_mark.line + 1
        if name in lines:
            raise ValueError(f"'{name}' is given twice, on lines {lines[name]} and {line}")
        lines[name] = line
