"""Writes a saved policy's episodes as a dataset."""

import collections
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from stoix_like.config import catalogue
from stoix_like.core.encoding import action_dtype, decode_observation
from stoix_like.core.environment import EnvSpec
from stoix_like.core.errors import RunError, UsageError
from stoix_like.core.recordings import Episode
from stoix_like.core.settings import setting
from stoix_like.core.types import Observation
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
    saved, env, spec, evaluator, params, seed = evaluation.prepare(path, request, devices=1)
    actions = "greedy" if request.greedy else "sampled"
    policy = f"{saved.system} at step {saved.step} on {spec.id}"
    about = f"{policy}, with {actions} actions and seed {seed}."
    returns, lengths = [], []

    def counted(episodes: Iterator[Episode]) -> Iterator[Episode]:
        for number, episode in enumerate(episodes):
            if not all(np.isfinite(x).all() for x in jax.tree.leaves(episode)):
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
            observed[number].append([leaf[row] for leaf in leaves])
            if step:
                played[number].append([field[row] for field in step])
                _, _, terminated, truncated = step
                if terminated[row] or truncated[row] or len(played[number]) >= cap:
                    ended.add(number)
        while next_number in ended:
            whole = jax.tree.unflatten(structure, _columns(observed.pop(next_number)))
            yield _episode(spec, whole, *_columns(played.pop(next_number)))
            next_number += 1


def _columns(rows: list[list]) -> list[np.ndarray]:
    return [np.array(column) for column in zip(*rows, strict=True)]


def _episode(spec: EnvSpec, obs: Observation, *steps: np.ndarray) -> Episode:
    actions, rewards, terminations, truncations = steps
    truncations[-1] = not terminations[-1]  # The cap on steps truncates an episode too.
    dtype = action_dtype(spec.actions)
    masks: Any = None if obs.action_mask is None or obs.action_mask.all() else obs.action_mask
    observations = decode_observation(spec, obs)
    return Episode(observations, actions.astype(dtype), rewards, terminations, truncations, masks)
