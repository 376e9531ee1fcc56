"""Scores a run's last checkpoint on episodes that none of its own evaluations played."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from stoix_like.config import catalogue, population
from stoix_like.core import user_code
from stoix_like.core.system import Mode
from stoix_like.experiment.build import build
from stoix_like.experiment.resolve import resolve
from stoix_like.platform import compilation, patches
from stoix_like.policies.readers.settings import saved_settings
from stoix_like.report import results
from stoix_like.runtime.evaluator import EpisodeScores
from stoix_like.storage import checkpoints, files
from stoix_like.storage.run_directory import RunDirectory

STREAM = 0xF1A1  # An arbitrary constant that separates these seeds from all others.
StepScores = tuple[int, EpisodeScores]  # A checkpoint's step, and one member's episodes there.


def fresh_seed(seed: int) -> int:
    """The seed of a member's final evaluation, derived from its training seed."""
    return int(np.random.SeedSequence([STREAM, seed]).generate_state(1)[0])


def evaluate(run: RunDirectory, settings: Mapping, allowed: Sequence[str]) -> dict[str, Any]:
    """Evaluates every member that did not diverge, and returns the content of evaluation.json.

    `settings` are those of the evaluation job, and `allowed` names the user's modules that may be
    imported.
    """
    saved, info = saved_settings(run).values or {}, run.read_info() or {}
    members, diverged = population.members_in(saved), {x["member"] for x in info["diverged"]}
    living = [index for index in range(len(members)) if index not in diverged]
    code = user_code.versions(results.modules_of(saved, info))
    if run.member(0).path.exists():
        played = {index: next(_play(run.member(index), settings, allowed)) for index in living}
    else:
        played = dict(enumerate(_play(run, settings, allowed))) if living else {}
    entries = []
    for index in living:
        (step, scores), seed = played[index], members[index].seed
        if np.isfinite(mean := scores.returns.mean(dtype=np.float64)):
            rate = {} if scores.success_rate is None else {"success_rate": scores.success_rate}
            own = {"metrics": scores.mean_metrics} if scores.metrics else {}
            who = {"member": index, "seed": seed, "evaluation_seed": fresh_seed(seed), "step": step}
            facts = {"mean_return": mean, **rate, **own, "returns": scores.returns.tolist()}
            entries.append(who | facts)
    protocol = {key: settings[key] for key in ("episodes", "greedy", "search")}
    protocol |= {"code": [code]} if code else {}
    return {"format_version": files.FORMAT_VERSION, **protocol, "members": entries}


def _play(run: RunDirectory, settings: Mapping, allowed: Sequence[str]) -> Iterator[StepScores]:
    """Evaluates all members at once, with the program that evaluates them during training."""
    overrides = {"run_dir": str(run.path), "allow": list(allowed), "cluster": {"detect": False}}
    overrides["eval"] = {"episodes": settings["episodes"]}
    experiment = build(resolve(catalogue.find_system(settings["system"]), overrides))
    step = checkpoints.saved_steps(run.checkpoints)[-1]
    shapes = experiment.runtime.abstract_state.params
    params = checkpoints.restore(run.checkpoints / str(step), {"params": shapes})["params"]
    compilation.enable_cache()
    mode = Mode(greedy=settings["greedy"], search=settings["search"])
    evaluator = dataclasses.replace(experiment.evaluator, mode=mode)
    with contextlib.closing(evaluator), patches.for_a_run():
        seeds = jax.tree.map(fresh_seed, experiment.seeds)
        program = compilation.start(evaluator.lower(shapes), options=experiment.runtime.options)
        scores = evaluator.run(program.result(), params, seeds)
    for index in range(count := len(experiment.members)):
        yield step, scores.of_member(index, count)
