"""Steps a group of host environments, in this process or as `python -m` in one of its own.

It imports no JAX, so that a worker starts in a moment and stays small.
"""

import copy
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stoix_like.core import curriculum, masks, spaces, task_metrics
from stoix_like.core.errors import UsageError

PULSE_SECONDS = 0.05  # The least time between a worker's signs of life.


class EnvRecipe(NamedTuple):
    """How to make an environment, and the form of what it returns. It is sent to each worker."""

    make: Callable[[], Any]
    parts: list[tuple[tuple, tuple[int, ...], str]]  # Each observed part's path, shape, dtype.
    actions: spaces.Actions
    mask_width: int  # 0 if no mask is applied.
    other_masks: bool  # Whether to look for a mask that the outcome lacks.
    metrics: dict[str, str]  # As in `EnvSpec`.
    schedule: curriculum.Schedule


class Failure(NamedTuple):
    """What an environment raised."""

    text: str
    is_mistake: bool = False  # Whether it was a `UsageError`, whose text says what to change.


class EnvGroup:
    """Numbered environments in one process, each of which is made when it is first called."""

    def __init__(self, recipe: EnvRecipe, pulse: Callable[[], None]) -> None:
        """`pulse` is called whenever an environment has returned, and so has not hung."""
        self._recipe, self._pulse, self._envs = recipe, pulse, dict[int, Any]()

    def call(self, method: str, numbers: Sequence[int], arguments: Sequence) -> list[np.ndarray]:
        """Calls `reset` or `step` on N environments, each with its own seed or action.

        A seed may come in a pair with the run's step. Without one a schedule has its last values.

        Returns:
            An array [N, 4 + M] of reward, terminated, truncated, success (-1 if not reported) and
                the task's own metrics, then the action masks [N, A], then an array [N, ...] for
                each part of the observation.
        """
        recipe, count = self._recipe, len(numbers)
        scalars = np.empty((count, 4 + len(recipe.metrics)), np.float32)
        legal = np.ones((count, recipe.mask_width), bool)
        parts = [np.empty((count, *shape), dtype) for _, shape, dtype in recipe.parts]
        for row, (number, argument) in enumerate(zip(numbers, arguments, strict=True)):
            outcome = self._outcome(method, number, argument)
            observation, reward, terminated, truncated, mask, success, own = outcome
            scalars[row] = reward, terminated, truncated, -1 if success is None else success, *own
            if mask is not None:
                legal[row] = masks.as_row(recipe.actions, mask)
            for part, (path, shape, _) in zip(parts, recipe.parts, strict=True):
                part[row] = shaped(spaces.pick(observation, path), shape, path)
        return [scalars, legal, *parts]

    def unconverted(self, method: str, number: int, argument: Any) -> tuple:
        """A copy of what one environment's `reset` or `step` returns."""
        return copy.deepcopy(self._outcome(method, number, argument))

    def describe(self, number: int) -> tuple[int, dict]:
        """The identity of the object behind an environment's wrappers, and its `bounds`."""
        env = self._env(number)
        return id(getattr(env, "unwrapped", env)), getattr(env, "bounds", {})

    def close(self) -> None:
        """Closes every environment."""
        while self._envs:
            self._envs.popitem()[1].close()

    def _env(self, number: int) -> Any:
        if number not in self._envs:
            self._envs[number] = self._recipe.make()
            self._pulse()
        return self._envs[number]

    def _outcome(self, method: str, number: int, argument: Any) -> tuple:
        env, recipe = self._env(number), self._recipe
        arguments = [argument]
        if method == "reset" and recipe.schedule:
            seed, *step = np.atleast_1d(argument)
            options = curriculum.values_at(recipe.schedule, *step)
            arguments = [seed, {name: float(x) for name, x in options.items()}]
        outcome = (*getattr(env, method)(*arguments), None)
        observation, reward, terminated, truncated, mask, success, report = outcome[:7]
        own = task_metrics.read(recipe.metrics, report) if recipe.metrics else ()
        if mask is None and recipe.other_masks and hasattr(env, "other_mask"):
            mask = env.other_mask()
        self._pulse()
        mask = mask if recipe.mask_width else None
        return observation, reward, terminated, truncated, mask, success, own


def described(error: BaseException) -> Failure:
    """Formats an exception, followed by the frames of its traceback from outside this package."""
    if isinstance(error, UsageError):
        return Failure(str(error), is_mistake=True)
    ours = str(Path(__file__).parents[2])
    stack = traceback.extract_tb(error.__traceback__)
    frames = [frame for frame in stack if not frame.filename.startswith(ours)]
    lines = [*traceback.format_exception_only(error), *traceback.format_list(frames)]
    return Failure("".join(lines).rstrip())


def shaped(value: Any, shape: tuple[int, ...], path: tuple) -> np.ndarray:
    """The observed part at `path` in its space's `shape`. Only axes of length 1 may differ."""
    value = np.asarray(value)
    if value.shape != shape and value.squeeze().shape != tuple(x for x in shape if x != 1):
        name = spaces.part_name(path)
        raise UsageError(f"its {name} has shape {value.shape}, but its space has {shape}.")
    return value.reshape(shape)


def serve(connection: Connection) -> None:
    """Answers each call with its result or a `Failure`, and meanwhile sends None as a pulse."""
    latest = 0.0

    def pulse() -> None:
        nonlocal latest
        if time.monotonic() - latest > PULSE_SECONDS:
            connection.send(None)
            latest = time.monotonic()

    try:
        sys.path[:], pickled = connection.recv()
        group = EnvGroup(pickle.loads(pickled), pulse)  # From the process that started this one.
        while call := connection.recv():
            latest = time.monotonic()
            connection.send(getattr(group, call[0])(*call[1:]))
        group.close()
    except (EOFError, ConnectionError):
        pass
    except BaseException as error:
        connection.send(described(error))


def _end_with_parent() -> None:
    """Kills this process group once the parent has died."""
    os.read(0, 1)  # A pipe that the parent holds open until it dies, however it dies.
    os.killpg(0, signal.SIGKILL)  # With whatever the environments have started.


if __name__ == "__main__":
    # A scheduler signals every process of a job, and the learner needs these until it has saved.
    signal.signal(signal.SIGTERM, lambda *_: None)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    # Under its own name, so that a `Failure` is of the class that the parent knows.
    from stoix_like.runtime.sebulba.worker import serve

    serve(Connection(int(sys.argv[1])))
