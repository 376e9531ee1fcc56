"""The one outer loop: advance the runtime, then log, evaluate and save as each falls due."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable

import numpy as np
from jax.stages import Compiled

from stoix_like.config import catalogue
from stoix_like.core.errors import RunError, TaskError
from stoix_like.core.records import LearnerState
from stoix_like.experiment.console import Console
from stoix_like.experiment.plan import Plan
from stoix_like.experiment.resuming import Start
from stoix_like.experiment.sinks import Sink
from stoix_like.experiment.tally import Tally, require_finite
from stoix_like.runtime.base import MAX_ITERATIONS
from stoix_like.runtime.interrupts import Interrupted, Interrupts, in_background
from stoix_like.storage import layout, metrics
from stoix_like.storage.checkpoints import CheckpointWriter
from stoix_like.storage.metrics import Line
from stoix_like.storage.run_directory import RunDirectory

CALL_SECONDS = 0.25  # How long the device works before the host looks at the clock and at signals.


class Loop:
    def __init__(
        self,
        plan: Plan,
        directory: RunDirectory,
        start: Start,
        console: Console,
        interrupts: Interrupts,
        confirm_lock: Callable[[], None],
    ) -> None:
        self.plan, self.console, self.interrupts = plan, console, interrupts
        self.step = self.saved_step = start.step
        self.tally, self._launched = start.tally, time.monotonic() - start.wall_s
        self.returns = metrics.evaluation_returns(start.lines)
        self.metrics = metrics.MetricsWriter(directory.metrics, start.lines)
        keep = plan.config.checkpoint
        self.writer = CheckpointWriter(directory.checkpoints, keep.keep_last, keep.keep_best)
        self.writer.settle(self.returns)  # A crash may have cut the thinning short.
        self.sinks: list[Sink] = []
        self.saving_seconds = 0.0  # For which saves have held training up.
        self._confirm_lock = confirm_lock
        controls = plan.runtime.controls
        warmup = np.int32(max(controls.warmup, start.learning_from))
        plan.runtime.controls = controls._replace(warmup=warmup)

    @property
    def wall_s(self) -> float:
        return round(time.monotonic() - self._launched, 2)

    @property
    def iteration(self) -> int:
        return self.step // self.plan.runtime.steps_per_iteration

    @property
    def reached_return(self) -> bool:
        goal = self.plan.config.stop_at_return
        return goal is not None and self.returns.get(self.step, -math.inf) >= goal

    @property
    def finished(self) -> bool:
        evaluated = self.step in self.returns
        return self.reached_return or (evaluated and self.step >= self.plan.config.total_steps)

    def run(
        self,
        state: LearnerState,
        advance: Compiled,
        evaluate: Compiled,
        on_save: Callable[[], None],
    ) -> None:
        """Goes on until the run is finished, a signal comes or a task fails, and saves."""
        self.state, self._on_save = state, on_save
        self._count, self._saved_at = 1, time.monotonic()
        self._origin = (self.step, time.monotonic())
        try:
            self._attend(evaluate)  # A signal may have cut short the evaluation of this step.
            while not self.finished:
                self.interrupts.check()
                self._advance(advance)
                self._attend(evaluate)
            self._save()
        except (Interrupted, TaskError):
            self._save()
            raise
        finally:
            self._confirm_lock()
            began = time.monotonic()
            self.writer.settle(self.returns)
            self.metrics.flush()
            self.saving_seconds += time.monotonic() - began

    def _advance(self, program: Compiled) -> None:
        config, runtime, first = self.plan.config, self.plan.runtime, self.iteration
        size = runtime.steps_per_iteration
        intervals = (config.eval.every_steps, config.log.every_steps, config.checkpoint.every_steps)
        stops = [(self.step // every + 1) * every for every in intervals if every]
        count = min(self._count, -((self.step - min([config.total_steps, *stops])) // size))
        warming_up = max(0, int(runtime.controls.warmup) - first)
        count = min(count, warming_up or count)

        began = time.monotonic()
        self.state, rows = runtime.advance(program, self.state, first, count, self.interrupts.check)
        seconds, count = time.monotonic() - began, len(rows["reward"])
        require_finite(rows, self.step, size)
        self.step += count * size
        self.tally.add(rows, not warming_up, seconds)
        # The speed of the warm-up says nothing about the speed of learning.
        fitting = int(np.clip(count * CALL_SECONDS / seconds, 1, MAX_ITERATIONS))
        self._count = 1 if count == warming_up else fitting

    def _attend(self, evaluate: Compiled) -> None:
        config = self.plan.config
        self._confirm_lock()
        self.writer.raise_if_failed()
        evaluating = self.step >= config.total_steps or self._due(config.eval.every_steps)
        evaluating &= self.step not in self.returns
        if self.tally.iterations and (evaluating or self._due(config.log.every_steps)):
            self._log(self.tally.line(self.plan.runtime.steps_per_iteration))
            self.tally = Tally()
        among_best = evaluating and self._evaluate(evaluate)
        overdue = 0 < config.checkpoint.every_seconds <= time.monotonic() - self._saved_at
        if among_best or overdue or self._due(config.checkpoint.every_steps):
            self._save()
        if steps := self.step - self._origin[0]:
            latest = next(reversed(self.returns.values()), None)
            rate = steps / (time.monotonic() - self._origin[1])
            self.console.progress(self.step, config.total_steps, rate, latest, evaluating)

    def _due(self, every: int) -> bool:
        """Whether the latest iteration reached a multiple of `every`."""
        size = self.plan.runtime.steps_per_iteration
        return every > 0 and self.step > 0 and self.step % every < size

    def _evaluate(self, program: Compiled) -> bool:
        """Logs an evaluation, and tells whether it earns a place among the best checkpoints."""
        evaluator, seed = self.plan.evaluator, self.plan.config.seed
        play = functools.partial(evaluator.run, program, self.state.params, seed)
        scores = self.interrupts.wait(in_background(play))
        returns, rate = scores.returns, scores.success_rate
        mean = float(returns.mean(dtype=np.float64))
        if not math.isfinite(mean):
            raise RunError(f"eval/return is {mean} at step {self.step}.")
        self._log(
            {
                "eval/return": mean,
                "eval/return_min": float(returns.min()),
                "eval/return_max": float(returns.max()),
                "eval/episodes": len(returns),
                "eval/length": float(scores.lengths.mean()),
                "eval/unfinished": int(scores.unfinished.sum()),
                **({} if rate is None else {"eval/success_rate": rate}),
                **({"eval/search": evaluator.mode.search} if evaluator.player.searches else {}),
            }
        )
        among_best = self.writer.would_keep(mean, self.returns)
        self.returns[self.step] = mean
        return among_best

    def _log(self, values: Line) -> None:
        line = {"step": self.step, "seed": self.plan.config.seed, "wall_s": self.wall_s, **values}
        self.metrics.append(line)
        for sink in self.sinks:
            sink.write(line)

    def _save(self) -> None:
        if self.step == self.saved_step:
            return
        began, config, runtime = time.monotonic(), self.plan.config, self.plan.runtime
        for path, leaf in layout.by_path({"params": self.state.params}).items():
            if not np.isfinite(leaf).all():
                raise RunError(f"{path} is not finite at step {self.step}.")
        progress = {
            "wall_s": self.wall_s,
            "tally": dataclasses.asdict(self.tally),
            "learning_from": int(runtime.controls.warmup),
            "has_replay": config.checkpoint.replay,
            # With these a checkpoint can be evaluated even away from its run.
            "system": catalogue.system_name(type(runtime.system)),
            "spec": self.plan.task.spec.to_json(),
            "config": config.as_saved(),
        }
        state = self.state if config.checkpoint.replay else self.state._replace(buffer_state=None)
        self._confirm_lock()
        self.metrics.flush()
        self.writer.save(self.step, state, progress, self.returns)
        self.saved_step, self._saved_at = self.step, time.monotonic()
        self._on_save()
        self.saving_seconds += time.monotonic() - began
