"""`stoix-like record`."""

from typing import Any

from stoix_like.core.settings import parse
from stoix_like.platform.terminal import Console, score
from stoix_like.policies.recording import RecordRequest, record

PATHS, Options = "PATH", RecordRequest


def run(paths: list[str], overrides: dict[str, Any]) -> dict[str, Any]:
    return record(paths[0], parse(Options, overrides))


def show(result: dict[str, Any]) -> None:
    returns = result["returns"]
    spread = f"from {score(min(returns))} to {score(max(returns))}"
    rows = {
        "episodes": f"{len(returns):,}, with {sum(result['lengths']):,} steps",
        "return": f"{score(result['mean_return'])}, {spread}",
        "wrote": result["path"],
        "next": f"python -m systems.mpo env={result['env']} dataset={result['dataset']}",
    }
    Console().table(f"Recorded {result['dataset']} on {result['env']}", rows)
