"""A population on a task outside JAX: its members train one after another, each as a run."""

from collections.abc import Callable, Iterator

from stoix_like.config import population
from stoix_like.core.errors import CheckpointsLost, Diverged
from stoix_like.experiment import run_info
from stoix_like.experiment.callbacks.base import Callback, CallbackList, Ending, RunContext
from stoix_like.experiment.status import diverged_from_json, diverged_to_json
from stoix_like.platform import hosts
from stoix_like.platform.signals import Interrupted
from stoix_like.storage import metrics
from stoix_like.storage.progress import steps_in


class SequentialPopulation:
    """Trains the members in `members/`, and keeps their settings, status and lines around them."""

    def __init__(self, context: RunContext, callbacks: list[Callback]) -> None:
        self.experiment, self.directory, command, _ = context
        self.callbacks = CallbackList(callbacks)
        self.info = info = run_info.read(self.directory) | run_info.provenance(
            self.experiment, command
        )
        self.diverged = diverged_from_json(info.get("diverged", []))

    def run(self, train: Callable[..., object]) -> None:
        """Calls `train` with the settings of each member that has not diverged."""
        experiment = self.experiment
        self._require_nothing_lost()
        self._record("running")
        self.directory.write_config(experiment.config.as_saved())
        try:
            for index in sorted(set(range(len(experiment.members))) - set(self.diverged)):
                self._train(train, index)
                self._record("running")
        except Interrupted as stop:
            self._close("interrupted", f"Stopped by {stop}.")
            raise
        except BaseException:
            self._record("failed")
            raise
        self._close("failed" if self.diverged else "finished", f"Finished {experiment.title}.")
        if self.diverged:
            raise experiment.divergence(self.diverged)

    def _train(self, train: Callable[..., object], index: int) -> None:
        config, own = self.experiment.config, self.directory.member(index)
        self.callbacks.on_notice(f"Member {index}, of 0 to {len(self.experiment.members) - 1}:")
        settings = population.alone(config, self.experiment.members[index]).as_saved()
        settings["log"]["profile"] = config.log.profile * (index == 0)
        try:
            train(settings | {"run_dir": str(own.path), "allow": config.allow}, member=index)
        except Diverged:
            self.diverged[index] = diverged_from_json(run_info.read(own)["diverged"])[0]

    def _require_nothing_lost(self) -> None:
        """The combined lines are rewritten from the members' own, so none of those may be gone."""
        for index in {line.get("member", 0) for line in metrics.iter_lines(self.directory.metrics)}:
            if (info := (own := self.directory.member(index)).read_info()) is None:
                raise CheckpointsLost(
                    f"member {index} has been trained, but {own.path} holds no run. Nothing was"
                    " changed. Put it back, or choose another run_dir."
                )
            if not steps_in(own.checkpoints):
                own.require_nothing_lost(info)

    def _lines(self) -> Iterator[metrics.Line]:
        for index in range(len(self.experiment.members)):
            for line in metrics.iter_lines(self.directory.member(index).metrics):
                yield {**line, "member": index}

    @hosts.leader_only
    def _record(self, status: str) -> None:
        self.lines = metrics.sample(self._lines(), extremes=False)
        step = self.lines[-1]["step"] if self.lines else 0
        self.info.update(status=status, step=step, diverged=diverged_to_json(self.diverged))
        self.directory.write_info(self.info)
        if self.lines:
            metrics.MetricsWriter(self.directory.metrics, self._lines())

    @hosts.leader_only
    def _close(self, status: str, message: str) -> None:
        self._record(status)
        self.callbacks.on_end(Ending(status, message, self.lines, brief=status == "interrupted"))
