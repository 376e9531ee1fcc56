"""Actor-learner reinforcement learning in JAX, for the MPO family.

Public are the names in `__all__`, each system's class and config, and the documented commands,
keys and files. Everything else is internal.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from stoix_like.core.system import System

__all__ = ["__version__", "main"]
__version__ = "0.1.0"

# A wheel has `envs` and `configs` inside this package. In a checkout they lie beside it.
_here = Path(__file__).parent
if not (_here / "envs").is_dir():
    __path__.append(str(_here.parent))


def main(system: type[System]) -> NoReturn:
    """Trains `system` with the settings on the command line, and exits."""
    from stoix_like.cli import train

    train.main(system)
