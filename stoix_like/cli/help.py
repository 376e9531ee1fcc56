"""Lists settings with their help, for `--help`."""

import json
from typing import Any

from stoix_like.core.settings import walk


def as_typed(value: Any) -> str:
    """A value as it is written on the command line."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def listing(config: Any) -> str:
    rows = [
        (f"{key.removesuffix('.name')}={as_typed(value)}", declared["help"].replace("`", ""))
        for key, value, declared in walk(config)
    ]
    width = min(34, max(len(typed) for typed, _ in rows))
    return "\n".join(f"  {typed:<{width}}  {help}" for typed, help in rows)
