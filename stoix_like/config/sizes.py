"""Fits a run's global sizes to its devices."""

import math

from stoix_like.config.presets import Layer
from stoix_like.config.schema import RunConfig
from stoix_like.core.errors import UsageError
from stoix_like.core.settings import dotted, replaced, walk


def fit_sizes(config: RunConfig, devices: int, *fixed: Layer) -> tuple[RunConfig, list[str]]:
    """Raises sizes until they suit the devices and `num_envs`, unless they are set in `fixed`."""
    fixed_keys = {key for layer in fixed for key, _ in dotted(layer)}
    notices = []
    for key, size, declared in list(walk(config)):
        if not declared.get("split"):
            continue
        least = config.system.least_sizes(config.num_envs).get(key.removeprefix("system."), 0)
        if size < least:
            fitting, fault = least, f"is too small for num_envs={config.num_envs}"
        elif size % devices:
            fitting, fault = size + -size % devices, f"does not divide over {devices} devices"
        else:
            continue
        if key in fixed_keys:
            raise UsageError(f"{key}={size} {fault}. The next that fits is {key}={fitting}.")
        notices.append(f"{key}={size} {fault}, so it is rounded up to {fitting}.")
        config = replaced(config, key, fitting)
    return config, notices


def fitting_devices(config: RunConfig, devices: int) -> int:
    """The most of `devices` over which every size divides."""
    common = math.gcd(*(size for _, size, declared in walk(config) if declared.get("split")))
    return max(count for count in range(1, devices + 1) if common % count == 0)
