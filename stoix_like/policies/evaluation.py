"""Evaluates a saved policy, and can film its first episode."""

import contextlib
import math
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.special import stdtrit

from stoix_like.config.schema import ActorsConfig, EnvConfig
from stoix_like.core.environment import EnvSpec
from stoix_like.core.errors import RunError, UsageError
from stoix_like.core.settings import settings_with
from stoix_like.core.system import Mode, System
from stoix_like.core.types import Tree
from stoix_like.platform import compilation, placement
from stoix_like.platform.signals import Interrupts, in_background
from stoix_like.policies import video
from stoix_like.policies.readers import opening
from stoix_like.policies.request import EvaluateRequest, PlayRequest
from stoix_like.policies.saved import SavedPolicy
from stoix_like.runtime import factory
from stoix_like.runtime.evaluator import Evaluator


class PreparedPolicy(NamedTuple):
    """A saved policy that is ready to play."""

    saved: SavedPolicy
    env: EnvConfig
    spec: EnvSpec
    evaluator: Evaluator
    params: Tree
    seed: int


def prepare(path: str, request: PlayRequest, devices: int | None = None) -> PreparedPolicy:
    """Opens the policy at `path`, and makes its task and an evaluator on the first `devices`."""
    make_task = opening.task_maker(request, path)
    saved = opening.open_policy(path, request, make_task)
    player, (env, task) = saved.player, make_task(saved.env)
    if task.spec.signature != player.spec.signature:
        raise UsageError(
            f"env={task.spec.id} has {task.spec.signature},"
            f" but the policy is for {player.spec.signature}."
        )
    if request.search or request.system:
        if not (isinstance(player, System) and player.searches):
            raise UsageError(f"search=true needs an SPO checkpoint, and {path} is not one.")
        player.require_task(task, "search=true needs a JAX task.")

    compilation.enable_cache()
    mesh = placement.make_mesh(jax.devices()[:devices])
    mode = Mode(False, request.greedy, request.search)
    episodes = request.episodes or saved.evaluation.episodes
    cap = request.max_steps or saved.evaluation.max_steps
    seed = saved.seed if request.seed is None else request.seed
    params = jax.device_put(saved.params, placement.replicated(mesh))
    evaluator = factory.make_evaluator(player, task, mesh, episodes, mode, cap, ActorsConfig())
    return PreparedPolicy(saved, env, task.spec, evaluator, params, seed)


def evaluate(path: str, request: EvaluateRequest) -> dict[str, Any]:
    """Plays the requested episodes, and returns what `stoix-like evaluate` reports."""
    video_path = video.destination(request.video) if request.video else None
    saved, _, spec, evaluator, params, seed = prepare(path, request)
    player = saved.player
    with Interrupts().handled() as interrupts, contextlib.closing(evaluator):
        program = interrupts.wait(compilation.start(evaluator.lower(params)))
        if video_path:
            video.write(video_path, *evaluator.watch(program, params, seed))
        scores = interrupts.wait(in_background(lambda: evaluator.run(program, params, seed)))
    returns, rate = scores.returns, scores.success_rate
    if not np.isfinite(returns).all():
        raise RunError(f"the return of episode {np.isfinite(returns).argmin()} is not finite.")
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
        "returns": returns.tolist(),
        "lengths": scores.lengths.tolist(),
        "unfinished": scores.unfinished.tolist(),
        "video": video_path and str(video_path),
        "notes": list(saved.notes),
    }


def mean_interval(values: np.ndarray) -> list[float] | None:
    """Student's 95% confidence interval for the mean, which a single value does not give."""
    if len(values) < 2:
        return None
    mean, deviation = values.mean(dtype=np.float64), values.std(dtype=np.float64, ddof=1)
    margin = stdtrit(len(values) - 1, 0.975) * deviation / math.sqrt(len(values))
    return [float(mean - margin), float(mean + margin)]
