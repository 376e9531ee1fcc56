"""Writes a saved policy's episodes as a dataset."""

import collections
import contextlib
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from stoix_like.config import catalogue
from stoix_like.core.actions import in_own_dtype
from stoix_like.core.encoding import decode_observation
from stoix_like.core.environment import EnvSpec
from stoix_like.core.errors import RunError, UsageError
from stoix_like.core.recordings import Episode
from stoix_like.core.settings import setting
from stoix_like.core.types import Observation, Tree
from stoix_like.policies import evaluation
from stoix_like.policies.request import PlayRequest
from stoix_like.runtime.evaluator import Transitions


@dataclass(frozen=True)
class NewDataset:
    """The `dataset.*` settings of `stoix-like record`."""

    name: str | None = setting(None, "The id to write, such as `pendulum/expert-v0`.", text=True)


@dataclass(frozen=True)
class RecordRequest(PlayRequest):
    """The settings of `stoix-like record`."""

    dataset: NewDataset = NewDataset()
    overwrite: bool = setting(False, "Replace a dataset that has this id.")


def record(path: str, request: RecordRequest) -> dict[str, Any]:
    """Writes the episodes of the policy at `path` as a Minari dataset, and returns a summary."""
    if not (name := request.dataset.name):
        raise UsageError("record needs dataset=ID, such as dataset=pendulum/expert-v0.")
    minari = catalogue.minari_adapter("record")
    folder = minari.destination(name, request.overwrite)
    saved, env, spec, evaluator, params, seed, _ = evaluation.prepare(path, request, devices=1)
    actions = "greedy" if request.greedy else "sampled"
    policy = f"{saved.system} at step {saved.step} on {spec.id}"
    about = f"{policy}, with {actions} actions and seed {seed}."
    returns, lengths = [], []

    def counted(episodes: Iterator[Episode]) -> Iterator[Episode]:
        for number, episode in enumerate(episodes):
            holes = any(np.isnan(x).any() for x in jax.tree.leaves(episode))
            if holes or np.isinf(episode.rewards).any():
                raise RunError(f"episode {number} is not finite, so nothing was written.")
            returns.append(float(episode.rewards.sum(dtype=np.float64)))
            lengths.append(len(episode.rewards))
            yield episode

    with contextlib.closing(evaluator):
        episodes = _episodes(evaluator.transitions(params, seed), spec, evaluator.cap)
        minari.write(name, folder, spec, env.kwargs, about, counted(episodes))
    facts = {"dataset": name, "path": str(folder), "env": spec.id, "step": saved.step, "seed": seed}
    scores = {"mean_return": float(np.mean(returns)), "returns": returns, "lengths": lengths}
    return facts | scores | {"notes": list(saved.notes)}


def _episodes(transitions: Iterator[Transitions], spec: EnvSpec, cap: int) -> Iterator[Episode]:
    """Assembles interleaved steps into whole episodes, and yields them in order of number."""
    observed, played = collections.defaultdict(list), collections.defaultdict(list)
    ended, next_number = set(), 0
    for numbers, obs, step in transitions:
        leaves, structure = jax.tree.flatten(obs._replace(memory=None))
        for row, number in enumerate(numbers.tolist()):
            observed[number].append(jax.tree.unflatten(structure, [leaf[row] for leaf in leaves]))
            if step:
                played[number].append(jax.tree.map(operator.itemgetter(row), step))
                _, _, terminated, truncated = step
                if terminated[row] or truncated[row] or len(played[number]) >= cap:
                    ended.add(number)
        while next_number in ended:
            whole, steps = (_stacked(x.pop(next_number)) for x in (observed, played))
            yield _episode(spec, whole, *steps)
            next_number += 1


def _stacked(rows: list[Tree]) -> Tree:
    return jax.tree.map(lambda *column: np.array(column), *rows)


def _episode(spec: EnvSpec, obs: Observation, *steps: Tree) -> Episode:
    actions, rewards, terminations, truncations = steps
    truncations[-1] = not terminations[-1]  # The cap on steps truncates an episode too.
    masks: Any = None if obs.action_mask is None or obs.action_mask.all() else obs.action_mask
    observations, actions = decode_observation(spec, obs), in_own_dtype(spec.actions, actions)
    return Episode(observations, actions, rewards, terminations, truncations, masks)
