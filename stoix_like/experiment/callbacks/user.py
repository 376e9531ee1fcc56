"""The callbacks that a user gives to `stoix_like.train`, and how a run's events reach them."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from etils.epath import Path

from stoix_like.config import population
from stoix_like.core.errors import UsageError, unknown
from stoix_like.core.types import Tree
from stoix_like.experiment.build import Experiment
from stoix_like.experiment.callbacks import base
from stoix_like.storage.metrics import Line

if TYPE_CHECKING:
    from stoix_like.api import Run
    from stoix_like.policies.policy import Policy


class Callback:
    """Watches a run, in `stoix_like.train(..., callbacks=[...])`. Every method is optional.

    Only process 0 calls it, and training waits meanwhile. If it raises, the run is saved, and then
    `train` raises the same exception.
    """

    def on_metrics(self, line: dict[str, Any]) -> None:
        """A line, of training or of an evaluation, has been added to metrics.jsonl."""

    def on_evaluation(self, line: dict[str, Any], policy: "Policy") -> bool | None:
        """An evaluation has given this line. Return True to stop, as `stop_at_return` does.

        In a population it is called for each member, and the run stops when all are told to.
        """
        return None

    def on_checkpoint(self, path: Path) -> None:
        """The checkpoint at `path` is complete. It may be pruned once this has returned."""

    def on_end(self, run: "Run") -> None:
        """The run is finished, and `train` is about to return it."""


EVENTS = [name for name in vars(Callback) if name.startswith("on_")]


def checked(callbacks: Any) -> list[Any]:
    """The callbacks as a list. Each may be any object with some of the methods of `Callback`."""
    listed = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
    for callback in listed:
        if isinstance(callback, type):
            raise UsageError(f"callbacks takes objects, not classes: give {callback.__name__}().")
        methods = [
            x for x in dir(callback) if x.startswith("on_") and callable(getattr(callback, x))
        ]
        for name in (name for name in methods if name not in EVENTS):
            raise unknown(f"event of {type(callback).__name__}:", name, EVENTS)
        if not methods:
            raise UsageError(f"{callback!r} is no callback: it has none of {', '.join(EVENTS)}.")
    return listed


def listeners(callbacks: Sequence[Any], event: str) -> list[Any]:
    """The methods for `event` that do anything."""
    methods = (getattr(callback, event, None) for callback in callbacks)
    return [x for x in methods if x and getattr(x, "__func__", x) is not vars(Callback)[event]]


@dataclasses.dataclass
class UserCallbacks(base.Callback):
    """Passes events on to the user's callbacks. It keeps what one raises until the run is saved."""

    experiment: Experiment
    callbacks: Sequence[Any]
    member: int | None = None  # Of a population whose members train in turn.
    error: BaseException | None = None

    def on_metrics(self, line: Line) -> None:
        """Passes on a copy of the line."""
        self._call("on_metrics", self._copy(line))

    def on_evaluation(self, line: Line, params: Tree) -> bool:
        """Passes on the line with its member's policy, and tells whether any asks to stop."""
        if not listeners(self.callbacks, "on_evaluation"):
            return False
        return self._call("on_evaluation", self._copy(line), self._policy(line, params))

    def on_saved(self, path: Path) -> None:
        """Passes on the path."""
        self._call("on_checkpoint", path)

    def failure(self) -> BaseException | None:
        """What a callback has raised. After that none is called."""
        return self.error

    def _call(self, event: str, *arguments: Any) -> bool:
        try:
            methods = [] if self.error else listeners(self.callbacks, event)
            return sum(bool(method(*arguments)) for method in methods) > 0
        except BaseException as error:  # Also `sys.exit`.
            self.error = error
            return False

    def _copy(self, line: Line) -> Line:
        return {**line, **({} if self.member is None else {"member": self.member})}

    def _policy(self, line: Line, params: Tree) -> "Policy":
        """With a copy of the parameters, as the learner is about to overwrite its own."""
        from stoix_like.policies.policy import Policy
        from stoix_like.policies.saved import SavedPolicy

        experiment, index = self.experiment, line.get("member", ())
        config = population.alone(experiment.config, experiment.members[index or 0])
        kind, spec = type(experiment.runtime.system), experiment.task.spec
        system = kind(config.system, config.network, spec, config.num_envs)
        own = jax.tree.map(lambda x: np.array(np.asarray(x)[index]), params)
        return Policy(SavedPolicy(system, own, None, config.system.name, config.env, line["step"]))
