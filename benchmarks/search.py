"""What searching adds when SPO is evaluated on Breakout-MinAtar.

python -m benchmarks.search [--folder runs/scores]

It plays the checkpoints of `benchmarks.scores --tables minatar`, over 100 new greedy episodes.
"""

import argparse
import functools
import itertools
import tempfile
from pathlib import Path

from benchmarks.measure import ROOT, final_return, one_on_each_core, save, show
from benchmarks.scores import THREE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=ROOT / "runs/scores")
    folder = parser.parse_args().folder.absolute()
    if not (found := list(folder.glob("minatar/runs/spo-gymnax-breakout-*"))):
        parser.error(f"{folder} has no such run. Run benchmarks.scores --tables minatar first.")
    cases = list(itertools.product((False, True), THREE))
    with tempfile.TemporaryDirectory() as cache:
        play = functools.partial(final_return, str(found[0]), cache)
        scores = one_on_each_core(
            functools.partial(play, f"search={search}", f"member={seed}") for search, seed in cases
        )
    runs = [
        {"search": search, "seed": seed, "return": score}
        for (search, seed), score in zip(cases, scores, strict=True)
    ]
    save("search", runs)
    show(("Search", "Seed", "Return"), *(run.values() for run in runs))


if __name__ == "__main__":
    main()
