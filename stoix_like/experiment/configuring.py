"""A run's settings and the devices that it gets, before any suite is imported."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from stoix_like.config import catalogue, population, resolve, sizes
from stoix_like.config.presets import Layer
from stoix_like.config.schema import RunConfig
from stoix_like.core.errors import UsageError
from stoix_like.core.system import System
from stoix_like.runtime import choice, cluster, hosts
from stoix_like.runtime.placement import skip_absent_tpu
from stoix_like.storage.run_directory import RunDirectory


@dataclass(frozen=True)
class Configured:
    config: RunConfig
    learning_devices: list[Any]
    acting_devices: list[Any]
    groups: int  # Into which the learning devices fall, each with its own members.
    notices: list[str]


def configure(
    system: type[System],
    typed: Layer,
    devices: Sequence[Any] | None = None,
    inherited: Layer | None = None,
) -> Configured:
    """The resolved settings, fitted to the devices."""
    where = resolve.parse_run(system, {k: typed[k] for k in ("run_dir", "cluster") if k in typed})
    if devices is None:
        skip_absent_tpu()
        cluster.join(where.cluster)
    saved = RunDirectory.at(where.run_dir).read_config() if where.run_dir else None
    config = resolve.resolve(system, typed, saved, inherited)
    learning, acting = choice.divide(devices or jax.devices(), config.actors)
    groups = (
        math.gcd(len(population.members_of(config)), len(learning)) if is_divisible(config) else 1
    )
    each = len(learning) // groups
    count = each if saved is None else sizes.fitting_devices(config, each)
    config, notices = sizes.fit_sizes(config, count, typed, saved or {})
    if count < each:
        misfit = f"sizes do not divide over {each} devices"
        if hosts.count() > 1:
            raise UsageError(f"this run's {misfit}. Resume it on {count}.")
        notices.append(f"This run's {misfit}, so it uses {count}.")
    return Configured(config, learning[: groups * count], acting, groups, notices)


def is_divisible(config: RunConfig) -> bool:
    """Whether it is known, without making the task, that members may have devices of their own."""
    return hosts.count() == 1 and config.env.name.partition("/")[0].lower() in catalogue.JAX_SUITES
