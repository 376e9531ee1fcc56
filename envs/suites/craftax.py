"""Craftax and Craftax-Classic, with symbolic observations or pixels (Matthews et al. 2024)."""

import contextlib
import dataclasses
import importlib
import io
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from stoix_like.core.environment import Camera, EnvSpec, Outcome
from stoix_like.core.errors import require_extra
from stoix_like.core.spaces import Discrete
from stoix_like.core.suite import find_task
from stoix_like.core.types import Key, Tree
from stoix_like.platform.patches import craftax_noise_added

from ..adapting import NEVER, refuse_unknown, traced_space

IDS = [f"Craftax{x}-{seen}-v1" for x in ("-Classic", "") for seen in ("Symbolic", "Pixels")]
STEPS_PER_SECOND = 5


class CraftaxEnvironment:
    """A Craftax game as a `stoix_like.Environment`. Its metrics are its achievements, 0 or 1."""

    costly_reset = True  # It generates a world.
    has_physics = False

    def __init__(self, name: str, env: Any, params: Any) -> None:
        self._name, self._env = name, env
        self._params = params.replace(max_timesteps=NEVER)  # It would be told as a termination.
        achievements = self._module("constants").Achievement
        self._indices = {f"achievements/{x.name.lower()}": x.value for x in achievements}
        self._reset, self._step = jax.jit(self._first), jax.jit(self._next)  # Each is traced once.
        observation = self._reset.eval_shape(np.zeros(2, np.uint32))[1]
        spaces = (traced_space(observation), Discrete(env.num_actions))
        metrics = dict.fromkeys(self._indices, "last")
        self.spec = EnvSpec("craftax", name, *spaces, int(params.max_timesteps), metrics=metrics)

    def reset(self, key: Key) -> tuple[Tree, Outcome]:
        """Generates a new world from a random key."""
        state, observation = self._reset(key)
        return state, Outcome(observation)

    def step(self, state: Tree, action: Array, key: Key) -> tuple[Tree, Outcome]:
        """Plays an action. Death terminates, as does beating the last boss."""
        state, *outcome = self._step(state, action, key)
        reached = {name: state.achievements[index] for name, index in self._indices.items()}
        return state, Outcome(*outcome)._replace(metrics=reached)

    def camera(self) -> Camera:
        """A camera with the game's own renderer."""
        size = self._module("constants").BLOCK_PIXEL_SIZE_HUMAN
        with contextlib.redirect_stdout(io.StringIO()):
            render = jax.jit(self._module("renderer").make_craftax_pixel_renderer(size))
        return Camera(STEPS_PER_SECOND, lambda state: np.asarray(render(state), np.uint8))

    def _first(self, key: Key) -> tuple[Tree, Array]:
        with craftax_noise_added(self._module("util.noise")):
            observation, state = self._env.reset_env(key, self._params)
        return _without_key(state), _seen(observation)

    def _next(self, state: Tree, action: Array, key: Key) -> tuple[Any, ...]:
        observation, state, reward, ended, _ = self._env.step_env(key, state, action, self._params)
        return _without_key(state), _seen(observation), reward, ended

    def _module(self, name: str) -> ModuleType:
        return importlib.import_module(
            f"craftax.craftax{'_classic' * ('Classic' in self._name)}.{name}"
        )


def _without_key(state: Tree) -> Tree:
    """The key serves only for the noise of the night in the picture that has just been drawn."""
    return state.replace(state_rng=jnp.zeros(2, jnp.uint32))


def _seen(observation: Array) -> Array:
    """Pixels become the bytes that they were drawn from, which take a quarter of the room."""
    return jnp.round(255 * observation).astype(jnp.uint8) if observation.ndim == 3 else observation


def make(name: str, kwargs: Mapping[str, Any]) -> CraftaxEnvironment:
    """Makes a game. `kwargs` replace its `EnvParams`, such as `max_timesteps` or `day_length`."""
    require_extra("craftax", "craftax", f"env=craftax/{name}")
    name = find_task("craftax", name, IDS)
    with contextlib.redirect_stdout(io.StringIO()):  # It reports on its textures.
        from craftax.craftax_env import make_craftax_env_from_name

        env = make_craftax_env_from_name(name, auto_reset=False)
    refuse_unknown(kwargs, [field.name for field in dataclasses.fields(env.default_params)])
    return CraftaxEnvironment(name, env, env.default_params.replace(**kwargs))
