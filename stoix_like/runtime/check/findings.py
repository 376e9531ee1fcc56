"""The check itself: a mistake in a task is refused, and each doubt becomes one warning."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

from stoix_like.config import catalogue
from stoix_like.config.catalogue import Task
from stoix_like.config.schema import ActorsConfig
from stoix_like.core import curriculum, masks, spaces
from stoix_like.core.encoding import mask_width
from stoix_like.core.environment import EnvSpec, HostTask
from stoix_like.core.errors import TaskError, UsageError, first_line
from stoix_like.core.simulator import Simulator
from stoix_like.platform.signals import in_background
from stoix_like.runtime.check import keys, reading, trial, values
from stoix_like.runtime.sebulba.evaluator import SLOTS
from stoix_like.runtime.sebulba.pool import Pool, TaskMistake, worker_count

_LIMIT_ADVICE = "If only one may be open at a time, add env.max_instances=1."


class Use(NamedTuple):
    """What is about to be done with a task."""

    actors: ActorsConfig
    episodes: int  # In an evaluation.
    num_envs: int = 0  # In training.
    searches: bool = False
    standardises: bool = True
    saved: bool = False  # Whether a policy was trained on it as it is, which nothing may lock out.


class Findings(NamedTuple):
    """A task that has passed, as a run is to read it."""

    task: Task
    warnings: list[str]
    varies: bool = True  # False if the seed was seen to make no difference.


def check(task: Task, spec: EnvSpec, use: Use) -> Findings:
    """Checks a task that is to be read as `spec`, and finds out whether it gives action masks.

    The tasks that come with a JAX suite are not played, as that would double their compilation.

    Raises:
        UsageError: For a mistake in the task.
        TaskError: If the task's own code fails.
    """
    probing = spec if spec.masked is None else dataclasses.replace(spec, masked=True)
    task, doubts = reading.applied(task, probing), list[str]()
    try:
        if isinstance(task, HostTask):
            trials, bounds = _try_on_host(task, use, doubts)
        else:
            trials, bounds = _try_in_jax(task, use, doubts), {}
        if trials:
            doubts += _about_values(probing, trials, bounds, use)
    except TaskMistake as mistake:
        raise UsageError(str(mistake)) from mistake
    except UsageError as mistake:
        raise UsageError(f"env={spec.id}: {mistake}") from mistake
    if spec.masked is not None:
        given = any(x.masked for x in trials) or masks.key_in(spec.observations) is not None
        spec = dataclasses.replace(spec, masked=given and mask_width(spec) > 0)
    varies = len(trials) < 2 or not trials[0].is_like(trials[1])
    return Findings(reading.applied(task, spec), [f"env={spec.id}: {x}" for x in doubts], varies)


def notices(task: Task) -> Iterator[str]:
    """What the user should know about the task, and about how it is read."""
    spec = task.spec
    yield from getattr(task.env, "notices", ()) if isinstance(task, Simulator) else ()
    if names := [spaces.part_name(path) for path in spaces.left_out(spec.observations)]:
        yield f"Text is left out of the observation: {', '.join(names)}."
    if spec.critic_only:
        yield f"Only the critic sees {', '.join(spec.critic_only)} (env.critic_only)."


def _about_values(spec: EnvSpec, trials: list[trial.Trial], bounds: dict, use: Use) -> list[str]:
    steps = [step for each in trials for step in each.observations]
    mistakes = list(values.misfits(spec, steps))
    if not use.standardises and (name := values.first_infinity(spec, steps)):
        mistakes.append(f"its {name} is infinite, which needs system.normalise_observations=true.")
    if mistakes and not use.saved:
        raise UsageError(mistakes[0])
    return mistakes or list(values.doubts(spec, steps, bounds))


def _try_on_host(task: HostTask, use: Use, doubts: list[str]) -> tuple[list[trial.Trial], dict]:
    """Plays two seeds where the run's environments will be, and then the first seed again."""
    pool = Pool(task, worker_count(task, use.actors, 1), use.actors.timeout)

    def call(number: int, method: str, argument: object) -> tuple:
        return pool.ask(method, "unconverted", method, number, argument)

    trials, bounds = list[trial.Trial](), {}

    def examine() -> None:
        play = functools.partial(trial.play, task.spec, functools.partial(call, 0))
        identity, declared = pool.ask("reset", "describe", 0)
        bounds.update(declared)
        if crowded := _shares_a_process(task, use):
            _require_second_instance(pool, identity)
        trials.extend(map(play, (1, 2)))
        if not play(1).is_like(trials[0]):
            doubts.append(
                "the seed given to reset does not decide its episodes, so a resume will not be"
                " exact. If it has a generator of its own with a fixed seed, every instance plays"
                " the same episodes, and intervals are too narrow. Draw from `self.np_random`."
            )
        elif _ignores_schedule(task, functools.partial(call, 0), trials[0]):
            doubts.append(
                f"env.schedule made no difference to its first {trial.STEPS} steps. See that its"
                " reset reads `options`, under the names that the schedule has."
            )
        elif crowded and not play(1, lambda: call(1, "reset", 0)).is_like(trials[0]):
            doubts.append(
                "resetting one instance changes another, so they share a device, a global variable"
                f" or a global generator. {_LIMIT_ADVICE}"
            )

    try:
        pool.watch(in_background(examine))
    except TaskError as error:  # A task that fails only at times can still be trained on.
        if isinstance(error, TaskMistake) or not trials:
            raise
        doubts.append(f"its check was cut short, as {first_line(error)}")
    finally:
        pool.close(patient=bool(task.max_instances))
    return trials, bounds


def _ignores_schedule(task: HostTask, call: trial.Call, with_last: trial.Trial) -> bool:
    """Whether seed 1 is played at the run's first step as at its last, although values differ."""

    def at_first(method: str, argument: object) -> tuple:
        return call(method, (argument, 0) if method == "reset" else argument)

    differ = curriculum.values_at(task.schedule, 0) != curriculum.values_at(task.schedule)
    return differ and trial.play(task.spec, at_first, 1).is_like(with_last)


def _shares_a_process(task: HostTask, use: Use) -> bool:
    """Whether some process will have several instances open."""
    counts = [min(SLOTS, use.episodes, task.max_instances or SLOTS), use.num_envs]
    if worker_count(task, use.actors, 1):
        return any(count > worker_count(task, use.actors, count) for count in counts)
    return (max if task.max_instances else sum)(counts) > 1


def _require_second_instance(pool: Pool, identity: int) -> None:
    try:
        other, _ = pool.ask("making a second instance", "describe", 1)
    except TaskError as error:
        raise TaskMistake(f"{error}\n{_LIMIT_ADVICE}") from error
    if other == identity:
        raise UsageError(
            "every call gives the same object, so all of a run's episodes would be played on top of"
            f" each other. Make a new environment in each call. {_LIMIT_ADVICE}"
        )


def _try_in_jax(simulator: Simulator, use: Use, doubts: list[str]) -> list[trial.Trial]:
    """Follows the random keys, and plays two seeds unless the task has physics to compile."""
    spec = simulator.spec
    if (suite := catalogue.SUITES[spec.suite]).self_contained or suite.vetted:
        return []
    with _blaming_the_task():
        sources = keys.noise_sources(simulator) if use.searches or not spec.backend else []
    foreseeable = [x for x in sources if x and keys.KEY not in x]
    if foreseeable and use.searches:
        problem = (
            f"its step draws random numbers from {', '.join(sorted(foreseeable[0]))}, so a search"
            " that copies the state sees the real future. Draw them from the `key` that step is"
            " given."
        )
        if not (use.saved and use.num_envs):
            raise UsageError(problem)
        doubts.append(problem)
    if not all(sources):
        doubts.append(
            "it draws random numbers from a constant key, so they are the same in every episode."
            " Draw them from the `key` that reset and step are given."
        )
    if spec.backend:
        return []
    call = trial.calls_of(simulator)
    return [trial.play(spec, call, seed) for seed in (1, 2)]


@contextlib.contextmanager
def _blaming_the_task() -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # Tracing raises every kind.
        raise UsageError(f"its reset or step cannot be traced: {first_line(error)}") from error
