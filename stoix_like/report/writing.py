"""Writes a report's folder: the page, the tables and the figures."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from etils.epath import Path

from stoix_like.core.errors import UsageError
from stoix_like.report import (
    baselines,
    distinctions,
    figures,
    latex,
    layout,
    names,
    ownership,
    page,
    results,
    spreadsheet,
    tables,
)
from stoix_like.report.analysis import Analysis, checked_bounds
from stoix_like.report.results import Result
from stoix_like.report.spreadsheet import Sheet
from stoix_like.storage import files


def write(
    folders: Sequence[Path],
    out: Path,
    bounds: Mapping[str, Any],
    owned: bool = False,
    shown: Mapping[str, Any] | None = None,
    sheet: Sheet | None = None,
) -> dict[str, Any]:
    """Writes the report on the runs and sweeps in `folders` to `out`, and returns a summary.

    `bounds` maps a task to the returns [LOW, HIGH] that normalise its scores, `shown` maps tasks
    and systems to their names, and `sheet` has baselines. All take precedence over those of a sweep
    among `folders`. Only a report's files are replaced, unless `out` is `owned` by a sweep, which
    renews its report whatever has happened to it.
    """
    analysis, notes = _analysed(folders, bounds, shown or {}, sheet)
    with files.reraise_as(f"out={out} cannot be written", UsageError):
        files.make_folder(out)
    returns, pictures = tables.final_returns(analysis), figures.draw(analysis)
    texts = {
        "report.html": page.render(analysis, returns, pictures, notes),
        "scores.csv": tables.as_csv(analysis),
        "table.tex": latex.table(analysis, returns, notes),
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
        | {"best_of": analysis.best_of(system, analysis.shared)}
        for system, x in analysis.aggregates["IQM"].items()
    }
    return {
        "out": str(out),
        "files": list(contents),
        "counts": dict(
            collections.Counter("imported" if x.imported else x.status for x in analysis.results)
        ),
        "aggregates": aggregates,
        "notes": notes
        + [f"{x.run.name} has no score: {x.cause}" for x in analysis.results if x.system == "?"],
    }


def _analysed(
    folders: Sequence[Path],
    bounds: Mapping[str, Any],
    shown: Mapping[str, Any],
    sheet: Sheet | None,
) -> tuple[Analysis, list[str]]:
    """The analysis of the runs beside the baselines, and the notes on them."""
    found, notes = distinctions.distinguished(results.collect(folders))
    plans = (x / "plan.json" for x in folders if (x / "plan.json").exists())
    sweeps = {x.parent: layout.presentation(files.read_document(x)) for x in plans}
    known = {env: pair for x in sweeps.values() for env, pair in x["bounds"].items()}
    known |= checked_bounds(bounds, sorted({env for x in found for env in (x.env, x.env_id)}))
    called = {key: name for x in sweeps.values() for key, name in x.get("names", {}).items()}
    found, tasks = names.applied(called | names.checked(shown, found), found)
    sheets = [
        (spreadsheet.read(baselines.kept_copy(folder, x["baselines"])), folder)
        for folder, x in sweeps.items()
        if "baselines" in x
    ]
    imported: dict[tuple[str, str], list[Result]] = {}
    for each, folder in [*sheets, *([(sheet, None)] if sheet else [])]:
        # A sweep's file speaks of that sweep's tasks, whatever others the report has.
        envs = {x.env for x in found if folder and x.run.is_relative_to(folder)}
        among = {env: tasks[env] for env in envs} or tasks
        seeds, said = baselines.imported(each, found, among)
        imported |= results.grouped(seeds, lambda x: (x.system, x.env))
        notes += said
    found += [seed for seeds in imported.values() for seed in seeds]
    analysis = Analysis(found, known, tasks)
    notes = [*analysis.versions.notes(), *notes, *baselines.unequal_steps(found, tasks)]
    return analysis, list(dict.fromkeys(notes))
