"""Steps a group of host environments, in this process or as `python -m` in one of its own.

It imports no JAX, so that a worker starts in a moment and stays small.
"""

import functools
import operator
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np


class EnvRecipe(NamedTuple):
    """How to make an environment, and the form of what it returns. It is sent to each worker."""

    make: Callable[[], Any]
    parts: list[tuple[tuple, tuple[int, ...], str]]  # Each observed part's path, shape, dtype.
    mask_size: int  # The number of actions if they are `Discrete`, and otherwise 0.


class EnvGroup:
    """Numbered environments in one process, each of which is made when it is first called."""

    def __init__(self, recipe: EnvRecipe) -> None:
        self._recipe, self._envs = recipe, dict[int, Any]()

    def call(self, method: str, numbers: Sequence[int], arguments: Sequence) -> list[np.ndarray]:
        """Calls `reset` or `step` on N environments, each with its own seed or action.

        Returns:
            An array [N, 4] of reward, terminated, truncated and success (-1 if not reported), then
                the action masks [N, A], then an array [N, ...] for each part of the observation.
        """
        recipe, count = self._recipe, len(numbers)
        scalars, masks = np.empty((count, 4), np.float32), np.ones((count, recipe.mask_size), bool)
        parts = [np.empty((count, *shape), dtype) for _, shape, dtype in recipe.parts]
        for row, (number, argument) in enumerate(zip(numbers, arguments, strict=True)):
            if number not in self._envs:
                self._envs[number] = recipe.make()
            outcome = getattr(self._envs[number], method)(argument)
            observation, reward, terminated, truncated, mask, success = outcome
            scalars[row] = reward, terminated, truncated, -1 if success is None else success
            if mask is not None and recipe.mask_size:
                masks[row] = _shaped(mask, masks.shape[1:], "action mask")
            for part, (path, shape, _) in zip(parts, recipe.parts, strict=True):
                value = functools.reduce(operator.getitem, path, observation)
                part[row] = _shaped(value, shape, "observation")
        return [scalars, masks, *parts]

    def close(self) -> None:
        """Closes every environment."""
        while self._envs:
            self._envs.popitem()[1].close()


def described(error: BaseException) -> str:
    """Formats an exception, followed by the frames of its traceback from outside this package."""
    ours = str(Path(__file__).parents[2])
    stack = traceback.extract_tb(error.__traceback__)
    frames = [frame for frame in stack if not frame.filename.startswith(ours)]
    lines = [*traceback.format_exception_only(error), *traceback.format_list(frames)]
    return "".join(lines).rstrip()


def _shaped(value: Any, shape: tuple[int, ...], what: str) -> np.ndarray:
    value = np.asarray(value)
    if value.shape != shape and value.squeeze().shape != tuple(x for x in shape if x != 1):
        raise ValueError(f"its {what} has shape {value.shape}, but its space has {shape}")
    return value.reshape(shape)


def _serve(connection: Connection) -> None:
    """Answers each call with its arrays, or with the text of the error that it raised."""
    try:
        sys.path[:], pickled = connection.recv()
        group = EnvGroup(pickle.loads(pickled))  # From the process that started this one.
        while call := connection.recv():
            connection.send(group.call(*call))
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
    _serve(Connection(int(sys.argv[1])))
