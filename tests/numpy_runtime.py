"""A runtime and an evaluator that compile nothing, to test the outer loop's rules with."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass

import jax
import numpy as np

from stoix_like.cli.arguments import parse_options
from stoix_like.cli.exit import status_of
from stoix_like.core.types import LearnerState
from stoix_like.experiment.resolve import resolve
from stoix_like.experiment.run import run
from stoix_like.platform import patches
from stoix_like.runtime.base import Runtime
from stoix_like.runtime.evaluator import EpisodeScores, Evaluator
from stoix_like.runtime.metrics import ROLLOUT_METRICS
from systems.mpo import MPO
from tests.support import built

# An iteration has 32 steps, and all but the first learn.
SETTINGS = ["env=probe/counter", "num_envs=4", "system.warmup_steps=64"]
SETTINGS += ["eval.every_steps=128", "total_steps=320"]


class NoProgram:
    argument_size_in_bytes = output_size_in_bytes = alias_size_in_bytes = 0
    temp_size_in_bytes = generated_code_size_in_bytes = 0

    def compile(self, options=None):
        return self

    memory_analysis = compile


@dataclass(eq=False, kw_only=True)
class CountingRuntime(Runtime):
    """Counts its steps and updates, and keeps a checksum of which iterations it ran, in order.

    Its `loss/iteration` is the iteration's number. Before each it calls `before` with that number.
    """

    before: object = None

    def __post_init__(self):
        super().__post_init__()
        shape = jax.ShapeDtypeStruct((), np.int32)
        self.abstract_state = jax.tree.map(lambda _: shape, self.init(None, 0))

    def lower_init(self):
        return NoProgram()

    lower_advance = trace_advance = lower_init

    def init(self, program, seed):
        return self._state(steps=0, updates=0, checksum=seed)

    def advance(self, program, state, first, count, check=None):
        steps, updates, checksum = (int(state.params[x]) for x in ("steps", "updates", "checksum"))
        losses = []
        for iteration in range(first, first + count):
            if self.before:
                self.before(iteration)
            learns = iteration >= self.hyperparams.warmup
            steps, updates = steps + self.steps_per_iteration, updates + learns
            checksum = (31 * checksum + iteration) % 1_000_003
            losses.append(iteration * learns)
        history = dict.fromkeys(ROLLOUT_METRICS, np.zeros(count))
        history["loss/iteration"] = np.float32(losses)
        return self._state(steps=steps, updates=updates, checksum=checksum), history

    def _state(self, **counts):
        params = {name: np.array(count, np.int32) for name, count in counts.items()}
        return LearnerState(params, None, None, None, None, None)


@dataclass
class ScriptedEvaluator(Evaluator):
    """Gives the return that `returns` has for the step, or else the step itself."""

    returns: Mapping[int, float]

    def lower(self, abstract_params):
        return NoProgram()

    def run(self, program, params, seed):
        step, one = int(params["steps"]), np.ones(1, int)
        return EpisodeScores(self.returns.get(step, step) * one, one, 0 * one, -one)

    def watch(self, program, params, seed):
        raise NotImplementedError

    def transitions(self, params, seed):
        raise NotImplementedError


@functools.cache
def _template():
    return built(MPO, parse_options(SETTINGS), jax.devices()[:1])


def counting_run(*words, returns=(), callbacks=(), before=None):
    """The exit status of a run on `CountingRuntime`, by default in the folder `run`."""

    def train():
        overrides = parse_options([*SETTINGS, "run_dir=run", *words])
        config, real = resolve(MPO, overrides, jax.devices()[:1]).config, _template()
        system, mesh = real.runtime.system, real.runtime.mesh
        parts = {
            "config": dataclasses.replace(config, env=real.config.env),
            "runtime": CountingRuntime(system=system, mesh=mesh, anneal_steps=1, before=before),
            "evaluator": ScriptedEvaluator(system, mesh, 1, real.evaluator.mode, 1, dict(returns)),
        }
        with patches.for_a_run():
            run(dataclasses.replace(real, **parts), callbacks=callbacks)

    return status_of(train)
