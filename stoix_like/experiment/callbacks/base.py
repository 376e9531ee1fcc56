"""The events of a run, as the host sees them. A callback cannot change what is learnt."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from etils.epath import Path

from stoix_like.core.types import Tree
from stoix_like.experiment.build import Experiment
from stoix_like.storage.metrics import Line
from stoix_like.storage.run_directory import RunDirectory


class RunContext(NamedTuple):
    """A run that is under way in this process."""

    experiment: Experiment
    directory: RunDirectory
    command: Sequence[str]  # The command line that started it, if there was one.
    confirm_lock: Callable[[], None]  # Raises if another process has taken the directory over.


class Ending(NamedTuple):
    """How a launch ended."""

    status: str  # "finished", "interrupted" or "failed"
    message: str  # The same in a sentence.
    lines: list[Line]  # Of metrics.jsonl: all, or of a long one `metrics.sample`.
    brief: bool = False  # Whether slow work should be skipped, as time is short or nothing is new.


class Callback:
    """Watches a run. Every method is optional, and only process 0 calls it."""

    def on_start(self, step: int) -> None:
        """Training is about to go on from `step`."""

    def on_compiling(self) -> None:
        """The programs have been traced, so the host is idle until they are compiled."""

    def on_metrics(self, line: Line) -> None:
        """A line, of training or of an evaluation, has been added to metrics.jsonl."""

    def on_progress(self, step: int, rate: float, score: float | None, evaluated: bool) -> None:
        """The run is at `step`, at `rate` steps a second. This comes a few times a second.

        `score` is the mean return of the latest evaluation, which is new if `evaluated`.
        """

    def on_clock(self, seconds: float) -> None:
        """The run has taken this long, over all of its launches. `on_progress` follows."""

    def on_training_return(self, score: float) -> None:
        """Some training episodes have just ended, with this mean return."""

    def on_evaluation(self, line: Line, params: Tree) -> bool:
        """One member has been evaluated. `params` are those of all. True asks to stop."""
        return False

    def on_checkpoint(self, path: Path) -> None:
        """A checkpoint is being written to `path`, in the background."""

    def on_saved(self, path: Path) -> None:
        """That checkpoint is complete."""

    def failure(self) -> BaseException | None:
        """An error that the run should raise once it is saved."""
        return None

    def on_notice(self, text: str) -> None:
        """There is a remark for the user, such as that a size was rounded up."""

    def on_warning(self, text: str) -> None:
        """Something is amiss, and the run goes on. This may come from an actor's thread."""

    def on_stop(self) -> None:
        """Training has stopped. This always follows `on_start`, whatever went wrong."""

    def on_end(self, ending: Ending) -> None:
        """The launch is over. For a run that had finished before, this is the only event."""


class CallbackList:
    """Passes each event to some callbacks, in their order: `callbacks.on_metrics(line)`."""

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self._callbacks = callbacks

    def __getattr__(self, event: str) -> Callable[..., Any]:
        return lambda *arguments: [getattr(x, event)(*arguments) for x in self._callbacks]
