"""Writes a report's folder: the page, the tables and the figures."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from etils.epath import Path

from stoix_like.core.errors import UsageError
from stoix_like.report import figures, page, results, tables
from stoix_like.report.analysis import Analysis, checked_bounds
from stoix_like.storage import files


def write(folders: Sequence[Path], out: Path, bounds: Mapping[str, Any]) -> dict[str, Any]:
    """Writes the report on the runs and sweeps in `folders` to `out`, and returns a summary.

    `bounds` maps a task to the returns [LOW, HIGH] that normalise its scores. They take precedence
    over those of a sweep among `folders`.
    """
    found = results.collect(folders)
    known: dict[str, list[float]] = {}
    for plan in (x / "plan.json" for x in folders if (x / "plan.json").exists()):
        known |= files.read_document(plan)["jobs"][-1]["settings"]["bounds"]
    known |= checked_bounds(bounds, sorted({result.env for result in found}))
    with files.reraise_as(f"out={out} cannot be written", UsageError):
        files.make_folder(out)
    analysis = Analysis(found, known)
    returns, pictures = tables.final_returns(analysis), figures.draw(analysis)
    contents: dict[str, str | bytes] = {
        "report.html": page.render(analysis, returns, pictures),
        "scores.csv": tables.as_csv(analysis),
        "table.tex": tables.as_tex(analysis, returns),
    }
    for name in page.PICTURES:
        for kind in figures.Picture._fields:
            if name in pictures:
                contents[f"{name}.{kind}"] = getattr(pictures[name], kind)
            else:  # An earlier report's figure would be mistaken for part of this one.
                (out / f"{name}.{kind}").unlink(missing_ok=True)
    for name, content in contents.items():
        files.write_atomic(out / name, content)
    aggregates = {
        system: {"iqm": float(x.value), "interval": [float(x.low), float(x.high)]}
        for system, x in analysis.aggregates["IQM"].items()
    }
    return {
        "out": str(out),
        "files": list(contents),
        "counts": dict(collections.Counter(result.status for result in found)),
        "aggregates": aggregates,
        "notes": [f"{x.run.name} has no score: {x.cause}" for x in found if x.system == "?"],
    }
