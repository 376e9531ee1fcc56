"""One process's part in a run: it compiles, loops, and records how the run ended."""

import contextlib
import secrets
import signal
import time
from collections.abc import Callable, Sequence

from stoix_like.core.errors import RunError, UsageError
from stoix_like.core.records import LearnerState, Tree
from stoix_like.data.loader import Loader
from stoix_like.experiment import provenance, resuming, sinks, summary
from stoix_like.experiment.console import Console, duration
from stoix_like.experiment.loop import Loop
from stoix_like.experiment.overview import overview
from stoix_like.experiment.plan import Plan
from stoix_like.experiment.programs import Programs
from stoix_like.networks.statistics import Moments
from stoix_like.runtime import compilation, hosts, placement
from stoix_like.runtime.interrupts import Interrupted, Interrupts, in_background
from stoix_like.storage import metrics
from stoix_like.storage.run_directory import RunDirectory


class Launch:
    def __init__(
        self,
        plan: Plan,
        directory: RunDirectory,
        command: Sequence[str],
        interrupts: Interrupts,
        confirm_lock: Callable[[], None],
    ) -> None:
        self.plan, self.directory, self.interrupts = plan, directory, interrupts
        self.command, self.console = command, Console(plan.config.log.console and hosts.leads())
        self._confirm_lock = confirm_lock
        self.info = hosts.from_leader(lambda: directory.read_info() or {"id": secrets.token_hex(8)})
        began = time.monotonic()
        self.start = interrupts.wait(in_background(lambda: resuming.find_start(plan, directory)))
        self.info.update(status="running", step=self.start.step)
        if self.start.step:
            self.info["restore_seconds"] = round(time.monotonic() - began, 2)
        else:  # Before any other file, as these two are what makes the folder a run.
            self._describe()
        if hosts.count() > 1:
            self._require_shared_folder()
        self.loop = Loop(plan, directory, self.start, self.console, interrupts, confirm_lock)
        for warning in self.start.warnings:
            self.console.warn(warning)

    def run(self) -> None:
        if self.loop.finished:
            self._finish(f"Already finished at step {self.loop.step:,}.")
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
        self._finish(f"{how} at step {self.loop.step:,}, in {duration(self.loop.wall_s)}.")

    def _finish(self, heading: str) -> None:
        diverged = self.loop.standings.diverged
        self._close("failed" if diverged else "finished", heading)
        if diverged:
            raise self.plan.divergence(diverged)

    def _require_shared_folder(self) -> None:
        def look() -> None:
            if (self.directory.read_info() or {}).get("id") != identity:
                raise UsageError(
                    f"process {hosts.index()} does not see run_dir={self.directory.path} as process"
                    " 0 does. Use a shared file system, or gs://."
                )

        identity = hosts.gathered(self.info["id"])[0]  # By now process 0 has written it.
        hosts.agreed(look)

    def _introduce(self) -> None:
        if resuming_at := f" (resuming at step {self.loop.step:,})" if self.loop.step else "":
            self._describe()
        unit = self.plan.config.step_unit.removeprefix("environment ")
        self.console.table(
            f"{self.plan.title}, {self.plan.config.total_steps:,} {unit}",
            {**overview(self.plan), "run_dir": f"{self.directory.path}{resuming_at}"},
        )
        for notice in filter(None, [*self.plan.notices, compilation.enable_cache()]):
            self.console.say(notice)

    def _train(self) -> None:
        """Each program compiles in a thread of its own while the next is traced."""
        config, runtime, loop = self.plan.config, self.plan.runtime, self.loop
        if hosts.leads():
            loop.sinks = sinks.open_sinks(config, self.directory.path, self.info["id"], loop.step)
        with self.console.live():
            self.console.waiting("Compiling...")
            began = time.monotonic()
            source, params = Programs(self.plan), runtime.abstract_state.params
            evaluate = source.start("evaluate", lambda: self.plan.evaluator.lower(params))
            advance = source.start("advance", runtime.lower_advance)
            first_state = self._prepare_state(source)
            summary.prepare_to_draw()
            state = first_state()
            with runtime.running(state, loop.iteration, self.console.warn):
                programs = [self.interrupts.wait(program) for program in (advance, evaluate)]
                self.info["compile_seconds"] = round(time.monotonic() - began, 2)
                self._record("running")
                with self.interrupts.deferred():
                    loop.run(state, programs[0], programs[1], lambda: self._record("running"))

    def _prepare_state(self, source: Programs) -> Callable[[], LearnerState]:
        plan, restored, self.start.state = self.plan, self.start.state, None
        if restored and not self.start.lacks_replay:
            return lambda: restored
        program = source.start("init", plan.runtime.lower_init, runs_once=True)

        def first_state() -> LearnerState:
            state = plan.runtime.init(self.interrupts.wait(program), plan.seeds)
            if restored:
                return restored._replace(buffer_state=state.buffer_state)
            if plan.source:
                from stoix_like.policies import transfer

                shapes = plan.runtime.members.one(state.params)
                params = transfer.adopted(plan.source, plan.config, state.params, shapes)
                return plan.runtime.with_params(state, params)
            if plan.loader and plan.config.dataset.statistics != "running":
                return plan.runtime.with_params(state, _with_statistics(state.params, plan.loader))
            return state

        return first_state

    def _describe(self) -> None:
        plan = self.plan
        self.info.update(provenance.describe(self.command, plan.task, plan.devices))
        self.directory.write_info(self.info)
        self.directory.write_config(plan.config.as_saved())

    def _record(self, status: str) -> None:
        self._confirm_lock()
        memory = provenance.peak_memory(self.plan.runtime.mesh.local_devices)
        for name, peak in memory.items():
            self.info[name] = max(peak, self.info.get(name, 0))
        if self.loop.saving_seconds:
            self.info["saving_seconds"] = round(self.loop.saving_seconds, 2)
        diverged = self.loop.standings.to_json()["diverged"]
        self.info.update(status=status, step=self.loop.step, diverged=diverged)
        self.directory.write_info(self.info)

    @hosts.leader_only
    def _close(self, status: str, heading: str, hurried: bool = False) -> None:
        with self.interrupts.deferred():
            self._record(status)
            for sink in self.loop.sinks:
                sink.close(succeeded=status == "finished")
            lines = metrics.read_lines(self.directory.metrics)
            if lines and not hurried and (status == "finished" or self.loop.step > self.start.step):
                summary.draw(self.plan, self.directory, lines)
                self._record(status)
            self.console.table(
                heading, summary.rows(self.plan, self.directory, self.command, status, lines)
            )


def _with_statistics(params: Tree, loader: Loader) -> Tree:
    if (running := getattr(params, "observation_stats", None)) is None:
        return params
    fixed = placement.in_place_of(running, Moments.fixed(*loader.statistics))
    return params._replace(observation_stats=fixed)
