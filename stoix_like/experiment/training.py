"""A run from launch to summary: claims its folder, compiles, loops, and records how it ended."""

import contextlib
import secrets
import shlex
import time
from collections.abc import Sequence
from typing import Any

from jax.stages import Compiled

from stoix_like.core.errors import RunError
from stoix_like.core.records import LearnerState
from stoix_like.core.system import System
from stoix_like.experiment import checkpoints, compilation, metrics, provenance, sinks
from stoix_like.experiment.console import Console, duration, score
from stoix_like.experiment.interrupts import Interrupted, Interrupts
from stoix_like.experiment.loop import Loop
from stoix_like.experiment.plan import Plan, make_plan
from stoix_like.experiment.presets import Layer
from stoix_like.experiment.run_directory import RunDirectory


def train(
    system: type[System],
    typed: Layer,
    command: Sequence[str] = (),
    devices: Sequence[Any] | None = None,
) -> RunDirectory:
    """Starts or resumes a run. Raises `UsageError`, `RunError` or `Interrupted`."""
    with Interrupts().handled() as interrupts:
        plan = make_plan(system, typed, devices)
        config = plan.config
        label = f"{config.system.name}-{config.env.name.partition('/')[2]}"
        directory = RunDirectory.at(config.run_dir) if config.run_dir else RunDirectory.fresh(label)
        with directory.claimed():
            Launch(plan, directory, command, interrupts).run()
    return directory


class Launch:
    """One process's part in a run."""

    def __init__(
        self, plan: Plan, directory: RunDirectory, command: Sequence[str], interrupts: Interrupts
    ) -> None:
        self.plan, self.directory, self.interrupts = plan, directory, interrupts
        self.command, self.console = command, Console()
        self.info = directory.read_info() or {"id": secrets.token_hex(8)}
        self.info.update(status="running", step=self.info.get("step", 0))
        if "command" not in self.info:  # Together these two files make the folder a run.
            self._describe()
        self.loop = Loop(plan, directory, self.console, interrupts)

    def run(self) -> None:
        if self.loop.finished:
            self._close("finished", f"Already finished at step {self.loop.step:,}.")
            return
        self._describe()
        resuming = f" (resuming at step {self.loop.step:,})" if self.loop.step else ""
        self.console.table(
            f"{self.plan.title}, {self.plan.config.total_steps:,} steps",
            {**self.plan.overview(), "run_dir": f"{self.directory.path}{resuming}"},
        )
        for notice in filter(None, [*self.plan.notices, compilation.enable_cache()]):
            self.console.say(notice)
        try:
            self._train()
        except Interrupted as signal:
            self._close("interrupted", f"Stopped by {signal} at step {self.loop.step:,}.")
            raise
        except Exception:
            with contextlib.suppress(OSError, RunError):  # The disk may be what failed.
                self._close("failed", f"Failed after step {self.loop.step:,}.")
            raise
        goal = self.plan.config.stop_at_return
        how = f"Reached a return of {goal:g}" if self.loop.reached_return else "Finished"
        self._close(
            "finished", f"{how} at step {self.loop.step:,}, in {duration(self.loop.wall_s)}."
        )

    def _train(self) -> None:
        config, loop = self.plan.config, self.loop
        loop.sinks = sinks.open_sinks(config, self.directory.path, self.info["id"], loop.step)
        with self.console.live():
            self.console.waiting("Compiling...")
            began = time.monotonic()
            prepared = self._prepare()
            self.info["compile_seconds"] = round(time.monotonic() - began, 2)
            self._record("running")
            with self.interrupts.deferred():
                loop.run(*prepared, on_save=lambda: self._record("running"))

    def _prepare(self) -> tuple[LearnerState, Compiled, Compiled]:
        """Each program compiles in a thread of its own while the next is traced, longest first."""
        runtime, abstract = self.plan.runtime, self.plan.runtime.abstract_state
        advance = compilation.start(runtime.lower_advance())
        init = None if self.loop.step else compilation.start(runtime.lower_init(), runs_once=True)
        evaluate = compilation.start(self.plan.evaluator.lower(abstract.params))
        if init:
            state = runtime.init(self.interrupts.wait(init), self.plan.config.seed)
        else:
            state = checkpoints.restore(self.loop.checkpoint, abstract)
        return state, self.interrupts.wait(advance), self.interrupts.wait(evaluate)

    def _describe(self) -> None:
        plan = self.plan
        self.info.update(provenance.describe(self.command, plan.runtime.simulator, plan.devices))
        self.directory.write_info(self.info)
        self.directory.write_config(plan.config)

    def _record(self, status: str) -> None:
        memory = provenance.peak_memory(self.plan.devices)
        for name, peak in memory.items():
            self.info[name] = max(peak, self.info.get(name, 0))
        self.info.update(status=status, step=self.loop.step)
        self.directory.write_info(self.info)

    def _close(self, status: str, heading: str) -> None:
        with self.interrupts.deferred():
            self._record(status)
            for sink in self.loop.sinks:
                sink.close(succeeded=status == "finished")
            if lines := metrics.read_lines(self.directory.metrics):
                from stoix_like.experiment import curve  # Matplotlib is slow to import.

                curve.draw(lines, self.plan.title, self.directory.curve)
                self._record(status)
            self.console.table(heading, self._summary(status, lines))

    def _summary(self, status: str, lines: list[metrics.Line]) -> dict[str, str]:
        rows, path = {}, str(self.directory.path)
        if returns := self.loop.returns:
            last, best = max(returns), checkpoints.best_first(list(returns), returns)[0]
            episodes = next(x["eval/episodes"] for x in reversed(lines) if "eval/episodes" in x)
            rows["return"] = f"{score(returns[last])} over {episodes} episodes{self.plan.evaluated}"
            if best != last:
                rows["return"] += f" (best: {score(returns[best])} at step {best:,})"
        if steps := checkpoints.saved_steps(self.directory.checkpoints):
            rows["checkpoint"] = str(self.directory.checkpoints / str(steps[-1]))
        if self.directory.curve.exists():
            rows["curve"] = str(self.directory.curve)
        if status == "interrupted" and self.command:
            kept = [word for word in self.command if not word.startswith("run_dir=")]
            rows["resume"] = shlex.join([*kept, f"run_dir={path}"])
        elif steps and self.command:
            rows["next"] = shlex.join([self.command[0], "-m", "stoix_like", "evaluate", path])
        return rows
