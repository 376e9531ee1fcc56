"""A run from launch to summary: claims its folder, compiles, loops, and records how it ended."""

import contextlib
import secrets
import shlex
import signal
import time
from collections.abc import Callable, Sequence
from typing import Any

from stoix_like.config.presets import Layer
from stoix_like.core.errors import RunError
from stoix_like.core.records import LearnerState
from stoix_like.core.system import System
from stoix_like.experiment import provenance, resuming, sinks
from stoix_like.experiment.console import Console, duration, score
from stoix_like.experiment.loop import Loop
from stoix_like.experiment.plan import Plan, make_plan
from stoix_like.runtime import compilation
from stoix_like.runtime.interrupts import Interrupted, Interrupts, in_background
from stoix_like.storage import checkpoints, files, metrics, trees
from stoix_like.storage.run_directory import RunDirectory


def train(
    system: type[System],
    typed: Layer,
    command: Sequence[str] = (),
    devices: Sequence[Any] | None = None,
) -> RunDirectory:
    """Starts or resumes a run. Raises `UsageError`, `RunError` or `Interrupted`."""
    with Interrupts().handled() as interrupts, trees.quiet():
        plan = make_plan(system, typed, devices)
        config = plan.config
        label = f"{config.system.name}-{config.env.name.partition('/')[2]}"
        directory = RunDirectory.at(config.run_dir) if config.run_dir else RunDirectory.fresh(label)
        with directory.claimed() as confirm_lock, contextlib.closing(plan.evaluator):
            Launch(plan, directory, command, interrupts, confirm_lock).run()
    return directory


class Launch:
    """One process's part in a run."""

    def __init__(
        self,
        plan: Plan,
        directory: RunDirectory,
        command: Sequence[str],
        interrupts: Interrupts,
        confirm_lock: Callable[[], None],
    ) -> None:
        self.plan, self.directory, self.interrupts = plan, directory, interrupts
        self.command, self.console = command, Console(shown=plan.config.log.console)
        self._confirm_lock = confirm_lock
        self.info = directory.read_info() or {"id": secrets.token_hex(8)}
        began = time.monotonic()
        self.start = interrupts.wait(in_background(lambda: resuming.find_start(plan, directory)))
        self.info.update(status="running", step=self.start.step)
        if self.start.step:
            self.info["restore_seconds"] = round(time.monotonic() - began, 2)
        else:  # Before any other file, as these two are what makes the folder a run.
            self._describe()
        self.loop = Loop(plan, directory, self.start, self.console, interrupts, confirm_lock)
        for warning in self.start.warnings:
            self.console.warn(warning)

    def run(self) -> None:
        if self.loop.finished:
            self._close("finished", f"Already finished at step {self.loop.step:,}.")
            return
        try:
            self._introduce()
            self._train()
        except Interrupted as stop:
            heading = f"Stopped by {stop} at step {self.loop.step:,}."
            self._close("interrupted", heading, hurried=stop.number == signal.SIGTERM)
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

    def _introduce(self) -> None:
        if resuming_at := f" (resuming at step {self.loop.step:,})" if self.loop.step else "":
            self._describe()
        self.console.table(
            f"{self.plan.title}, {self.plan.config.total_steps:,} steps",
            {**self.plan.overview(), "run_dir": f"{self.directory.path}{resuming_at}"},
        )
        for notice in filter(None, [*self.plan.notices, compilation.enable_cache()]):
            self.console.say(notice)

    def _train(self) -> None:
        """Each program compiles in a thread of its own while the next is traced, longest first."""
        config, runtime, loop = self.plan.config, self.plan.runtime, self.loop
        loop.sinks = sinks.open_sinks(config, self.directory.path, self.info["id"], loop.step)
        with self.console.live():
            self.console.waiting("Compiling...")
            began = time.monotonic()
            advance = compilation.start(runtime.lower_advance())
            first_state = self._prepare_state()
            evaluate = compilation.start(self.plan.evaluator.lower(runtime.abstract_state.params))
            state = first_state()
            with runtime.running(state, loop.iteration, self.console.warn):
                programs = [self.interrupts.wait(program) for program in (advance, evaluate)]
                self.info["compile_seconds"] = round(time.monotonic() - began, 2)
                self._record("running")
                with self.interrupts.deferred():
                    loop.run(state, programs[0], programs[1], lambda: self._record("running"))

    def _prepare_state(self) -> Callable[[], LearnerState]:
        plan, restored, self.start.state = self.plan, self.start.state, None
        if restored and not self.start.lacks_replay:
            return lambda: restored
        program = compilation.start(plan.runtime.lower_init(), runs_once=True)

        def first_state() -> LearnerState:
            state = plan.runtime.init(self.interrupts.wait(program), plan.config.seed)
            if restored:
                return restored._replace(buffer_state=state.buffer_state)
            if plan.source:
                from stoix_like.policies import transfer

                params = transfer.adopted(plan.source, plan.config, state.params)
                return plan.runtime.with_params(state, params)
            return state

        return first_state

    def _describe(self) -> None:
        plan = self.plan
        self.info.update(provenance.describe(self.command, plan.task, plan.devices))
        self.directory.write_info(self.info)
        self.directory.write_config(plan.config.as_saved())

    def _record(self, status: str) -> None:
        self._confirm_lock()
        memory = provenance.peak_memory(self.plan.devices)
        for name, peak in memory.items():
            self.info[name] = max(peak, self.info.get(name, 0))
        if self.loop.saving_seconds:
            self.info["saving_seconds"] = round(self.loop.saving_seconds, 2)
        self.info.update(status=status, step=self.loop.step)
        self.directory.write_info(self.info)

    def _close(self, status: str, heading: str, hurried: bool = False) -> None:
        with self.interrupts.deferred():
            self._record(status)
            for sink in self.loop.sinks:
                sink.close(succeeded=status == "finished")
            lines = metrics.read_lines(self.directory.metrics)
            if lines and not hurried and (status == "finished" or self.loop.step > self.start.step):
                from stoix_like.experiment import curve  # Matplotlib is slow to import.

                files.write_whole(self.directory.curve, curve.draw(lines, self.plan.title))
                self._record(status)
            self.console.table(heading, self._summary(status, lines))

    def _summary(self, status: str, lines: list[metrics.Line]) -> dict[str, str]:
        rows, path = {}, str(self.directory.path)
        if returns := metrics.evaluation_returns(lines):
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
            allow = [f"allow={','.join(x)}" for x in [self.plan.user_modules] if x]
            rows["next"] = shlex.join(
                [self.command[0], "-m", "stoix_like", "evaluate", path, *allow]
            )
        return rows
