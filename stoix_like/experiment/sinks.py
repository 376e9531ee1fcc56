"""Optional copies of the metrics, for TensorBoard and for Weights & Biases."""

import dataclasses
from typing import Protocol

from etils.epath import Path

from stoix_like.config.schema import LogConfig, RunConfig
from stoix_like.core.errors import UsageError, require_extra
from stoix_like.storage.metrics import Line


class Sink(Protocol):
    def write(self, line: Line) -> None: ...

    def close(self, succeeded: bool) -> None: ...


def require_extras(config: LogConfig) -> None:
    for extra, module in (("tensorboard", "tensorboardX"), ("wandb", "wandb")):
        if getattr(config, extra):
            require_extra(extra, module, f"log.{extra}=true")


def open_sinks(config: RunConfig, folder: Path, run_id: str, step: int) -> list[Sink]:
    sinks: list[Sink] = [TensorBoard(folder, step)] if config.log.tensorboard else []
    return sinks + ([WeightsAndBiases(config, folder, run_id)] if config.log.wandb else [])


class TensorBoard:
    def __init__(self, folder: Path, step: int) -> None:
        from tensorboardX import SummaryWriter

        # The purge hides what a crashed run wrote after the checkpoint that it resumes from.
        self._writer = SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1, flush_secs=5)

    def write(self, line: Line) -> None:
        for name, value in _scalars(line).items():
            self._writer.add_scalar(name, value, line["step"])

    def close(self, succeeded: bool) -> None:
        self._writer.close()


class WeightsAndBiases:
    """Its files hold absolute paths, so they go to its own folder and not to the run directory."""

    def __init__(self, config: RunConfig, folder: Path, run_id: str) -> None:
        import wandb

        try:
            self._run = wandb.init(
                project=config.log.wandb_project,
                name=folder.name,
                id=run_id,
                resume="allow",
                settings=wandb.Settings(silent=True, console="off"),
            )
        except wandb.Error as error:
            raise UsageError(
                f"log.wandb=true: {error} To log without an account, set WANDB_MODE=offline."
            ) from error
        self._run.config.update(dataclasses.asdict(config), allow_val_change=True)
        self._run.define_metric("*", step_metric="step")

    def write(self, line: Line) -> None:
        self._run.log({"step": line["step"], **_scalars(line)})

    def close(self, succeeded: bool) -> None:
        self._run.finish(exit_code=0 if succeeded else 1)


def _scalars(line: Line) -> dict[str, float]:
    whose = f"/member_{line['member']}" if "member" in line else ""
    return {name + whose: x for name, x in line.items() if "/" in name and x is not None}
