"""`stoix-like export`."""

from typing import Any

from stoix_like.core.settings import parse
from stoix_like.platform.terminal import Console
from stoix_like.policies.export import exports
from stoix_like.policies.readers import opening

PATHS, Options = "PATH", exports.ExportRequest


def run(paths: list[str], overrides: dict[str, Any]) -> dict[str, Any]:
    options = parse(Options, overrides)
    out, saved = options.destination(), opening.open_policy(paths[0], options)
    written = exports.write(saved, out, with_onnx=options.format == "onnx")
    return {
        "out": str(out),
        "files": list(map(str, written)),
        "env": saved.player.spec.id,
        "step": saved.step,
        "ema": saved.averaged,
        "notes": list(saved.notes),
    }


def show(result: dict[str, Any]) -> None:
    step = "" if result["step"] is None else f" at step {result['step']:,}"
    rows = {"wrote": ", ".join(result["files"])}
    if not result["out"].endswith(".onnx"):
        rows["next"] = f"policy = stoix_like.load_policy({result['out']!r})"
    Console().table(f"The policy for {result['env']}{step}", rows)
