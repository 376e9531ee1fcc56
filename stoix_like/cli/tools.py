"""`stoix-like VERB ...`, which is also `python -m stoix_like VERB ...`."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import stoix_like
from stoix_like.cli.exit import run_and_exit
from stoix_like.core.errors import UsageError, unknown
from stoix_like.core.settings import parse, setting

_USAGE = """\
Usage: stoix-like VERB PATH [KEY=VALUE ...]

  evaluate PATH   Score a run directory, or one checkpoint in it.

`stoix-like VERB --help` lists a verb's keys. To train: python -m systems.mpo env=gymnax/cartpole"""


def main() -> NoReturn:
    run_and_exit(lambda: run(sys.argv[1:]))


def run(words: Sequence[str]) -> None:
    verbs = {"evaluate": _evaluate}
    if not words:
        raise UsageError(f"name a verb: {', '.join(verbs)}. See stoix-like --help.")
    if words[0] in ("--help", "-h"):
        print(_USAGE)
    elif words[0] == "--version":
        print(stoix_like.__version__)
    elif words[0] in verbs:
        verbs[words[0]](words[1:])
    else:
        raise unknown("verb", words[0], verbs)


def _evaluate(words: Sequence[str]) -> None:
    from stoix_like.cli import help, overrides
    from stoix_like.experiment.evaluation import EvaluateOptions, evaluate

    @dataclass(frozen=True)
    class Options(EvaluateOptions):
        json: bool = setting(False, "Print one JSON object, and nothing else, on standard output.")

    if "--help" in words or "-h" in words:
        print(f"Usage: stoix-like evaluate PATH [KEY=VALUE ...]\n\n{help.listing(Options())}")
        return
    paths = [word for word in words if "=" not in word or os.path.exists(word)]
    if len(paths) != 1:
        raise UsageError(
            "evaluate takes one PATH, a run directory or a checkpoint, then KEY=VALUE."
        )
    options = parse(Options, overrides.parse_options([w for w in words if w not in paths]))
    with _stdout_to_stderr():
        result = evaluate(paths[0], options)
    if options.json:
        print(json.dumps(result, allow_nan=False))
    else:
        _print_scores(result)


def _print_scores(result: dict[str, Any]) -> None:
    from stoix_like.experiment.console import Console, score

    returns, lengths, interval = result["returns"], result["lengths"], result["interval"]
    actions = "greedy" if result["greedy"] else "sampled"
    rows = {
        "return": score(result["mean_return"]),
        "range": f"{score(min(returns))} to {score(max(returns))}",
        "episodes": f"{len(returns):,}, with {actions} actions and seed {result['seed']}",
        "length": f"{sum(lengths) / len(lengths):,.1f} on average",
    }
    if search := result["search_settings"]:
        rows["search"] = ", ".join(f"{key} {value}" for key, value in search.items())
    if interval:
        rows["return"] += f" (95% interval {score(interval[0])} to {score(interval[1])})"
    if unfinished := sum(result["unfinished"]):
        rows["unfinished"] = f"{unfinished:,} stopped at max_steps={max(lengths)}"
    Console().table(f"{result['system']} on {result['env']} at step {result['step']:,}", rows)


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """At the level of the file descriptor too, as some libraries print from C."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
