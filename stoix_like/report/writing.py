"""Writes a report's folder."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from etils.epath import Path

from stoix_like.core.errors import UsageError
from stoix_like.report import figures, page, results, tables
from stoix_like.report.analysis import Analysis, checked_bounds
from stoix_like.storage import files


def write(folders: Sequence[Path], out: Path, bounds: Mapping[str, Any]) -> dict[str, Any]:
    """`bounds` override those that a sweep among `folders` has."""
    found = results.collect(folders)
    planned = [x / "plan.json" for x in folders if (x / "plan.json").exists()]
    known = {
        k: x
        for plan in planned
        for k, x in files.read_document(plan)["jobs"][-1]["settings"]["bounds"].items()
    }
    known |= checked_bounds(bounds, sorted({result.env for result in found}))
    with files.failing_as(f"out={out} cannot be written", UsageError):
        files.made(out)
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
            else:  # Left by an earlier report, it would pass for one of this.
                (out / f"{name}.{kind}").unlink(missing_ok=True)
    for name, content in contents.items():
        files.write_whole(out / name, content)
    overall = analysis.aggregates["IQM"].items()
    return {
        "out": str(out),
        "files": list(contents),
        "counts": dict(collections.Counter(result.status for result in found)),
        "aggregates": {
            k: {"iqm": float(x.value), "interval": [float(x.low), float(x.high)]}
            for k, x in overall
        },
        "notes": [f"{x.run.name} has no score: {x.cause}" for x in found if x.system == "?"],
    }
