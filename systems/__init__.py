"""The algorithms, one in each module. Run one with `python -m systems.NAME`."""

import gc
import importlib.util
import os
import pkgutil
import signal
import sys

# A `systems` folder of the user's own adds to this package instead of being hidden by it.
__path__ = pkgutil.extend_path(__path__, __name__)


def _prepare_to_run(module: str) -> None:
    package, _, name = module.partition(".")
    if package != __name__ or not name.isidentifier():
        return
    gc.set_threshold(100_000)  # At the usual 700, collecting is a seventh of imports and tracing.
    for number in (signal.SIGINT, signal.SIGTERM):  # During the imports there is nothing to save.
        signal.signal(number, lambda received, _: os._exit(128 + received))
    if not importlib.util.find_spec(module):  # Python itself would make no suggestion.
        from stoix_like.core.errors import unknown

        error = unknown("system", name, (found.name for found in pkgutil.iter_modules(__path__)))
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


if sys.argv[:1] == ["-m"]:  # It is "-m" only while Python looks for the module to run.
    _prepare_to_run(sys.orig_argv[-len(sys.argv)].removeprefix("-m"))
