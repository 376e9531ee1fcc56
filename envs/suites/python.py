"""A user's own task: `env=python/MODULE:NAME`, or an object given to `stoix_like.train`.

NAME is an environment, or a class or function that makes one from `env.kwargs`.
"""

import dataclasses
import functools
import inspect
from collections.abc import Mapping
from typing import Any

from stoix_like.core import user_code
from stoix_like.core.environment import Environment, HostTask
from stoix_like.core.errors import UsageError

from ..registry import SUITES

SUITE = "python"


def make(name: str, kwargs: Mapping[str, Any]) -> Environment | HostTask:
    """Finds the user's environment by MODULE:NAME, and wraps it with its suite's adapter."""
    if ":" not in name:
        raise UsageError(f"env=python/{name} is not of the form env=python/MODULE:NAME.")
    found, arguments = user_code.find(name), dict(kwargs)
    makes = inspect.isclass(found) or (callable(found) and not hasattr(found, "step"))
    if arguments and not makes:
        raise UsageError(f"env.kwargs.{next(iter(arguments))} cannot apply to a ready-made task.")
    env = found(**arguments) if makes else found
    env, params = env if isinstance(env, tuple) else (env, None)

    suite = next((suite for suite in SUITES.values() if suite.owns(env)), None)
    if suite and not suite.jax:
        if not makes:
            raise UsageError("a run needs many environments: give a function that makes one.")
        factory = functools.partial(found, **arguments)
        return suite.adapter.host_task(SUITE, name, factory, env, not user_code.is_registered(name))
    adapted: Any = suite.adapter.wrap(name, env, params) if suite else _OwnEnvironment(name, env)
    adapted.spec = dataclasses.replace(adapted.spec, suite=SUITE, name=name)
    return adapted


class _OwnEnvironment:
    """Wraps a `stoix_like.Environment`, so that the user's object keeps its own `spec`."""

    def __init__(self, name: str, env: Any) -> None:
        if not all(hasattr(env, attribute) for attribute in ("spec", "reset", "step")):
            raise UsageError(
                f"{name} gives a {type(env).__name__}, which is not an environment of Gymnasium,"
                " gymnax, Brax or Playground, and lacks the `spec`, `reset` and `step` of"
                " stoix_like.Environment."
            )
        self.spec, self.reset, self.step = env.spec, env.reset, env.step
        self.camera = getattr(env, "camera", lambda: None)
