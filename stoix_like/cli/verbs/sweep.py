"""`stoix-like sweep`."""

import dataclasses
import sys
from dataclasses import dataclass
from typing import Any

from stoix_like.core.settings import parse
from stoix_like.platform.terminal import Console, score
from stoix_like.report.results import in_words
from stoix_like.sweep import coordinator, settings
from stoix_like.sweep.settings import Invocation, SweepConfig

PATHS = "FILE"
MAX_LISTED = 20


@dataclass(frozen=True)
class Options(SweepConfig, Invocation):
    pass


def run(paths: list[str], overrides: dict[str, Any]) -> dict[str, Any]:
    own = [field.name for field in dataclasses.fields(Invocation)]
    asked = parse(Invocation, {key: x for key, x in overrides.items() if key in own})
    config = settings.read(paths[0], {key: x for key, x in overrides.items() if key not in own})
    result = coordinator.sweep(config, asked, lambda text: print(text, file=sys.stderr, flush=True))
    faults = [] if asked.dry_run else _faults(result)
    return result | {"notes": [], "error": " ".join(faults) or None}


def show(result: dict[str, Any]) -> None:
    if "jobs" in result:
        _show_plan(result)
        return
    counts = ", ".join(f"{count:,} {status}" for status, count in result["counts"].items() if count)
    found = ", ".join(f"{kind} in {count:,}" for kind, count in result["findings"].items())
    best = (
        f"{x['system']} on {x['env']}: {score(x['score'])}"
        + f" with {in_words(x['settings'])}" * bool(x["settings"])
        for x in result["selected"]
    )
    rows = {
        "jobs": counts,
        "failed": _some([f"{x['id']}: {x['error']}\n  see {x['log']}" for x in result["failed"]]),
        "diagnosed": found and f"{found} (members; see each run's failure_report.json)",
        "selected": _some(list(best)),
        "report": result["report"],
    }
    Console().table(f"The sweep in {result['run_dir']}", {k: x for k, x in rows.items() if x})


def _show_plan(plan: dict[str, Any]) -> None:
    width = max(len(job["id"]) for job in plan["jobs"])
    for job in plan["jobs"]:
        budget = ", ".join(f"{amount:,} {unit}" for unit, amount in job["budget"].items())
        tried = in_words(job["settings"].get("point", {}) | job["settings"].get("grid", {}))
        first, count = "".join(job["depends_on"][:1]), len(job["depends_on"])
        after = f"after {count:,} jobs" if count > 1 else first and f"after {first}"
        details = "; ".join(filter(None, (budget, tried, after)))
        print(f"{job['id']:<{width}}  {job['resource']:<11}  {details}")
    print(f"{len(plan['jobs']):,} jobs with the {plan['preset']} presets. Hash: {plan['hash']}")


def _faults(result: dict[str, Any]) -> list[str]:
    counts, diverged = result["counts"], result["findings"].get("divergence", 0)
    failed = (
        f"{counts['failed']:,} jobs failed, and {counts['skipped']:,} that needed them did not run."
    )
    return [failed] * bool(counts["failed"]) + [f"{diverged:,} members diverged."] * bool(diverged)


def _some(lines: list[str]) -> str:
    more = [f"and {len(lines) - MAX_LISTED:,} more"] if lines[MAX_LISTED:] else []
    return "\n".join(lines[:MAX_LISTED] + more)
