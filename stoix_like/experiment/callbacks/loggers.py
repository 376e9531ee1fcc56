"""Optional copies of the metrics, for TensorBoard and for Weights & Biases."""

import dataclasses
from typing import Any

from stoix_like.config.schema import RunConfig
from stoix_like.core.errors import UsageError
from stoix_like.experiment.callbacks.base import Callback, Ending, RunContext
from stoix_like.storage.metrics import Line
from stoix_like.storage.run_directory import RunDirectory


def loggers_for(context: RunContext) -> list[Callback]:
    """The loggers that the `log.*` settings ask for."""
    config = context.experiment.config
    asked = {TensorBoardLogger: config.log.tensorboard, WandbLogger: config.log.wandb}
    return [logger(config, context.directory) for logger, wanted in asked.items() if wanted]


@dataclasses.dataclass
class _Logger(Callback):
    config: RunConfig
    directory: RunDirectory
    _writer: Any = None  # The library's own, once training has started.


class TensorBoardLogger(_Logger):
    """Writes to `tensorboard/` in the run directory."""

    def on_start(self, step: int) -> None:
        """Opens a new file, which hides what a crashed run wrote after `step`."""
        from tensorboardX import SummaryWriter

        folder = str(self.directory.path / "tensorboard")
        self._writer = SummaryWriter(folder, purge_step=step + 1, flush_secs=5)

    def on_metrics(self, line: Line) -> None:
        """Writes each of the line's numbers as a scalar."""
        for name, value in _scalars(line).items():
            self._writer.add_scalar(name, value, line["step"])

    def on_end(self, ending: Ending) -> None:
        """Closes the file."""
        if self._writer:
            self._writer.close()


class WandbLogger(_Logger):
    """Sends to Weights & Biases. Its files hold absolute paths, so they are kept out of the run."""

    def on_start(self, step: int) -> None:
        """Starts or resumes the W&B run that has this run's id."""
        import wandb

        try:
            self._writer = wandb.init(
                project=self.config.log.wandb_project,
                name=self.directory.path.name,
                id=(self.directory.read_info() or {})["id"],
                resume="allow",
                settings=wandb.Settings(silent=True, console="off"),
            )
        except wandb.Error as error:
            raise UsageError(
                f"log.wandb=true: {error} To log without an account, set WANDB_MODE=offline."
            ) from error
        self._writer.config.update(dataclasses.asdict(self.config), allow_val_change=True)
        self._writer.define_metric("*", step_metric="step")

    def on_metrics(self, line: Line) -> None:
        """Sends the line's numbers."""
        self._writer.log({"step": line["step"], **_scalars(line)})

    def on_end(self, ending: Ending) -> None:
        """Finishes the W&B run, with an exit code of 0 only if this run has finished."""
        if self._writer:
            self._writer.finish(exit_code=0 if ending.status == "finished" else 1)


def _scalars(line: Line) -> dict[str, float]:
    whose = f"/member_{line['member']}" if "member" in line else ""
    return {name + whose: x for name, x in line.items() if "/" in name and x is not None}
