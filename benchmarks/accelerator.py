"""Everything to measure on a GPU or a TPU: throughput, exact resumes, and sweeps to tune presets.

python -m benchmarks.accelerator [--dry-run]

Results go to benchmarks/results/accelerator/, and the sweeps, which resume, to runs/tuning/.
"""

import argparse
import shlex
import subprocess
import sys

from benchmarks.measure import ROOT, device

TUNING = "benchmarks/tuning/accelerator.yaml"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dry-run", action="store_true", help="Only list it all, on any machine.")
    dry = parser.parse_args().dry_run
    if not dry and device() == "cpu":
        parser.error("JAX finds no accelerator here. See docs/accelerators.md.")
    sweep = f"stoix_like sweep {TUNING} run_dir=runs/tuning/accelerator dry_run={dry}"
    failed = []
    for words in ("benchmarks.throughput", "benchmarks.exactness", sweep):
        print(f"python -m {words}", flush=True)
        command = [sys.executable, "-m", *shlex.split(words)]
        if (words == sweep or not dry) and subprocess.run(command, cwd=ROOT).returncode:
            failed.append(words)
    if failed:
        raise SystemExit(f"Failed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
