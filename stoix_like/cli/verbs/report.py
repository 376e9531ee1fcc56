"""`stoix-like report` makes a page, figures and tables from runs and sweeps."""

from dataclasses import dataclass
from typing import Any

from stoix_like.core.settings import setting
from stoix_like.platform.terminal import Console
from stoix_like.report import spreadsheet, writing
from stoix_like.storage import files, user_yaml

PATHS = "DIR..."


@dataclass(frozen=True)
class Options:
    """The keys of `stoix-like report`."""

    out: str = setting("report", "The folder to write, replacing any report there.", text=True)
    bounds: str | None = setting(
        None, "A YAML file of `TASK: [LOW, HIGH]`, the returns to take as 0 and 1.", text=True
    )
    baselines: str | None = setting(
        None,
        "A CSV file of others' scores, with the columns method, env, seed and score.",
        text=True,
    )
    names: str | None = setting(
        None, "A YAML file of `TASK: NAME` and `SYSTEM: NAME`, the names to show.", text=True
    )


def run(paths: list[str], options: Options, overrides: dict[str, Any]) -> dict[str, Any]:
    """Writes the report, and returns its files and each system's normalised IQM."""
    bounds = user_yaml.read(files.path_of(options.bounds)) if options.bounds else {}
    names = user_yaml.read(files.path_of(options.names)) if options.names else {}
    sheet = spreadsheet.read(files.path_of(options.baselines)) if options.baselines else None
    folders, out = list(map(files.path_of, paths)), files.path_of(options.out)
    return writing.write(folders, out, bounds, shown=names, sheet=sheet)


def show(result: dict[str, Any]) -> None:
    """Prints how the runs ended, each system's IQM and the files that were written."""
    aggregates = (
        f"{system} {x['iqm']:.2f} ({x['interval'][0]:.2f} to {x['interval'][1]:.2f})"
        + f", the best of {x['best_of']:,} settings" * (x["best_of"] > 1)
        for system, x in result["aggregates"].items()
    )
    rows = {
        "runs": ", ".join(f"{count:,} {status}" for status, count in result["counts"].items()),
        "IQM": "\n".join(aggregates),
        "page": f"{result['out']}/report.html",
        "also": ", ".join(name for name in result["files"] if not name.endswith((".html", ".pdf"))),
    }
    rows = {name: text for name, text in rows.items() if text}
    Console().table("The report, with every figure also as a PDF", rows)
