"""A user's own task: `env=python/MODULE:NAME`, or an object given to `stoix_like.train`.

NAME is an environment, or a class or function that makes one from `env.kwargs`.
"""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Mapping
from typing import Any, get_args

from stoix_like.core import spaces, user_code
from stoix_like.core.environment import Environment, EnvSpec, HostTask, Outcome
from stoix_like.core.errors import UsageError

from ..adapting import parameter_names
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
        _require_interface(name, env)
        self.spec, self._env, self._arguments = env.spec, env, dict[str, Any]()
        self.camera = getattr(env, "camera", lambda: None)

    def reset(self, key: Any) -> tuple[Any, Outcome]:
        return self._checked("reset", self._env.reset(key, **self._arguments))

    def with_options(self, options: Mapping[str, Any]) -> "_OwnEnvironment":
        if "options" not in parameter_names(self._env.reset):
            raise UsageError(
                f"env.schedule needs {self.spec.name} to have reset(self, key, options)."
            )
        other = copy.copy(self)
        other._arguments = {"options": dict(options)}  # noqa: SLF001
        return other

    def step(self, state: Any, action: Any, key: Any) -> tuple[Any, Outcome]:
        return self._checked("step", self._env.step(state, action, key))

    def _checked(self, method: str, result: Any) -> tuple[Any, Outcome]:
        is_pair = isinstance(result, tuple) and len(result) == 2
        if not (is_pair and hasattr(result[1], "action_mask")):
            raise UsageError(f"{self.spec.name}.{method} must return (state, stoix_like.Outcome).")
        return result


def _require_interface(name: str, env: Any) -> None:
    gives = f"{name} gives a {type(env).__name__}, which"
    if hasattr(env, "num_envs"):
        raise UsageError(
            f"{gives} is a vector environment. Give a function that makes a single one, and set"
            " num_envs."
        )
    if hasattr(env, "possible_agents"):
        raise UsageError(f"{gives} has several agents. Wrap it as a gymnasium.Env for one of them.")
    if hasattr(env, "action_space") and not isinstance(getattr(env, "spec", None), EnvSpec):
        raise UsageError(
            f"{gives} is not derived from gymnasium.Env. Derive it from that, or wrap an"
            " environment of the old Gym with Shimmy."
        )
    if not all(hasattr(env, attribute) for attribute in ("spec", "reset", "step")):
        raise UsageError(
            f"{gives} is not an environment of Gymnasium, gymnax, Brax or Playground, and lacks the"
            " `spec`, `reset` and `step` of stoix_like.Environment."
        )
    if not isinstance(env.spec, EnvSpec):
        raise UsageError(f"the spec of {name} must be a stoix_like.EnvSpec, not {env.spec!r}.")
    for whole, kinds in (("observations", spaces.Part), ("actions", spaces.ActionPart)):
        for _, part in spaces.parts(getattr(env.spec, whole)):
            if not isinstance(part, kinds):
                known = ", ".join(f"stoix_like.{kind.__name__}" for kind in get_args(kinds))
                raise UsageError(f"the {whole} of {name} must be of {known}, not {part!r}.")
