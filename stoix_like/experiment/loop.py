"""The one outer loop: advance the runtime, then log, evaluate and save as each falls due."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from jax.stages import Compiled

from stoix_like.core.errors import RunError
from stoix_like.core.records import LearnerState
from stoix_like.experiment import checkpoints, metrics
from stoix_like.experiment.console import Console
from stoix_like.experiment.interrupts import Interrupted, Interrupts, in_background
from stoix_like.experiment.metrics import Line, Tally
from stoix_like.experiment.plan import Plan
from stoix_like.experiment.run_directory import RunDirectory
from stoix_like.experiment.sinks import Sink
from stoix_like.runtime.anakin import MAX_ITERATIONS

CALL_SECONDS = 0.25  # How long the device works before the host looks at the clock and at signals.


class Loop:
    """Picks a run up at its newest checkpoint, or at step 0 if it has none."""

    def __init__(
        self, plan: Plan, directory: RunDirectory, console: Console, interrupts: Interrupts
    ) -> None:
        self.plan, self.directory = plan, directory
        self.console, self.interrupts = console, interrupts
        self.step = self.saved_step = max(checkpoints.saved_steps(directory.checkpoints), default=0)
        progress = checkpoints.read_progress(self.checkpoint) if self.step else {}
        self.tally = Tally(**progress.get("tally", {}))
        self.launched = time.monotonic() - progress.get("wall_s", 0.0)
        self.returns = metrics.evaluation_returns(metrics.rewind(directory.metrics, self.step))
        self.writer = checkpoints.CheckpointWriter(directory.checkpoints, plan.config.checkpoint)
        self.sinks: list[Sink] = []

    @property
    def checkpoint(self) -> Path:
        return self.directory.checkpoints / str(self.saved_step)

    @property
    def wall_s(self) -> float:
        return round(time.monotonic() - self.launched, 2)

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
        """Goes on until the run is finished or a signal comes, and saves in either case."""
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
        except Interrupted:
            self._save()
            raise
        finally:
            self.writer.settle(self.returns)

    def _advance(self, program: Compiled) -> None:
        config, runtime = self.plan.config, self.plan.runtime
        size, first = runtime.steps_per_iteration, self.step // runtime.steps_per_iteration
        intervals = (config.eval.every_steps, config.log.every_steps, config.checkpoint.every_steps)
        stops = [(self.step // every + 1) * every for every in intervals if every]
        count = min(self._count, -((self.step - min([config.total_steps, *stops])) // size))
        warming_up = max(0, runtime.system.warmup_rollouts - first)
        count = min(count, warming_up or count)

        began = time.monotonic()
        self.state, rows = runtime.advance(program, self.state, first, count)
        seconds = time.monotonic() - began
        metrics.require_finite(rows, self.step, size)
        self.step += count * size
        self.tally.add(rows, not warming_up, seconds)
        # The speed of the warm-up says nothing about the speed of learning.
        fitting = int(np.clip(count * CALL_SECONDS / seconds, 1, MAX_ITERATIONS))
        self._count = 1 if count == warming_up else fitting

    def _attend(self, evaluate: Compiled) -> None:
        config = self.plan.config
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
        returns, lengths, unfinished = self.interrupts.wait(in_background(play))
        mean = float(returns.mean(dtype=np.float64))
        if not math.isfinite(mean):
            raise RunError(f"eval/return is {mean} at step {self.step}.")
        self._log(
            {
                "eval/return": mean,
                "eval/return_min": float(returns.min()),
                "eval/return_max": float(returns.max()),
                "eval/episodes": len(returns),
                "eval/length": float(lengths.mean()),
                "eval/unfinished": int(unfinished.sum()),
                **({"eval/search": evaluator.mode.search} if evaluator.system.searches else {}),
            }
        )
        among_best = self.writer.would_keep(mean, self.returns, pending=self.saved_step)
        self.returns[self.step] = mean
        return among_best

    def _log(self, values: Line) -> None:
        line = {"step": self.step, "seed": self.plan.config.seed, "wall_s": self.wall_s, **values}
        metrics.append(self.directory.metrics, line)
        for sink in self.sinks:
            sink.write(line)

    def _save(self) -> None:
        if self.step == self.saved_step:
            return
        for path, leaf in jax.tree.leaves_with_path(self.state.params):
            if not np.isfinite(leaf).all():
                name = jax.tree_util.keystr(path, simple=True, separator="/")
                raise RunError(f"params/{name} is not finite at step {self.step}.")
        progress = {
            "step": self.step,
            "wall_s": self.wall_s,
            "tally": dataclasses.asdict(self.tally),
        }
        self.writer.save(self.step, self.state, progress, self.returns)
        self.saved_step, self._saved_at = self.step, time.monotonic()
        self._on_save()
