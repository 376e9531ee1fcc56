"""Evaluates a saved policy, and can film its first episode."""

import contextlib
import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.special import stdtrit

from stoix_like.config.schema import ActorsConfig, EnvConfig
from stoix_like.core.environment import EnvSpec
from stoix_like.core.errors import RunError, Unreadable, UsageError
from stoix_like.core.settings import settings_with
from stoix_like.core.system import Mode, System
from stoix_like.core.types import Tree
from stoix_like.platform import compilation, debugging, placement
from stoix_like.platform.signals import Interrupts, in_background
from stoix_like.policies import video
from stoix_like.policies.readers import opening, runs, states
from stoix_like.policies.request import EvaluateRequest, PlayRequest
from stoix_like.policies.saved import SavedPolicy
from stoix_like.runtime import factory
from stoix_like.runtime.check import findings, reading
from stoix_like.runtime.evaluator import EpisodeScores, Evaluator


class PreparedPolicy(NamedTuple):
    """A saved policy that is ready to play."""

    saved: SavedPolicy
    env: EnvConfig
    spec: EnvSpec
    evaluator: Evaluator
    params: Tree
    seed: int
    varies: bool  # False if the task's seed was seen to make no difference.


def prepare(path: str, request: PlayRequest, devices: int | None = None) -> PreparedPolicy:
    """Opens the policy at `path`, and makes its task and an evaluator on the first `devices`."""
    make_task = opening.task_maker(request, path)
    saved = opening.open_policy(path, request, make_task)
    player, (env, task) = saved.player, make_task(saved.evaluation.env_of(saved.env))
    spec = reading.as_saved(task.spec, player.spec, "the policy")
    if request.search or request.system:
        if not (isinstance(player, System) and player.searches):
            raise UsageError(f"search=true needs an SPO checkpoint, and {path} is not one.")
        player.require_task(task, "search=true needs a JAX task.")

    episodes = request.episodes or saved.evaluation.episodes
    use = findings.Use(ActorsConfig(), episodes, searches=request.search, saved=True)
    task, warnings, varies = findings.check(task, spec, use)
    saved = dataclasses.replace(saved, notes=(*saved.notes, *warnings))

    compilation.enable_cache()
    mesh = placement.make_mesh(jax.devices()[: 1 if debugging.is_on() else devices])
    mode = Mode(False, request.greedy, request.search)
    cap = request.max_steps or saved.evaluation.max_steps
    seed = saved.seed if request.seed is None else request.seed
    params = jax.device_put(saved.params, placement.replicated(mesh))
    evaluator = factory.make_evaluator(player, task, mesh, episodes, mode, cap, ActorsConfig())
    return PreparedPolicy(saved, env, task.spec, evaluator, params, seed, varies)


def evaluate_all(path: str, request: EvaluateRequest) -> dict[str, Any]:
    """Evaluates each policy that `checkpoint=all` and `member=all` name, with a single program.

    One that cannot be opened, as it is damaged or has diverged, is left out with a note.
    """
    if request.video:
        raise UsageError("video films one policy, so it cannot apply to `all`.")
    found, faults = [], []
    for each in states.every_request(opening.existing_path(path), request):
        try:
            found.append((each, opening.open_policy(path, each)))
        except (Unreadable, runs.MemberDiverged) as error:
            faults.append(str(error))
    if not found:
        raise Unreadable("\n".join(faults))
    prepared, results = prepare(path, found[-1][0]), []
    evaluator, on_devices = prepared.evaluator, placement.replicated(prepared.evaluator.mesh)
    with Interrupts().handled() as interrupts, contextlib.closing(evaluator):
        program = interrupts.wait(compilation.start(evaluator.lower(prepared.params)))
        for each, saved in found:
            evaluator.player = saved.player  # For a member's own settings, which are arguments.
            seed = saved.seed if request.seed is None else request.seed
            params = jax.device_put(saved.params, on_devices)
            play = functools.partial(evaluator.run, program, params, seed)
            scores = interrupts.wait(in_background(play))
            result = _result(prepared._replace(saved=saved, seed=seed), request, scores)
            results.append({"member": each.member or 0, **result})
    notes = [*prepared.saved.notes, *(note for x in results for note in x["notes"]), *faults]
    return {"evaluations": results, "notes": list(dict.fromkeys(notes))}


def evaluate(path: str, request: EvaluateRequest) -> dict[str, Any]:
    """Plays the requested episodes, and returns what `stoix-like evaluate` reports."""
    video_path = video.destination(request.video, request.overwrite) if request.video else None
    prepared = prepare(path, request)
    evaluator, params, seed = prepared.evaluator, prepared.params, prepared.seed
    with Interrupts().handled() as interrupts, contextlib.closing(evaluator):
        program = interrupts.wait(compilation.start(evaluator.lower(params)))
        if video_path:
            video.write(video_path, *evaluator.watch(program, params, seed))
        scores = interrupts.wait(in_background(lambda: evaluator.run(program, params, seed)))
    return _result(prepared, request, scores) | {"video": video_path and str(video_path)}


def _result(
    prepared: PreparedPolicy, request: PlayRequest, scores: EpisodeScores
) -> dict[str, Any]:
    saved, _, spec, _, _, seed, varies = prepared
    player, returns, rate = saved.player, scores.returns, scores.success_rate
    if not np.isfinite(returns).all():
        raise RunError(f"the return of episode {np.isfinite(returns).argmin()} is not finite.")
    notes = list(saved.notes)
    if not varies and len(returns) > 1 and len(set(returns.tolist())) == 1:
        notes.append(
            f"The seed seems to make no difference to {spec.id}, so its {len(returns):,} equal"
            " returns may be one episode repeated, and then the interval means nothing."
        )
    search_settings = settings_with(player.config, "acting") if isinstance(player, System) else {}
    return {
        "system": saved.system,
        "env": spec.id,
        "backend": spec.backend,
        "step": saved.step,
        "seed": seed,
        "greedy": request.greedy,
        "ema": saved.averaged,
        "search": request.search,
        "search_settings": search_settings if request.search else {},
        "mean_return": float(returns.mean(dtype=np.float64)),
        "interval": mean_interval(returns),
        **({} if rate is None else {"success_rate": rate}),
        **({"metrics": scores.mean_metrics} if scores.metrics else {}),
        "returns": returns.tolist(),
        "lengths": scores.lengths.tolist(),
        "unfinished": scores.unfinished.tolist(),
        "notes": notes,
    }


def mean_interval(values: np.ndarray) -> list[float] | None:
    """Student's 95% confidence interval for the mean, which a single value does not give."""
    if len(values) < 2:
        return None
    mean, deviation = values.mean(dtype=np.float64), values.std(dtype=np.float64, ddof=1)
    margin = stdtrit(len(values) - 1, 0.975) * deviation / math.sqrt(len(values))
    return [float(mean - margin), float(mean + margin)]
