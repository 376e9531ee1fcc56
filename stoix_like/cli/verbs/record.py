"""`stoix-like record` writes a policy's episodes as a Minari dataset."""

from typing import Any

from stoix_like.platform.terminal import Console, score
from stoix_like.policies.recording import RecordRequest, record

PATHS, Options = "PATH", RecordRequest


def run(paths: list[str], options: RecordRequest, overrides: dict[str, Any]) -> dict[str, Any]:
    """Records the episodes, and returns the dataset's name, path and returns."""
    return record(paths[0], options)


def show(result: dict[str, Any]) -> None:
    """Prints the dataset's size and returns, and the command that trains on it."""
    returns = result["returns"]
    spread = f"from {score(min(returns))} to {score(max(returns))}"
    rows = {
        "episodes": f"{len(returns):,}, with {sum(result['lengths']):,} steps",
        "return": f"{score(result['mean_return'])}, {spread}",
        "wrote": result["path"],
        "next": f"python -m systems.mpo env={result['env']} dataset={result['dataset']}",
    }
    Console().table(f"Recorded {result['dataset']} on {result['env']}", rows)
