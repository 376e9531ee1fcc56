"""MuJoCo Playground, whose tasks have the form of Brax's."""

import contextlib
import dataclasses
import io
from collections.abc import Callable, Mapping
from typing import Any

from jax import Array

from stoix_like.core.environment import Camera
from stoix_like.core.errors import require_extra
from stoix_like.core.suite import find_task
from stoix_like.core.types import Key, Tree

from ..adapting import refuse_unknown
from .brax import EPISODE_LENGTH, BraxEnvironment


class PlaygroundEnvironment(BraxEnvironment):
    """A Playground task, with the time limit and the action repeat of its own configuration."""

    _MODEL = "_mjx_model"

    def __init__(self, name: str, env: Any) -> None:
        config = env._config  # noqa: SLF001  Playground has no public way to it.
        length = int(config.get("episode_length", EPISODE_LENGTH))
        backend, repeat = env.mjx_model.impl.value, int(config.get("action_repeat", 1))
        super().__init__(name, _WarpTask(env) if backend == "warp" else env, length, repeat)
        self.spec = dataclasses.replace(self.spec, suite="playground", backend=backend)

    @property
    def randomiser(self) -> Callable | None:
        """Playground's own for this task, if it has one."""
        from mujoco_playground import registry

        with contextlib.redirect_stdout(io.StringIO()):  # It would say that there is none.
            return registry.get_domain_randomizer(self.spec.name)

    def camera(self) -> Camera:
        """A camera that draws the task's MuJoCo model as a `Sketch`."""
        from ..rendering.sketch import Sketch

        sketch = Sketch(self._env.mj_model)
        rate = 1 / (self._repeat * self._env.dt)
        return Camera(rate, lambda x: sketch(x.data.geom_xpos, x.data.geom_xmat))


class _WarpTask:
    """A task on MuJoCo Warp, whose state leaves out the arrays that all environments share.

    Those hold the contacts, which every step finds anew. They have no axis of environments, and so
    could be neither reset one by one nor split over devices.
    """

    def __init__(self, env: Any) -> None:
        self._env = env

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def reset(self, key: Key) -> Tree:
        return self._with_shared(self._env.reset(key), blank=False)

    def step(self, state: Tree, action: Array) -> Tree:
        state = self._env.step(self._with_shared(state, blank=True), action)
        return self._with_shared(state, blank=False)

    def _with_shared(self, state: Tree, blank: bool) -> Tree:
        """`state` with blank shared arrays, or else with None in their place."""
        from mujoco import mjx
        from mujoco.mjx.warp.types import DATA_NON_VMAP

        data = state.data._impl  # noqa: SLF001  MJX has no public way to it.
        names = [name for name in DATA_NON_VMAP if not isinstance(getattr(data, name), int)]
        shared = dict.fromkeys(names)
        if blank:
            sizes = {name: getattr(data, name) for name in ("naconmax", "naccdmax", "njmax")}
            new = mjx.make_data(self._env.mj_model, impl="warp", **sizes)._impl  # noqa: SLF001
            shared = {name: getattr(new, name) for name in names}
        return state.replace(data=state.data.replace(_impl=data.replace(**shared)))


def make(name: str, kwargs: Mapping[str, Any]) -> PlaygroundEnvironment:
    """Makes a Playground task. `kwargs` override its default configuration."""
    require_extra("playground", "mujoco_playground", f"env=playground/{name}")
    with contextlib.redirect_stdout(io.StringIO()):
        from mujoco_playground import registry

    name = find_task("playground", name, registry.ALL_ENVS)
    config = registry.get_default_config(name)
    refuse_unknown(kwargs, list(config))
    config.update({"impl": "jax", **kwargs})  # Its own default, Warp, is for NVIDIA's GPUs.
    return PlaygroundEnvironment(name, registry.load(name, config))


def wrap(name: str, env: Any, params: None) -> PlaygroundEnvironment:
    """Adapts a user's own environment."""
    return PlaygroundEnvironment(name, env)
