"""Tells the files that a report wrote from a user's own that have the same names."""

import base64
import contextlib
import hashlib
from collections.abc import Iterable, Mapping

from etils.epath import Path

from stoix_like.core.errors import UsageError
from stoix_like.report import tables
from stoix_like.storage import files

MANIFEST = ".report.json"  # By file name, the hashes of what reports have written there.
_TITLE = b"<title>Benchmark report</title>"


def own_files(out: Path, names: Iterable[str]) -> dict[str, str]:
    """Those of these files in `out` that are as a report wrote them, with their hashes."""
    present = {x: (out / x).read_bytes() for x in names if (out / x).exists()}
    known = None
    with contextlib.suppress(UsageError):
        known = files.read_document(out / MANIFEST)
    return {
        name: _hash(content)
        for name, content in present.items()
        if (
            _is_of_first_release(name, present)
            if known is None
            else _hash(content) in known.get(name, ())
        )
    }


def replace_report(out: Path, own: Mapping[str, str], contents: Mapping[str, bytes]) -> None:
    """Writes `contents` in the place of the `own` files. After a crash, all still count as ours."""
    new = {name: [_hash(content)] for name, content in contents.items()}
    both = {name: [*new.get(name, ()), *filter(None, [own.get(name)])] for name in {**own, **new}}
    files.write_json(out / MANIFEST, both)
    for name in own.keys() - contents.keys():  # It would be mistaken for a part of this report.
        (out / name).unlink()
    for name, content in contents.items():
        files.write_atomic(out / name, content)
    files.write_json(out / MANIFEST, new)


def _is_of_first_release(name: str, present: Mapping[str, bytes]) -> bool:
    """Release 0.1.0 kept no manifest. Its page holds its pictures, and its PDFs have no date."""
    page, content, (stem, _, kind) = (
        present.get("report.html", b""),
        present[name],
        name.partition("."),
    )
    if kind in ("png", "pdf"):
        shown = (png := present.get(f"{stem}.png")) and base64.b64encode(png) in page
        undated = b"Matplotlib" in content and b"/CreationDate" not in content
        return bool(shown) and (kind == "png" or undated)
    starts = {"csv": ",".join(tables.COLUMNS), "tex": tables.TEX_COMMENT, "html": "<!doctype html>"}
    return _TITLE in page and content.startswith(starts[kind].encode())


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
