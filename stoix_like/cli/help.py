"""Lists settings with their help, for `--help`."""

from typing import Any

from stoix_like.core.settings import as_typed, walk


def listing(config: Any) -> str:
    rows = [
        (f"{key.removesuffix('.name')}={as_typed(value)}", declared["help"].replace("`", ""))
        for key, value, declared in walk(config)
    ]
    width = min(34, max(len(typed) for typed, _ in rows))
    return "\n".join(f"  {typed:<{width}}  {help}" for typed, help in rows)
