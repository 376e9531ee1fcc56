"""The DeepMind Control Suite, as DOMAIN-TASK (Tassa et al. 2018)."""

import functools
from collections.abc import Mapping
from contextlib import closing
from typing import Any

import numpy as np

from stoix_like.core.environment import Camera, EnvSpec, HostTask
from stoix_like.core.errors import UsageError, require_extra, unknown
from stoix_like.core.spaces import Box, Numbers

from ..adapting import parameter_names, refuse_unknown
from .dmc_instance import DMCInstance, import_suite

ACTION_REPEAT = 2  # As in most papers.
MAX_REPEAT = 1000
UNBOUNDED = 1e10  # MuJoCo's largest number, which the suite gives for a control without limits.
_SET_BY_US = ("random", "environment_kwargs")


def make(name: str, kwargs: Mapping[str, Any]) -> HostTask:
    """Makes a task. `kwargs` has `action_repeat`, and the task's own, such as `time_limit`."""
    require_extra("dmc", "dm_control", f"env=dmc/{name}")
    suite = import_suite()
    tasks = {f"{domain}-{task}": (domain, task) for domain, task in suite.ALL_TASKS}
    if (found := next((x for x in tasks if x.lower() == name.lower()), None)) is None:
        in_domain = [x for x in tasks if x.lower().startswith(f"{name.lower()}-")]
        raise unknown("dmc environment", name, tasks, nearest=in_domain)
    name = found
    domain, task = tasks[name]
    accepted = parameter_names(getattr(suite, domain).SUITE[task])
    refuse_unknown(kwargs, ["action_repeat", *(x for x in accepted if x not in _SET_BY_US)])
    options = dict(kwargs)
    repeat = options.pop("action_repeat", ACTION_REPEAT)
    if type(repeat) is not int or not 1 <= repeat <= MAX_REPEAT:
        raise UsageError(
            f"env.kwargs.action_repeat must be a whole number from 1 to {MAX_REPEAT}, not {repeat}."
        )

    factory = functools.partial(DMCInstance, domain, task, repeat, options)
    with closing(factory()) as sample:
        observation, *_ = sample.reset(0)
        controls, limit = sample.env.action_spec(), sample.time_limit
    if controls.maximum.max() >= UNBOUNDED:
        low, high = np.full((2, *controls.shape), [[-np.inf], [np.inf]], np.float32)
    else:
        low, high = (x.astype(np.float32) for x in (controls.minimum, controls.maximum))

    def make_with_camera() -> tuple[DMCInstance, Camera]:
        from ..rendering.cameras import dmc_camera

        instance = factory()
        return instance, dmc_camera(instance.env, repeat)

    spec = EnvSpec("dmc", name, Numbers(observation.shape), Box(low, high), limit)
    return HostTask(spec, factory, make_with_camera)
