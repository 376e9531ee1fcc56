"""Writes a report's folder: the page, the tables and the figures."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from etils.epath import Path

from stoix_like.core.errors import UsageError
from stoix_like.report import distinctions, figures, ownership, page, results, tables
from stoix_like.report.analysis import Analysis, checked_bounds
from stoix_like.storage import files


def write(
    folders: Sequence[Path], out: Path, bounds: Mapping[str, Any], owned: bool = False
) -> dict[str, Any]:
    """Writes the report on the runs and sweeps in `folders` to `out`, and returns a summary.

    `bounds` maps a task to the returns [LOW, HIGH] that normalise its scores. They take precedence
    over those of a sweep among `folders`. Only a report's files are replaced, unless `out` is
    `owned` by a sweep, which renews its report whatever has happened to it.
    """
    found, notes = distinctions.distinguished(results.collect(folders))
    known: dict[str, list[float]] = {}
    for plan in (x / "plan.json" for x in folders if (x / "plan.json").exists()):
        known |= files.read_document(plan)["jobs"][-1]["settings"]["bounds"]
    known |= checked_bounds(bounds, sorted({env for x in found for env in (x.env, x.env_id)}))
    with files.reraise_as(f"out={out} cannot be written", UsageError):
        files.make_folder(out)
    analysis = Analysis(found, known)
    returns, pictures = tables.final_returns(analysis), figures.draw(analysis)
    texts = {
        "report.html": page.render(analysis, returns, pictures, notes),
        "scores.csv": tables.as_csv(analysis),
        "table.tex": tables.as_tex(analysis, returns),
    }
    contents = {name: text.encode() for name, text in texts.items()}
    kinds = {
        f"{name}.{kind}": (name, kind) for name in page.PICTURES for kind in figures.Picture._fields
    }
    contents |= {
        x: getattr(pictures[name], kind) for x, (name, kind) in kinds.items() if name in pictures
    }
    with files.reraise_as(f"out={out} cannot be written", UsageError):
        own = ownership.own_files(out, [*texts, *kinds])
        if not owned and (others := [x for x in contents if x not in own and (out / x).exists()]):
            raise UsageError(
                f"out={out} has {', '.join(others)}, which no report wrote in that form. Nothing"
                " was changed. Move what is yours, or choose another out."
            )
        ownership.replace_report(out, own, contents)
    aggregates = {
        system: {"iqm": float(x.value), "interval": [float(x.low), float(x.high)]}
        for system, x in analysis.aggregates["IQM"].items()
    }
    return {
        "out": str(out),
        "files": list(contents),
        "counts": dict(collections.Counter(result.status for result in found)),
        "aggregates": aggregates,
        "notes": notes
        + [f"{x.run.name} has no score: {x.cause}" for x in found if x.system == "?"],
    }
