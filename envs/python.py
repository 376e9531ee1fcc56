"""A user's own task: `env=python/MODULE:NAME`, or an object given to `stoix_like.train`.

NAME is an environment, or a class or function that makes one from `env.kwargs`.
"""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Mapping
from typing import Any

from stoix_like.core import user_code
from stoix_like.core.environment import Environment, HostTask
from stoix_like.core.errors import UsageError

SUITE = "python"


def make(name: str, kwargs: Mapping[str, Any]) -> Environment | HostTask:
    if ":" not in name:
        raise UsageError(f"env=python/{name} is not of the form env=python/MODULE:NAME.")
    found, arguments = user_code.find(name), dict(kwargs)
    makes = inspect.isclass(found) or (callable(found) and not hasattr(found, "step"))
    if arguments and not makes:
        raise UsageError(f"env.kwargs.{next(iter(arguments))} cannot apply to a ready-made task.")
    env = found(**arguments) if makes else found
    env, params = env if isinstance(env, tuple) else (env, None)

    if _is_a(env, "gymnasium", "Env"):
        from . import gymnasium

        if not makes:
            raise UsageError("a run needs many environments: give a function that makes one.")
        factory = functools.partial(found, **arguments)
        return gymnasium.task(SUITE, name, factory, env, not user_code.was_handed_over(name))
    adapted = _adapted(name, env, params)
    adapted.spec = dataclasses.replace(adapted.spec, suite=SUITE, name=name)
    return adapted


def _adapted(name: str, env: Any, params: Any) -> Environment:
    if _is_a(env, "gymnax.environments.environment", "Environment"):
        from .gymnax import GymnaxEnvironment

        return GymnaxEnvironment(name, env, env.default_params if params is None else params)
    if _is_a(env, "mujoco_playground", "MjxEnv"):
        from .playground import PlaygroundEnvironment

        return PlaygroundEnvironment(name, env)
    if _is_a(env, "brax.envs", "Env"):
        from .brax import BraxEnvironment, unwrapped

        return BraxEnvironment(name, *unwrapped(env))
    if all(hasattr(env, attribute) for attribute in ("spec", "reset", "step")):
        return _Own(env)
    raise UsageError(
        f"{name} gives a {type(env).__name__}, which is not an environment of Gymnasium, gymnax,"
        " Brax or Playground, and lacks the `spec`, `reset` and `step` of stoix_like.Environment."
    )


class _Own:
    """So that the user's object keeps its own `spec`."""

    def __init__(self, env: Environment) -> None:
        self.spec, self.reset, self.step = env.spec, env.reset, env.step
        self.camera = getattr(env, "camera", lambda: None)


def _is_a(env: Any, module: str, name: str) -> bool:
    """A suite that has not been imported has made no environment."""
    return module in sys.modules and isinstance(env, getattr(sys.modules[module], name))
