"""The algorithms, one in each module. Run one with `python -m systems.NAME`."""

import importlib.util
import pkgutil
import sys

# A `systems` folder of the user's own adds to this package instead of being hidden by it.
__path__ = pkgutil.extend_path(__path__, __name__)


def _refuse_misspelt_system() -> None:
    """Python itself would answer `python -m systems.mppo` with status 1 and no suggestion."""
    if sys.argv[:1] != ["-m"]:  # It is "-m" only while Python looks for the module to run.
        return
    module = sys.orig_argv[-len(sys.argv)].removeprefix("-m")
    package, _, name = module.partition(".")
    if package == __name__ and name.isidentifier() and not importlib.util.find_spec(module):
        from stoix_like.core.errors import unknown

        error = unknown("system", name, (found.name for found in pkgutil.iter_modules(__path__)))
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


_refuse_misspelt_system()
