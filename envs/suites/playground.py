"""MuJoCo Playground, whose tasks have the form of Brax's."""

import contextlib
import dataclasses
import io
from collections.abc import Mapping
from typing import Any

from stoix_like.core.environment import Camera
from stoix_like.core.errors import require_extra
from stoix_like.core.suite import find_task

from ..adapting import refuse_unknown
from .brax import EPISODE_LENGTH, BraxEnvironment


class PlaygroundEnvironment(BraxEnvironment):
    """A Playground task, with the time limit and the action repeat of its own configuration."""

    def __init__(self, name: str, env: Any) -> None:
        config = env._config  # noqa: SLF001  Playground has no public way to it.
        length = int(config.get("episode_length", EPISODE_LENGTH))
        super().__init__(name, env, length, int(config.get("action_repeat", 1)))
        backend = env.mjx_model.impl.value
        self.spec = dataclasses.replace(self.spec, suite="playground", backend=backend)

    def camera(self) -> Camera:
        """A camera that draws the task's MuJoCo model as a `Sketch`."""
        from ..rendering.sketch import Sketch

        sketch = Sketch(self._env.mj_model)
        rate = 1 / (self._repeat * self._env.dt)
        return Camera(rate, lambda x: sketch(x.data.geom_xpos, x.data.geom_xmat))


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
