"""The one outer loop: advance the runtime, then log, evaluate and save as each falls due."""

import contextlib
import functools
import math
import statistics
import time
from collections.abc import Sequence

import numpy as np
from jax.stages import Compiled

from stoix_like.config import catalogue
from stoix_like.core import curriculum
from stoix_like.core.errors import RunError, TaskError
from stoix_like.core.settings import settings_with
from stoix_like.core.types import LearnerState, Tree
from stoix_like.experiment.callbacks.base import CallbackList, RunContext
from stoix_like.experiment.resume import ResumePoint, lines_until
from stoix_like.platform import debugging, hosts
from stoix_like.platform.signals import Interrupted, Interrupts, in_background
from stoix_like.runtime.base import ERA, MAX_ITERATIONS
from stoix_like.storage import files, metrics
from stoix_like.storage.checkpoints import CheckpointWriter, saved_steps
from stoix_like.storage.metrics import Line

CALL_SECONDS = 0.25  # How long the device works before the host looks at the clock and at signals.
_RETURN = ("episodes", "episode_return")


class Loop:
    """Drives any `Runtime` from a resume point to the end of the run."""

    def __init__(
        self, run: RunContext, start: ResumePoint, callbacks: CallbackList, interrupts: Interrupts
    ) -> None:
        experiment, directory, _, self._confirm_lock = run
        self.experiment, self.config, self.callbacks = experiment, experiment.config, callbacks
        self.step = self.saved_step = start.step
        # Several processes heed a signal only once all know of it, so that they save together.
        self._agreed = interrupts if hosts.count() == 1 else Interrupts()
        self.status, self._launched = start.status, time.monotonic() - start.wall_s
        self._warned = set(self.status.diverged)
        self._evaluated_at, self._latest = (
            start.step if start.evaluated else -1,
            start.latest_return,
        )
        kept = lines_until(directory.metrics, start.step)
        self.metrics, keep = metrics.MetricsWriter(directory.metrics, kept), self.config.checkpoint
        limits = (keep.keep_last, keep.keep_best)
        self.writer = CheckpointWriter(directory.checkpoints, *limits, start.scores)
        self.writer.rewind(start.step)
        self.writer.settle()  # A crash may have cut the thinning short.
        self._checkpoints, self._interrupts = directory.checkpoints, interrupts
        self.saving_seconds = 0.0  # For which saves have held training up.
        self.runtime = experiment.runtime.idle_until(start.learning_from)
        self.out_of_time = start.wall_s >= (self.config.max_seconds or math.inf)
        self.asked_to_stop = False  # By a callback, at this step's evaluation.
        self._being_saved: int | None = None
        self._profile, self._to_profile = directory.profile, self.config.log.profile

    @property
    def wall_s(self) -> float:
        """The seconds that the run has taken, over all of its launches."""
        return round(time.monotonic() - self._launched, 2)

    @property
    def iteration(self) -> int:
        """The number of the next iteration."""
        return self.step // self.runtime.steps_per_iteration

    @property
    def reached_return(self) -> bool:
        """Whether every living member has just reached `stop_at_return`."""
        goal, returns = self.config.stop_at_return, self.writer.scores.returns
        return (
            goal is not None and self._evaluated_at == self.step and min(returns[self.step]) >= goal
        )

    @property
    def finished(self) -> bool:
        """Whether the run has had its last evaluation."""
        evaluated = self._evaluated_at == self.step
        return self.reached_return or self.asked_to_stop or (evaluated and self._is_spent)

    @property
    def _is_spent(self) -> bool:
        return self.step >= self.config.total_steps or self.out_of_time

    def offer(self, lines: Sequence[Line], params: Tree) -> None:
        """Shows the callbacks an evaluation. They may stop the run, for all members. Collective."""
        asked = [any(self.callbacks.on_evaluation(line, params)) for line in lines]
        self.asked_to_stop = bool(hosts.all_gather_arrays(np.bool(asked and all(asked))).any())

    def raise_for_callbacks(self) -> None:
        """If a callback has failed, raises its error, or in another process a note. Collective."""
        error = next(filter(None, self.callbacks.failure()), None)
        if hosts.all_gather_arrays(np.bool(error is not None)).any():
            self._save()
            raise error or RunError("a callback has failed in process 0. The run is saved.")

    def run(self, state: LearnerState, advance: Compiled, evaluate: Compiled) -> None:
        """Goes on until the run is finished, a signal comes or a task fails, and saves."""
        self.state, self._count, self._saved_at = state, 1, time.monotonic()
        self._origin, self._first = (self.step, time.monotonic()), self.iteration
        try:
            self._do_what_is_due(evaluate)  # A signal may have cut short this step's evaluation.
            while not self.finished:
                self._advance(advance)
                self._do_what_is_due(evaluate)
            self._save()
        except (Interrupted, TaskError) as stop:
            if hosts.count() == 1 or isinstance(stop, Interrupted):  # Else the others do not know.
                self._save()
            raise
        finally:
            self._confirm_lock()
            began = time.monotonic()
            self._settle()
            self.metrics.flush()
            self.saving_seconds += time.monotonic() - began
        self.raise_for_callbacks()

    def _advance(self, program: Compiled) -> None:
        """Iterates for about `CALL_SECONDS`, but never past a step at which something is due."""
        config, runtime, first = self.config, self.runtime, self.iteration
        size = runtime.steps_per_iteration
        intervals = (config.eval.every_steps, config.log.every_steps, config.checkpoint.every_steps)
        stops = [(self.step // every + 1) * every for every in intervals if every]
        # The first call that learns also loads the program, and so is not profiled.
        profiling = self._to_profile > 0 and first > max(runtime.learning_from, self._first)
        wanted = self._to_profile if profiling else self._count
        count = min(wanted, -((self.step - min([config.total_steps, *stops])) // size))
        warming_up = max(0, runtime.learning_from - first)
        count = min(count, warming_up or count, ERA - first % ERA)

        self._agreed.check()
        began = time.monotonic()
        with debugging.profiled(self._keep_trace) if profiling else contextlib.nullcontext():
            check = self._agreed.check
            self.state, rows = runtime.advance(program, self.state, first, count, check)
        self._to_profile *= not profiling
        seconds, count = time.monotonic() - began, rows["reward"].shape[-1]
        self.status.add(rows, self.step, size, not warming_up, seconds)
        self._note_divergences()
        self.step += count * size
        ends, returns = (rows[x].reshape(-1, count)[self.status.living].sum() for x in _RETURN)
        if ends:
            self.callbacks.on_training_return(float(returns / ends))
        # The speed of the warm-up says nothing about the speed of learning.
        fitting = int(np.clip(count * CALL_SECONDS / seconds, 1, MAX_ITERATIONS))
        self._count = 1 if count == warming_up else fitting

    @hosts.leader_only
    def _keep_trace(self, name: str, contents: bytes) -> None:
        folder = files.make_folder(self._profile / "plugins/profile" / str(self.step))
        files.write_atomic(folder / name, contents)
        if name.endswith(".json.gz"):
            self.callbacks.on_notice(f"The profiler's trace is {folder / name}.")

    def _do_what_is_due(self, evaluate: Compiled) -> None:
        config, size = self.config, self.runtime.steps_per_iteration
        self._confirm_lock()
        self.writer.raise_if_failed()
        overdue = self._agree_with_hosts()
        evaluating = self._is_spent or self._due(config.eval.every_steps)
        evaluating &= self.step != self._evaluated_at
        if evaluating or self._due(config.log.every_steps):
            values = curriculum.values_at(self.experiment.task.schedule, self.step)
            now = {f"schedule/{name}": float(x) for name, x in values.items()}
            self._log({i: x | now for i, x in self.status.training_lines(size).items()})
        among_best = evaluating and self._evaluate(evaluate)
        if overdue or self._due(config.checkpoint.every_steps):
            self._save()
        elif among_best:  # The first save and the last must be whole.
            spared = self.state.buffer_state is not None and not config.checkpoint.replay_in_best
            self._save(for_evaluation=spared and self.saved_step > 0 and not self.finished)
        if self._being_saved and self._being_saved in saved_steps(self._checkpoints):
            self._tell_saved()
        if steps := self.step - self._origin[0]:
            rate = steps / (time.monotonic() - self._origin[1])
            self.callbacks.on_clock(self.wall_s)
            self.callbacks.on_progress(self.step, rate, self._latest, evaluating)
        self.raise_for_callbacks()

    def _agree_with_hosts(self) -> bool:
        """Settles all that depends on a process's clock or signals. Tells if a save is overdue."""
        every = self.config.checkpoint.every_seconds
        overdue = 0 < every <= time.monotonic() - self._saved_at
        # By the clock that a checkpoint records, and only once there is something new to save.
        late = self.wall_s >= (self.config.max_seconds or math.inf) and hosts.is_leader()
        late &= self.step > self.saved_step
        own = np.array([self._count, self._interrupts.received, overdue, late], np.int32)
        self._count, signal, overdue, late = hosts.all_gather_arrays(own).max(0).tolist()
        self.out_of_time |= bool(late)
        self._agreed.received = self._agreed.received or signal
        return bool(overdue)

    def _due(self, every: int) -> bool:
        """Whether the latest iteration reached a multiple of `every`."""
        size = self.runtime.steps_per_iteration
        return every > 0 and self.step > 0 and self.step % every < size

    def _evaluate(self, program: Compiled) -> bool:
        """Logs an evaluation, and tells whether it earns a place among the best checkpoints."""
        evaluator = self.experiment.evaluator
        play = functools.partial(evaluator.run, program, self.state.params, self.experiment.seeds)
        self.runtime.release_environments()
        scores = self._agreed.wait(in_background(play))
        search = {"eval/search": evaluator.mode.search} if evaluator.player.searches else {}
        lines = {i: x | search for i, x in self.status.evaluation_lines(scores, self.step)}
        self._note_divergences()
        self.offer(self._log(lines), self.state.params)
        returns = [line["eval/return"] for line in lines.values()]
        self._evaluated_at, self._latest = self.step, statistics.fmean(returns)
        return self.writer.note_returns(self.step, returns)

    def _note_divergences(self) -> None:
        """The run goes on for as long as any member does."""
        diverged = self.status.diverged
        if not self.status.living:
            raise self.experiment.divergence(diverged)
        for index in sorted(diverged.keys() - self._warned):
            cause = self.experiment.about_member(index, diverged[index])
            self.callbacks.on_warning(f"{cause} The others go on.")
        self._warned = set(diverged)

    def _log(self, by_member: dict[int, Line]) -> list[Line]:
        lines, members = [], self.experiment.members
        for index, values in by_member.items():
            who = {"seed": members[index].seed} | ({"member": index} if members[1:] else {})
            lines.append({"step": self.step, **who, "wall_s": self.wall_s, **values})
        self.metrics.append(lines)
        for line in lines:
            self.callbacks.on_metrics(line)
        return lines

    def _settle(self) -> None:
        """Waits for the save that is under way."""
        self.writer.settle()
        self._tell_saved()

    def _tell_saved(self) -> None:
        step, self._being_saved = self._being_saved, None
        if step in self.writer.steps:  # Unless it has failed.
            self.callbacks.on_saved(self._checkpoints / str(step))

    def _save(self, for_evaluation: bool = False) -> None:
        if self.step == self.saved_step:
            return
        began, config, runtime = time.monotonic(), self.config, self.runtime
        self.status.check(self.state.params, self.step)
        self._note_divergences()
        has_replay = config.checkpoint.replay and not for_evaluation
        progress = {
            "wall_s": self.wall_s,
            **self.status.to_json(),
            "learning_from": runtime.learning_from,
            "has_replay": has_replay,
            "for_evaluation": for_evaluation,
            "dataset": self.experiment.loader and self.experiment.loader.position(self.iteration),
            # With these a checkpoint can be evaluated even away from its run.
            "system": catalogue.system_name(type(runtime.system)),
            "spec": self.experiment.task.spec.to_json(),
            "config": config.as_saved(),
            "adjustable": [f"system.{key}" for key in settings_with(config.system, "adjustable")],
            "log": self.metrics.tally,
            "asked_to_stop": self.asked_to_stop,
        }
        state = runtime.gather_state(self.state)
        state = state if has_replay else state._replace(buffer_state=None)
        self._confirm_lock()
        self.metrics.flush()
        self._settle()
        self.writer.save(self.step, state, progress)
        self._being_saved = self.step
        if not for_evaluation:
            self.saved_step, self._saved_at = self.step, time.monotonic()
        self.callbacks.on_checkpoint(self._checkpoints / str(self.step))
        self.saving_seconds += time.monotonic() - began
