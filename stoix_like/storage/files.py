"""Files on a disk or in a bucket, through `epath`, the path layer that Orbax uses too."""

import contextlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import yaml
from etils.epath import Path

from stoix_like.core.errors import RunError, UsageError, first_line

FORMAT_VERSION = 1  # Of run directories, checkpoints, exports and sweeps.
MAX_DOCUMENT_BYTES = 64 * 2**20
MAX_NESTING = 32
_LFS_POINTER = b"version https://git-lfs"


def path_of(text: str | os.PathLike) -> Path:
    """The path for a local name, with `~` expanded, or for `gs://BUCKET/FOLDER`."""
    text = os.fspath(text)
    if text.startswith("gs://"):
        import fsspec

        # Cached listings would miss what other processes, and TensorStore in this one, write.
        fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    elif "://" in text:
        raise UsageError(f"{text} is neither a local path nor of the form gs://BUCKET/FOLDER.")
    return Path(os.path.expanduser(text))


def is_remote(path: Path) -> bool:
    """Whether the path is in a bucket."""
    return "://" in str(path)


def absolute(path: Path) -> Path:
    """The absolute form of a local path. A path in a bucket is returned as it is."""
    return path if is_remote(path) else path.resolve()


def children(folder: Path) -> list[Path]:
    """A folder's entries in sorted order, or an empty list if there is no such folder."""
    return sorted(x for x in folder.iterdir() if x != folder) if folder.is_dir() else []


def make_folder(folder: Path) -> Path:
    """Creates a local folder and returns it.

    A bucket is left alone: it needs no folders, and asking for one could create a new bucket.
    """
    if not is_remote(folder):
        os.makedirs(folder, exist_ok=True)
    return folder


def write_atomic(path: Path, content: str | bytes | Iterable[bytes]) -> None:
    """Writes a file atomically, so that even after a crash it is the old one or the new one."""
    content = content.encode() if isinstance(content, str) else content
    pieces: Any = [content] if isinstance(content, bytes) else content
    with reraise_as(f"{path} could not be written"):
        if is_remote(path):  # An object appears whole or not at all.
            with path.open("wb") as upload:
                for piece in pieces:
                    upload.write(piece)
            return
        partial = path.with_name(f".{path.name}.partial")
        try:
            with open(partial, "wb") as file:
                file.writelines(pieces)
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)


def is_partial(path: Path) -> bool:
    """Whether this is what a crash left of `write_atomic`."""
    return path.name.startswith(".") and path.name.endswith(".partial")


def write_json(path: Path, content: Any, limit: int = MAX_DOCUMENT_BYTES) -> None:
    """Writes indented JSON atomically, unless it has NaN or infinity or could not be read back."""
    text = json.dumps(content, indent=2, allow_nan=False) + "\n"
    require_readable(path, content, len(text), limit)
    write_atomic(path, text)


def require_readable(path: Path, content: Any, size: int, limit: int = MAX_DOCUMENT_BYTES) -> None:
    """Refuses `content` of `size` bytes if `read_document` would."""
    with reraise_as(f"{path} could not be read back, so it is not written", UsageError):
        _refuse_large(size, limit)
        _refuse_deep(content)


def read_document(path: Path, limit: int = MAX_DOCUMENT_BYTES) -> dict[str, Any]:
    """Reads a mapping from JSON, or from YAML if the name ends in `.yaml`.

    The file need not be trusted: it cannot name code to run, and its size and depth are limited.
    """
    load: Callable[[bytes], Any] = _load_yaml if path.suffix == ".yaml" else json.loads
    try:
        with path.open("rb") as file:  # As bytes, so that the parser handles BOMs and UTF-16.
            written: Any = file.read(limit + 1)
        if written.startswith(_LFS_POINTER):
            raise _pointer_error(path)
        _refuse_large(len(written), limit)
        if not isinstance(content := load(written), dict):
            raise ValueError("it should hold keys and values")
        _refuse_deep(content)
    except UsageError:
        raise
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise UsageError(f"{path} cannot be read: {' '.join(str(error).split())}") from error
    return content


def require_version(document: dict[str, Any], where: Path, key: str = "format_version") -> None:
    """Refuses a document, read from `where`, whose format version this release cannot read."""
    version = document.get(key)
    if type(version) is int and version > FORMAT_VERSION:
        raise UsageError(
            f"{where} has {key} {version}, which is newer than the {FORMAT_VERSION} that"
            " this release reads. Upgrade stoix-like."
        )
    if version != FORMAT_VERSION:
        raise UsageError(f"{where} has no {key} that stoix-like has written: {version!r}.")


def refuse_lfs_pointers(folder: Path, depth: int = 4) -> None:
    """Raises a helpful error if a file in the folder is a Git LFS pointer instead of its data."""
    for path in children(folder) if depth else ():
        if path.is_dir():
            refuse_lfs_pointers(path, depth - 1)
        elif path.stat().length < 1024 and path.read_bytes().startswith(_LFS_POINTER):
            raise _pointer_error(path)


@contextlib.contextmanager
def reraise_as(problem: str, kind: type[Exception] = RunError) -> Iterator[None]:
    """Re-raises a library's exception as `kind`, with the message "PROBLEM: its first line"."""
    try:
        yield
    except (UsageError, RunError):
        raise
    except Exception as error:  # Orbax, TensorStore and the bucket's client raise many kinds.
        raise kind(f"{problem}: {first_line(error)}") from error


def _pointer_error(path: Path) -> UsageError:
    return UsageError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")


def _load_yaml(written: bytes) -> Any:
    if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(written, yaml.SafeLoader)):
        raise ValueError("it has aliases, which can stand for more data than there is memory")
    return yaml.safe_load(written)


def _refuse_large(size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(f"it is larger than {limit // 2**20} MiB")


def _refuse_deep(node: Any, depth: int = 0) -> None:
    if depth > MAX_NESTING:
        raise ValueError(f"it is nested more than {MAX_NESTING} deep")
    if isinstance(node, dict | list | tuple):
        for child in node.values() if isinstance(node, dict) else node:
            _refuse_deep(child, depth + 1)
