"""The command `stoix-like VERB ...`, which is also `python -m stoix_like VERB ...`."""

import contextlib
import dataclasses
import importlib
import json
import os
import sys
from collections.abc import Iterator, Sequence
from typing import NoReturn

import stoix_like
from stoix_like.cli.exit import run_and_exit
from stoix_like.core.errors import RunError, UsageError, unknown
from stoix_like.core.settings import parse, setting

VERBS = {
    "evaluate": "Score a policy, and film it.",
    "inspect": "List the arrays of any Orbax checkpoint.",
    "export": "Write a policy alone, for Python or for ONNX.",
    "record": "Write a policy's episodes as a Minari dataset.",
    "sweep": "Run or resume the benchmark that a file describes.",
    "report": "Make a page, figures and tables from runs and sweeps.",
}
_READ_FILES_ONLY = ("inspect", "export", "report")
_USAGE = """\
Usage: stoix-like VERB PATH [KEY=VALUE ...]

{verbs}

A policy's PATH is a run directory, a checkpoint or an export. `stoix-like VERB --help` lists a
verb's keys. To train: python -m systems.mpo env=gymnax/cartpole"""


def main() -> NoReturn:
    """The entry point of `stoix-like`."""
    if sys.argv[1:] and sys.argv[1] in _READ_FILES_ONLY:  # A live run may hold the accelerator.
        os.environ["JAX_PLATFORMS"] = "cpu"
    run_and_exit(lambda: run(sys.argv[1:]))


def run(words: Sequence[str]) -> None:
    """Runs the command whose arguments are `words`, and raises if it fails."""
    if not words:
        raise UsageError(f"name a verb: {', '.join(VERBS)}. See stoix-like --help.")
    if words[0] in ("--help", "-h"):
        print(_USAGE.format(verbs="\n".join(f"  {x:<9} {help}" for x, help in VERBS.items())))
    elif words[0] == "--version":
        print(stoix_like.__version__)
    elif words[0] in VERBS:
        _run_verb(words[0], words[1:])
    else:
        raise unknown("verb", words[0], VERBS)


def _run_verb(name: str, words: Sequence[str]) -> None:
    """Parses a verb's paths and keys, runs it, and prints its result as text or as JSON."""
    from stoix_like.cli import arguments

    verb = importlib.import_module(f"stoix_like.cli.verbs.{name}")
    as_json = setting(False, "Print one JSON object, and nothing else, on standard output.")
    fields = [("json", bool, as_json)]
    schema = dataclasses.make_dataclass("Keys", fields, bases=(verb.Options,), frozen=True)()
    if "--help" in words or "-h" in words:
        print(f"Usage: stoix-like {name} {verb.PATHS} [KEY=VALUE ...]\n")
        print(arguments.listing(schema))
        return
    paths = [x for x in words if "=" not in x or "://" in x.partition("=")[0] or os.path.exists(x)]
    if not paths or (paths[1:] and not verb.PATHS.endswith("...")):
        wanted = verb.PATHS if verb.PATHS.endswith("...") else f"one {verb.PATHS}"
        raise UsageError(f"{name} takes {wanted}, then KEY=VALUE. See stoix-like {name} --help.")
    overrides = arguments.parse_options([word for word in words if word not in paths], schema)
    options = parse(type(schema), overrides)
    with _stdout_to_stderr():
        result = verb.run(paths, options, overrides)
    for note in result["notes"]:
        print(f"note: {note}", file=sys.stderr)
    if options.json:
        print(json.dumps(result, allow_nan=False))
    else:
        verb.show(result)
    if result.get("error"):
        sys.stdout.flush()
        raise RunError(result["error"])


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Redirects standard output, and its file descriptor too, as some libraries print from C."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
