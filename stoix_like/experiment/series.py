"""A population on a task outside JAX: its members train one after another, each as a run."""

import secrets
from collections.abc import Callable, Sequence
from typing import Any

from stoix_like.config import population
from stoix_like.config.presets import Layer
from stoix_like.core.errors import Diverged
from stoix_like.experiment import provenance, summary
from stoix_like.experiment.console import Console
from stoix_like.experiment.plan import Plan
from stoix_like.experiment.standings import Divergence
from stoix_like.runtime import hosts
from stoix_like.runtime.interrupts import Interrupted
from stoix_like.storage import metrics
from stoix_like.storage.run_directory import RunDirectory


class Series:
    """The folder around those runs has their settings, their status and all of their lines."""

    def __init__(self, plan: Plan, directory: RunDirectory, command: Sequence[str]) -> None:
        self.plan, self.directory, self.command = plan, directory, command
        self.console = Console(plan.config.log.console and hosts.leads())
        info = hosts.from_leader(directory.read_info) or {"id": secrets.token_hex(8), "step": 0}
        self.info: dict[str, Any] = info | provenance.describe(command, plan.task, plan.devices)
        self.diverged: dict[int, Divergence] = {
            x["member"]: Divergence(x["step"], x["cause"]) for x in info.get("diverged", ())
        }

    def run(self, train: Callable[[Layer], object]) -> None:
        plan = self.plan
        self._record("running")
        self.directory.write_config(plan.config.as_saved())
        try:
            for index in sorted(set(range(len(plan.members))) - set(self.diverged)):
                self._train(train, index)
                self._record("running")
        except Interrupted as stop:
            self._close("interrupted", f"Stopped by {stop}.")
            raise
        except Exception:
            self._record("failed")
            raise
        self._close("failed" if self.diverged else "finished", f"Finished {plan.title}.")
        if self.diverged:
            raise plan.divergence(self.diverged)

    def _train(self, train: Callable[[Layer], object], index: int) -> None:
        config, own = self.plan.config, self.directory.member(index)
        self.console.say(f"Member {index}, of 0 to {len(self.plan.members) - 1}:")
        settings = population.alone(config, self.plan.members[index]).as_saved()
        try:
            train(settings | {"run_dir": str(own.path), "allow": config.allow})
        except Diverged:
            (found,) = hosts.from_leader(lambda: own.read_info() or {})["diverged"]
            self.diverged[index] = Divergence(found["step"], found["cause"])

    @hosts.leader_only
    def _record(self, status: str) -> None:
        self.lines = [
            {**line, "member": index}
            for index in range(len(self.plan.members))
            for line in metrics.read_lines(self.directory.member(index).metrics)
        ]
        diverged = [{"member": i, **x._asdict()} for i, x in sorted(self.diverged.items())]
        step = self.lines[-1]["step"] if self.lines else 0
        self.directory.write_info(
            self.info | {"status": status, "step": step, "diverged": diverged}
        )
        if self.lines:
            metrics.MetricsWriter(self.directory.metrics, self.lines)

    @hosts.leader_only
    def _close(self, status: str, heading: str) -> None:
        self._record(status)
        if self.lines and status != "interrupted":
            summary.draw(self.plan, self.directory, self.lines)
        rows = summary.rows(self.plan, self.directory, self.command, status, self.lines)
        self.console.table(heading, rows)
