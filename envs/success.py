"""The keys under which tasks say that an episode has succeeded."""

from collections.abc import Mapping
from typing import Any


def reported_success(*reports: Mapping[str, Any]) -> Any:
    """None if none of `reports` says."""
    keys = ("is_success", "success")
    return next((report[key] for report in reports for key in keys if key in report), None)
