"""Scores a checkpoint of a run. Only its parameters are read."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from scipy.special import stdtrit

from stoix_like.core.errors import RunError, UsageError, unknown
from stoix_like.core.settings import setting, walk
from stoix_like.core.simulator import Simulator
from stoix_like.core.system import Mode, System, SystemConfig
from stoix_like.experiment import catalogue, checkpoints, compilation, metrics, resolve
from stoix_like.experiment.config import MAX_EPISODES, MAX_SEED, EnvConfig
from stoix_like.experiment.interrupts import Interrupts, in_background
from stoix_like.experiment.run_directory import RunDirectory
from stoix_like.runtime import placement
from stoix_like.runtime.evaluator import Evaluator


@dataclass(frozen=True)
class EvaluateOptions:
    episodes: int | None = setting(
        None, "How many. Default: as in the run's own evaluations.", least=1, most=MAX_EPISODES
    )
    seed: int | None = setting(
        None, "Default: the run's, which repeats its own episodes.", least=0, most=MAX_SEED
    )
    checkpoint: str | None = setting(None, "`last` (the default), `best` or a step.")
    greedy: bool = setting(True, "Take the policy's most likely action, or else sample it.")
    search: bool = setting(False, "Score the searching agent instead of its bare network (SPO).")
    max_steps: int | None = setting(
        None, "Cap on an episode's length, as `eval.max_steps`.", least=1
    )
    env: EnvConfig = EnvConfig()
    system: dict[str, Any] = dataclasses.field(
        default_factory=dict, metadata={"help": "Search settings: `system.num_particles=64`."}
    )


def evaluate(path: str, options: EvaluateOptions) -> dict[str, Any]:
    """`path` is a run directory or one checkpoint in it."""
    directory, step = _locate(path, options.checkpoint)
    saved = directory.read_config() or {}
    of_system = saved.get("system")
    system = catalogue.find_system(
        str(of_system.get("name") if isinstance(of_system, dict) else "")
    )
    _check_search(system, options)
    config = resolve.parse_run(system, saved, {"system": options.system})
    trained_on = catalogue.make_simulator(config.env)
    simulator = _simulator(system, options.env, config.env, trained_on)
    instance = system(config.system, config.network, trained_on.spec, config.num_envs)

    compilation.enable_cache()
    mesh = placement.make_mesh(jax.devices())
    shapes = jax.eval_shape(instance.init, np.zeros(2, np.uint32)).params
    abstract = placement.placed(shapes, jax.tree.map(lambda _: placement.SHARED, shapes), mesh)
    episodes = options.episodes or config.eval.episodes
    cap = options.max_steps or config.eval.max_steps
    mode = Mode(greedy=options.greedy, search=options.search)
    evaluator = Evaluator(instance, simulator, mesh, episodes, mode, cap)
    seed = config.seed if options.seed is None else options.seed
    with Interrupts().handled() as interrupts:
        program = compilation.start(evaluator.lower(abstract))
        params = checkpoints.restore(directory.checkpoints / str(step), {"params": abstract})
        played = in_background(lambda: evaluator.run(program.result(), params["params"], seed))
        returns, lengths, unfinished = interrupts.wait(played)
    if not np.isfinite(returns).all():
        raise RunError(f"the return of episode {np.isfinite(returns).argmin()} is not finite.")
    return {
        "system": config.system.name,
        "env": simulator.spec.id,
        "backend": simulator.spec.backend,
        "step": step,
        "seed": seed,
        "greedy": options.greedy,
        "search": options.search,
        "search_settings": _search_settings(config.system) if options.search else {},
        "mean_return": float(returns.mean(dtype=np.float64)),
        "interval": mean_interval(returns),
        "returns": returns.tolist(),
        "lengths": lengths.tolist(),
        "unfinished": unfinished.tolist(),
    }


def mean_interval(values: np.ndarray) -> list[float] | None:
    """Student's 95% confidence interval for the mean, which a single value does not give."""
    if len(values) < 2:
        return None
    mean, deviation = values.mean(dtype=np.float64), values.std(dtype=np.float64, ddof=1)
    margin = stdtrit(len(values) - 1, 0.975) * deviation / math.sqrt(len(values))
    return [float(mean - margin), float(mean + margin)]


def _search_settings(config: SystemConfig) -> dict[str, Any]:
    return {key: value for key, value, declared in walk(config) if declared["acting"]}


def _check_search(system: type[System], options: EvaluateOptions) -> None:
    if (options.search or options.system) and not system.searches:
        asked = "search=true" if options.search else f"system.{next(iter(options.system))}"
        raise UsageError(
            f"{asked} needs a system that searches, and {system.Config.name} does not."
        )
    for key in options.system:
        if key not in (known := _search_settings(system.Config())):
            raise unknown("search setting", f"system.{key}", (f"system.{name}" for name in known))
        if not options.search:
            raise UsageError(f"system.{key} has no effect on the bare network. Add search=true.")


def _locate(path: str, choice: str | None) -> tuple[RunDirectory, int]:
    directory = RunDirectory.at(path)
    if not directory.path.exists():
        raise UsageError(f"{path} does not exist.")
    whole = directory.path.resolve()
    if whole.parent.name == "checkpoints" and whole.name.isdecimal():
        if choice not in (None, whole.name):
            raise UsageError(f"{path} is one checkpoint, so checkpoint={choice} cannot apply.")
        directory, choice = RunDirectory(whole.parents[1]), whole.name
    if directory.read_config() is None:
        raise UsageError(f"{path} is neither a run directory nor a checkpoint in one.")
    steps = checkpoints.saved_steps(directory.checkpoints)
    if not steps:
        raise UsageError(f"{path} has no checkpoint yet.")
    by_name = {str(step): step for step in steps} | {"last": steps[-1]}
    if choice and choice.lower() == "best":
        returns = metrics.evaluation_returns(metrics.read_lines(directory.metrics))
        if not (ranked := checkpoints.best_first(steps, returns)):
            raise UsageError(f"no checkpoint in {path} was evaluated, so none is the best.")
        return directory, ranked[0]
    if (name := (choice or "last").lower().replace("_", "")) not in by_name:
        raise UsageError(f"{path} has no checkpoint={choice}. It has: {', '.join(by_name)}, best.")
    return directory, by_name[name]


def _simulator(
    system: type[System], asked: EnvConfig, trained: EnvConfig, trained_on: Simulator
) -> Simulator:
    """The run's own task, or the one asked for if its spaces are the same."""
    if asked == EnvConfig():
        return trained_on
    name = asked.name or trained.name
    same = resolve.same_task(name, trained.name)
    base = trained if same else resolve.resolve(system, {"env": name}).env
    precision = trained.precision if asked.precision == EnvConfig().precision else asked.precision
    simulator = catalogue.make_simulator(EnvConfig(name, base.kwargs | asked.kwargs, precision))
    new, old = (
        f"observations of shape {spec.observation_shape} and {spec.actions} actions"
        for spec in (simulator.spec, trained_on.spec)
    )
    if new != old:
        raise UsageError(f"env={name} has {new}, but the policy is for {old}.")
    return simulator
