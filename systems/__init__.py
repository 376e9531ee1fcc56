"""The algorithms, one in each module. Run one with `python -m systems.NAME`."""

import importlib.util
import pkgutil
import sys

from stoix_like.platform import patches

# A `systems` folder of the user's own adds to this package instead of being hidden by it.
__path__ = pkgutil.extend_path(__path__, __name__)


def _prepare_to_run(module: str) -> None:
    """Acts only if `module`, which `python -m` is about to run, is a system."""
    package, _, name = module.partition(".")
    if package != __name__ or not name.isidentifier():
        return
    patches.prepare_command()
    if not importlib.util.find_spec(module):  # Python itself would make no suggestion.
        from stoix_like.core.errors import unknown

        error = unknown("system", name, (found.name for found in pkgutil.iter_modules(__path__)))
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


if sys.argv[:1] == ["-m"]:  # It is "-m" only while Python looks for the module to run.
    _prepare_to_run(sys.orig_argv[-len(sys.argv)].removeprefix("-m"))
