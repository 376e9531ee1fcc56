"""Whether a resumed run ends with the same bits as an unbroken one. Run by `accelerator`."""

import json
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.measure import SYSTEMS, train

STEPS = 2**18
CASES = [(system, "gymnax/Breakout-MinAtar", True) for system in SYSTEMS]
CASES += [(system, "brax/hopper", flag) for system in ("mpo", "vmpo") for flag in (True, False)]


def checksums(run: str) -> dict[str, int]:
    last = max(Path(run).glob("checkpoints/*"), key=lambda path: int(path.name))
    return json.loads((last / "progress/metadata").read_text())["checksums"]


def compare(system: str, env: str, deterministic: bool) -> dict[str, Any]:
    """The unbroken run is resumed from its middle, with its programs compiled anew."""
    words = [f"env={env}", f"deterministic={deterministic}", f"total_steps={STEPS}"]
    words += [f"checkpoint.every_steps={STEPS // 2}", "eval.every_steps=0", "eval.max_steps=1"]
    with tempfile.TemporaryDirectory() as scratch:
        train(system, run := f"{scratch}/run", f"{scratch}/cache", *words)
        unbroken = checksums(run)
        Path(run, "checkpoints", str(STEPS)).rename(f"{scratch}/unbroken")
        train(system, run, f"{scratch}/new_cache", *words)
        differing = len(unbroken.items() - checksums(run).items())
    case = {"system": system, "env": env, "deterministic": deterministic}
    return case | {"leaves": len(unbroken), "differing": differing}
