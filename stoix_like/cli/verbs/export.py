"""`stoix-like export` writes a policy without its training state, for Python or for ONNX."""

from typing import Any

from stoix_like.platform.terminal import Console
from stoix_like.policies.export.exports import ExportRequest, write
from stoix_like.policies.readers import opening

PATHS, Options = "PATH", ExportRequest


def run(paths: list[str], options: ExportRequest, overrides: dict[str, Any]) -> dict[str, Any]:
    """Writes the export, and returns its files and where the policy came from."""
    out, saved = options.destination(), opening.open_policy(paths[0], options)
    written = write(saved, out, with_onnx=options.format == "onnx")
    return {
        "out": str(out),
        "files": list(map(str, written)),
        "env": saved.player.spec.id,
        "step": saved.step,
        "ema": saved.averaged,
        "notes": list(saved.notes),
    }


def show(result: dict[str, Any]) -> None:
    """Prints the files that were written, and how to load them."""
    step = "" if result["step"] is None else f" at step {result['step']:,}"
    rows = {"wrote": ", ".join(result["files"])}
    if not result["out"].endswith(".onnx"):
        rows["next"] = f"policy = stoix_like.load_policy({result['out']!r})"
    Console().table(f"The policy for {result['env']}{step}", rows)
