"""Jumanji's puzzles and combinatorial problems for one agent (Bonnet et al. 2024)."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from stoix_like.core.environment import Camera, EnvSpec, Outcome
from stoix_like.core.errors import UsageError, require_extra
from stoix_like.core.spaces import Discrete, MultiDiscrete, Numbers, map_parts
from stoix_like.core.suite import find_task
from stoix_like.core.types import Key, Tree

from ..adapting import NEVER, parameter_names, refuse_unknown

MAX_CATEGORIES = 32  # Whole numbers with more values than this are taken as amounts.
MAX_TILE = 17  # As a power of 2, on 2048's board, whose spec has no bounds.
_SEVERAL_AGENTS = (
    *("Cleaner", "Connector", "LevelBasedForaging", "MMST", "MultiCVRP", "RobotWarehouse"),
    "SearchAndRescue",
)
_WON_BY_ENDING = ("RubiksCube", "SlidingTilePuzzle", "Sokoban")  # They have no way to lose.
_WON_BY_REWARD = ("Maze", "Sudoku")
_OBJECTS = ("generator", "viewer", "reward_fn", "reward_function", "done_function")


class JumanjiEnvironment:
    """A Jumanji task as a `stoix_like.Environment`.

    Several choices become one among all of their combinations, in row-major order, unless each
    has its own mask. The step count is not observed, as the time limit is a truncation.
    """

    has_physics = False

    def __init__(self, name: str, env: Any, notices: tuple[str, ...] = ()) -> None:
        from .puzzles import quickened

        self._env, self._kind, self.notices = quickened(env), type(env).__name__, notices
        if self._kind in _SEVERAL_AGENTS or env.reward_spec.shape:
            raise UsageError(f"{name} has several agents, and these systems train only one.")
        limit = getattr(env, "time_limit", None)
        self._env.time_limit = NEVER  # It would be told as a termination.

        seen = _space(env.observation_spec)
        seen.pop("step_count", None)
        if self._kind == "Game2048":
            seen["board"] = _categories(seen["board"].shape, 0, MAX_TILE)
        self._sizes = tuple(np.ravel(env.action_spec.num_values).tolist())
        mask_shape = seen["action_mask"].shape if "action_mask" in seen else self._sizes
        actions: Any = Discrete(math.prod(self._sizes))
        if mask_shape != self._sizes:
            actions = MultiDiscrete((len(self._sizes),), self._sizes, (0,) * len(self._sizes))
        elif len(self._sizes) > 1:  # Such a mask is large, and says little that the rest does not.
            seen.pop("action_mask", None)

        extras = jax.eval_shape(env.reset, np.zeros(2, np.uint32))[1].extras or {}
        metrics = {key: "last" for key, value in extras.items() if not value.shape}
        self.spec = EnvSpec("jumanji", name, seen, actions, limit and int(limit), metrics=metrics)

    def reset(self, key: Key) -> tuple[Tree, Outcome]:
        """Starts an episode from a random key."""
        state, timestep = self._env.reset(key)
        return state.replace(key=jnp.zeros(2, jnp.uint32)), self._outcome(timestep)

    def step(self, state: Tree, action: Array, key: Key) -> tuple[Tree, Outcome]:
        """Plays an action. The state gets `key` for this step alone, so it foretells nothing."""
        if isinstance(self.spec.actions, Discrete) and self._env.action_spec.shape:
            action = jnp.stack(jnp.unravel_index(action, self._sizes))
        state, timestep = self._env.step(state.replace(key=key), action)
        return state.replace(key=jnp.zeros(2, jnp.uint32)), self._outcome(timestep)

    def camera(self) -> Camera | None:
        """A camera with the task's own viewer."""
        from ..rendering.cameras import jumanji_camera

        return jumanji_camera(self._env)

    def _outcome(self, timestep: Any) -> Outcome:
        def observed(path: tuple, _: Any) -> Array:
            value = timestep.observation
            for name in path:
                value = getattr(value, name)
            return value

        ended, terminated = timestep.last(), timestep.last() & (timestep.discount == 0)
        success = terminated if self._kind in _WON_BY_ENDING else None
        success = timestep.reward > 0 if self._kind in _WON_BY_REWARD else success
        observation = map_parts(observed, self.spec.observations)
        mask = getattr(timestep.observation, "action_mask", None)
        ends = (terminated, ended & ~terminated)
        return Outcome(observation, timestep.reward, *ends, mask, success, timestep.extras)


def _space(spec: Any) -> Tree:
    """Our space for one of Jumanji's specs."""
    if not hasattr(spec, "shape"):
        return {name: _space(part) for name, part in spec._specs.items()}  # noqa: SLF001
    shape, kind = tuple(spec.shape), np.dtype(spec.dtype).kind
    if kind == "f" or not hasattr(spec, "minimum"):
        return Numbers(shape, binary=kind == "b")
    low, high = int(np.min(spec.minimum)), int(np.max(spec.maximum))
    if (low, high) == (0, 1) or high - low >= MAX_CATEGORIES:
        return Numbers(shape, binary=kind == "b")
    return _categories(shape, low, high)


def _categories(shape: tuple[int, ...], low: int, high: int) -> MultiDiscrete:
    count = math.prod(shape)
    return MultiDiscrete(shape, (high - low + 1,) * count, (low,) * count)


def wrap(name: str, env: Any, params: None) -> JumanjiEnvironment:
    """Adapts a user's own environment, such as one of Jumanji's with another generator."""
    return JumanjiEnvironment(name, env)


def make(name: str, kwargs: Mapping[str, Any]) -> JumanjiEnvironment:
    """Makes a task. `kwargs` go to its constructor, besides the cube's and Sokoban's own."""
    require_extra("jumanji", "jumanji", f"env=jumanji/{name}")
    import jumanji

    name = find_task("jumanji", name, sorted(jumanji.registered_environments(), key=len))
    kind, arguments, notices = name.partition("-")[0], dict(kwargs), tuple[str, ...]()
    own = {"RubiksCube": ["scrambles", "cube_size"], "Sokoban": ["levels", "split", "download"]}
    accepted = parameter_names(getattr(jumanji.environments, kind))
    refuse_unknown(kwargs, [x for x in accepted if x not in _OBJECTS] + own.get(kind, []))
    given = {key: arguments.pop(key) for key in own.get(kind, []) if key in arguments}
    if kind == "Sokoban":
        from .sokoban import generator_of

        arguments["generator"], notices = generator_of(**given)
    elif kind == "RubiksCube":
        from .puzzles import Scrambler

        usual = vars(jumanji.make(name))["generator"]
        sizes = {"cube_size": usual.cube_size, "scrambles": usual.num_scrambles_on_reset}
        arguments["generator"] = Scrambler(
            **sizes | {k: x for k, x in given.items() if x is not None}
        )
    return JumanjiEnvironment(name, jumanji.make(name, **arguments), notices)
