"""Settles how a run reads a task's observations. A saved policy keeps the reading that it had."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from stoix_like.core import masks, spaces
from stoix_like.core.environment import EnvSpec, HostTask
from stoix_like.core.errors import UsageError, unknown
from stoix_like.core.simulator import Simulator
from stoix_like.core.spaces import Image, Numbers

PRIVILEGED = "privileged_state"  # As MuJoCo Playground and Brax name it.


def for_new_run(spec: EnvSpec, critic_only: Sequence[str] | None, standardises: bool) -> EnvSpec:
    """The reading of a run that starts from nothing.

    Args:
        spec: The task's own.
        critic_only: The keys to hide from the policy, or None for `PRIVILEGED` if there is more.
        standardises: Whether the run has running statistics. If so, they apply to images of floats.
    """

    def read(_: tuple, part: Any) -> Any:
        of_floats = isinstance(part, Image) and part.dtype != "uint8"
        return Numbers(part.shape, convolved=True) if of_floats and standardises else part

    observations = spaces.map_parts(read, spec.observations)
    if critic_only is None:
        keys = {path[:1] for path, _ in spaces.parts(observations)}
        critic_only = spec.critic_only or [PRIVILEGED] * (keys > {(PRIVILEGED,)})
    return hiding(dataclasses.replace(spec, observations=observations, masked=False), critic_only)


def hiding(spec: EnvSpec, critic_only: Sequence[str]) -> EnvSpec:
    """The spec in which the policy does not see these keys, such as `goal` or `arm.torque`."""
    paths = [path for path, _ in spaces.parts(spec.observations)]
    known = sorted({spaces.dotted(path[: i + 1]) for path in paths for i in range(len(path))})
    for key in critic_only:
        if not known:
            raise UsageError(f"env.critic_only needs a Dict observation, and {spec.id} has none.")
        if key not in known:
            raise unknown("key in env.critic_only:", key, known)
        if key == masks.key_in(spec.observations):
            raise UsageError(f"env.critic_only cannot have {key}: the policy needs its mask.")
    spec = dataclasses.replace(spec, critic_only=tuple(sorted(set(critic_only))))
    if all(map(spec.is_critic_only, paths)):
        raise UsageError("env.critic_only leaves nothing for the policy to see.")
    return spec


def as_saved(spec: EnvSpec, saved: EnvSpec, whose: str) -> EnvSpec:
    """The task's spec as a policy that was trained on `saved` reads it, if the policy fits."""
    if spec.signature != saved.signature:
        raise UsageError(
            f"env={spec.id} has {spec.signature}, but {whose} is for {saved.signature}."
        )
    reading = {key: getattr(saved, key) for key in ("observations", "critic_only", "masked")}
    return dataclasses.replace(spec, **reading)


def applied(task: Simulator | HostTask, spec: EnvSpec) -> Simulator | HostTask:
    """The task, read as `spec` says."""
    if isinstance(task, HostTask):
        return dataclasses.replace(task, spec=spec)
    return dataclasses.replace(task, reading=spec)
