"""One process's part in a run: it restores, compiles, loops, and records how the run ended."""

import contextlib
import signal
import time

from etils.epath import Path

from stoix_like.core.collectives import is_eager
from stoix_like.core.errors import RunError, UsageError
from stoix_like.core.types import LearnerState
from stoix_like.experiment import run_info
from stoix_like.experiment.build import require_room
from stoix_like.experiment.callbacks.base import Callback, CallbackList, Ending, RunContext
from stoix_like.experiment.loop import Loop
from stoix_like.experiment.programs import Programs
from stoix_like.experiment.resume import find_resume_point
from stoix_like.platform import compilation, costs, hosts
from stoix_like.platform.signals import Interrupted, Interrupts, in_background
from stoix_like.platform.terminal import duration
from stoix_like.policies.readers.settings import saved_settings
from stoix_like.storage import metrics


class Launch(Callback):
    """A run has one launch for each time that it is started or resumed. It keeps run.json."""

    def __init__(
        self, context: RunContext, callbacks: list[Callback], interrupts: Interrupts
    ) -> None:
        self.experiment, self.directory, self.command, self._confirm_lock = context
        self.callbacks, self.interrupts = CallbackList([self, *callbacks]), interrupts
        self.info, began = run_info.read(self.directory), time.monotonic()
        restoring = in_background(
            lambda: find_resume_point(self.experiment, self.directory, dict(self.info))
        )
        start, self._restored = interrupts.wait(restoring)
        self.start = start
        self.info.update(status="running", step=start.step)
        if start.step:
            self.info["restore_seconds"] = round(time.monotonic() - began, 2)
        else:  # Before any other file, as these two are what makes the folder a run.
            self._describe()
        if hosts.count() > 1:
            self._require_shared_folder()
        self.loop = Loop(context, start, self.callbacks, interrupts)
        for warning in (*self.experiment.warnings, *start.warnings):
            self.callbacks.on_warning(warning)

    def run(self) -> None:
        """Trains to the end. However that comes, the callbacks and run.json are told."""
        if self._restored and self.start.stopping_lines:  # The callbacks may still want that.
            self.loop.offer(self.start.stopping_lines, self._restored.params)
            self.loop.raise_for_callbacks()
        if self.loop.finished:
            if self._was_cut_short():
                self._describe()
            self._finish(f"Already finished at step {self.loop.step:,}.")
            return
        try:
            self._train()
        except Interrupted as stop:
            message = f"Stopped by {stop} at step {self.loop.step:,}."
            self._close("interrupted", message, hurried=stop.number != signal.SIGINT)
            raise
        except BaseException:
            with contextlib.suppress(OSError, RunError):  # The disk may be what failed.
                self._close("failed", f"Failed after step {self.loop.step:,}.")
            raise
        self._finish(
            f"{self._reason()} at step {self.loop.step:,}, in {duration(self.loop.wall_s)}."
        )

    def _reason(self) -> str:
        config, loop = self.experiment.config, self.loop
        if loop.reached_return:
            return f"Reached a return of {config.stop_at_return:g}"
        if loop.step >= config.total_steps:
            return "Finished"
        return "Stopped by a callback" if loop.asked_to_stop else "Used up max_seconds"

    def on_checkpoint(self, path: Path) -> None:
        """Brings run.json up to date with each checkpoint."""
        self._record("running")

    def on_progress(self, step: int, rate: float, score: float | None, evaluated: bool) -> None:
        """Notes the first save as soon as it is complete, so that its loss would be noticed."""
        if not self.info.get("has_checkpoint") and self.loop.writer.has_saved:
            self._record("running")

    def _was_cut_short(self) -> bool:
        """Whether the run is finished only by the limits that this launch was given."""
        saved, config = saved_settings(self.directory).values or {}, self.experiment.config
        limits = ("total_steps", "stop_at_return", "max_seconds")
        same = all(saved.get(key) == getattr(config, key) for key in limits)
        return saved["total_steps"] > self.loop.step and not same

    def _train(self) -> None:
        """Each program compiles in a thread of its own while the next is traced."""
        experiment, loop, runtime = self.experiment, self.loop, self.loop.runtime
        if self.start.step:
            self._describe()
        try:
            self.callbacks.on_start(loop.step)
            if experiment.loader and (count := experiment.loader.incomplete_steps):
                self.callbacks.on_warning(
                    f"{count:,} of the dataset's steps lack the next observation or their action"
                    " mask, and are left out."
                )
            if notice := compilation.enable_cache():
                self.callbacks.on_notice(notice)
            began = time.monotonic()
            programs, params = Programs(experiment), runtime.abstract_state.params
            evaluate = programs.start("evaluate", lambda: experiment.evaluator.lower(params))
            advance = programs.start("advance", runtime.lower_advance)
            state = self._first_state(programs)
            with runtime.running(state, loop.iteration, self.callbacks.on_warning):
                compiled = [self.interrupts.wait(program) for program in (advance, evaluate)]
                peak = 0 if is_eager() else costs.peak_bytes(compiled[0]) * runtime.mesh.size
                require_room(runtime, "the learner's program", peak)
                self.info["compile_seconds"] = round(time.monotonic() - began, 2)
                self._record("running")
                with self.interrupts.deferred():
                    loop.run(state, *compiled)
        finally:
            self.callbacks.on_stop()

    def _first_state(self, programs: Programs) -> LearnerState:
        """The restored state, with an empty replay if it was saved without one, or a new state."""
        experiment, restored, self._restored = self.experiment, self._restored, None
        if restored and not self.start.lacks_replay:
            self.callbacks.on_compiling()
            return restored
        program = programs.start("init", experiment.runtime.lower_init, runs_once=True)
        self.callbacks.on_compiling()
        state = experiment.runtime.init(self.interrupts.wait(program), experiment.seeds)
        if restored:
            return restored._replace(buffer_state=state.buffer_state)
        return experiment.warm_started(state)

    def _finish(self, message: str) -> None:
        diverged = self.loop.status.diverged
        self._close("failed" if diverged else "finished", message)
        if diverged:
            raise self.experiment.divergence(diverged)

    def _require_shared_folder(self) -> None:
        def look() -> None:
            if (self.directory.read_info() or {}).get("id") != identity:
                raise UsageError(
                    f"process {hosts.index()} does not see run_dir={self.directory.path} as process"
                    " 0 does. Use a shared file system, or gs://."
                )

        identity = hosts.all_gather_json(self.info["id"])[0]  # By now process 0 has written it.
        hosts.raise_together(look)

    def _describe(self) -> None:
        self.info.update(run_info.provenance(self.experiment, self.command))
        self.directory.write_info(self.info)
        self.directory.write_config(self.experiment.config.as_saved())

    def _record(self, status: str) -> None:
        self._confirm_lock()
        for name, peak in run_info.peak_memory(self.experiment.runtime.mesh.local_devices).items():
            self.info[name] = max(peak, self.info.get(name, 0))
        if self.loop.saving_seconds:
            self.info["saving_seconds"] = round(self.loop.saving_seconds, 2)
        diverged = self.loop.status.to_json()["diverged"]
        self.info.update(status=status, step=self.loop.step, diverged=diverged)
        self.info["has_checkpoint"] = self.info.get("has_checkpoint") or self.loop.writer.has_saved
        self.directory.write_info(self.info)

    @hosts.leader_only
    def _close(self, status: str, message: str, hurried: bool = False) -> None:
        with self.interrupts.deferred():
            self._record(status)
            brief = hurried or (status != "finished" and self.loop.step == self.start.step)
            alone = len(self.experiment.members) == 1  # A mean over members needs them all alike.
            lines = metrics.sample(metrics.iter_lines(self.directory.metrics), extremes=alone)
            self.callbacks.on_end(Ending(status, message, lines, brief))
            self._record(status)  # Drawing may have raised the peak of memory.
