"""`stoix-like sweep` runs or resumes the benchmark that a file describes."""

from dataclasses import dataclass, fields
from typing import Any

from stoix_like.platform.terminal import Console, score, tell
from stoix_like.report.results import in_words
from stoix_like.sweep import coordinator, settings
from stoix_like.sweep.settings import Invocation, SweepConfig

PATHS = "FILE"
MAX_LISTED = 20


@dataclass(frozen=True)
class Options(SweepConfig, Invocation):
    """The keys of `stoix-like sweep`: those of the file, and those of this invocation."""


def run(paths: list[str], options: Options, overrides: dict[str, Any]) -> dict[str, Any]:
    """Runs the sweep. Its result has an `error` if a job failed or a member diverged."""
    own = ["json", *(field.name for field in fields(Invocation))]
    config = settings.read(paths[0], {key: x for key, x in overrides.items() if key not in own})
    result = coordinator.sweep(config, options, tell)
    faults = [] if options.dry_run else _faults(result)
    return result | {"error": " ".join(faults) or None}


def show(result: dict[str, Any]) -> None:
    """Prints the plan after a dry run, and otherwise how the jobs ended and what was selected."""
    if "jobs" in result:
        _show_plan(result)
        return
    counts = ", ".join(f"{count:,} {status}" for status, count in result["counts"].items() if count)
    found = ", ".join(f"{kind} in {count:,}" for kind, count in result["findings"].items())
    best = (
        f"{x['system']} on {x['env']} {in_words(x.get('env_kwargs', {}))}".rstrip()
        + f": {score(x['score'])}"
        + f" with {in_words(x['settings'])}" * bool(x["settings"])
        + f", the best of {len(x['others']) + 1:,} settings" * bool(x["others"])
        for x in result["selected"]
    )
    failed = [f"{x['id']}: {x['error']}\n  see {x['log']}" for x in result["failed"]]
    rows = {
        "jobs": counts,
        "failed": _abridged(failed),
        "retrained": _abridged(result["retrained"]),
        "changed": _abridged(result["changed"]),
        "diagnosed": found and f"{found} (members; see each run's failure_report.json)",
        "selected": _abridged(list(best)),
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
    if plan["changed"]:
        print(_abridged(plan["changed"]))
    print(f"{len(plan['jobs']):,} jobs with the {plan['preset']} presets. Hash: {plan['hash']}")


def _faults(result: dict[str, Any]) -> list[str]:
    failed, skipped, faults = result["counts"]["failed"], result["counts"]["skipped"], []
    if failed:
        faults.append(f"{failed:,} jobs failed, and {skipped:,} that needed them did not run.")
    if diverged := result["findings"].get("divergence"):
        faults.append(f"{diverged:,} members diverged.")
    return faults


def _abridged(lines: list[str]) -> str:
    more = [f"and {len(lines) - MAX_LISTED:,} more"] if lines[MAX_LISTED:] else []
    return "\n".join(lines[:MAX_LISTED] + more)
