"""A batch of host environments, with their present observations and scores."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from stoix_like.core import spaces, task_metrics
from stoix_like.core.actions import decode_action
from stoix_like.core.encoding import encode_observation, stabilised
from stoix_like.core.environment import EnvSpec
from stoix_like.core.types import Observation, Tree

Call = Callable[[str, np.ndarray, Sequence], list[np.ndarray]]  # `Pool.call`.


class Stepped(NamedTuple):
    """The results of a step. Each field starts with [environments that were stepped]."""

    obs: Observation
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    success: np.ndarray
    unstable: np.ndarray
    action: Tree  # In the task's own units.


def episode_seed(*entropy: int) -> int:
    """A 31-bit seed for an environment's reset, hashed from these integers."""
    return int(np.random.SeedSequence(list(map(int, entropy))).generate_state(1)[0] >> 1)


def dummy_batch(spec: EnvSpec, memory: Tree, count: int) -> Observation:
    """Observations [count] of zeros, with a recurrent state in the shapes of `memory`."""
    raw = spaces.map_parts(lambda _, part: np.zeros((count, *part.shape)), spec.observations)
    obs = encode_observation(spec, raw, None, np.zeros(count, np.int32), np)
    return obs._replace(memory=jax.tree.map(lambda x: np.zeros((count, *x.shape), x.dtype), memory))


class HostEpisodes:
    """Resets and steps chosen environments, and keeps the `obs` and `score` [B] of them all.

    No array is ever changed in place, so a caller may keep any of them. The `numbers` that choose
    environments must be in rising order.
    """

    def __init__(self, call: Call, spec: EnvSpec, blank: Observation) -> None:
        self._call, self._spec, self._blank_memory = call, spec, blank.memory
        self._paths = [path for path, _ in spaces.parts(spec.observations)]
        self.obs, self.score = blank, np.zeros(len(blank.step_count), np.float32)
        self._tallies = task_metrics.blank(spec.metrics, len(self.score))
        self._success = np.full(len(self.score), -1, np.float32)  # The best of each episode.

    @property
    def metrics(self) -> np.ndarray | None:
        """The task's own metrics [B, M] over each episode so far, or None if it has none."""
        return task_metrics.totals(self._tallies) if self._spec.metrics else None

    def begin(self, numbers: np.ndarray, seeds: Sequence) -> None:
        """Resets the environments with these numbers [N], with seeds as `EnvGroup.call` takes."""
        _, mask, *parts = self._call("reset", numbers, seeds)
        self._tallies[numbers], self._success[numbers] = 0, -1
        first = self._encoded(parts, mask, np.zeros(len(numbers), np.int32))
        first = first._replace(memory=_take(self._blank_memory, numbers))
        self._update(numbers, first, np.zeros(len(numbers), np.float32))

    def step(self, numbers: np.ndarray, actions: np.ndarray, memory: Tree) -> Stepped:
        """Steps the environments with these numbers [N].

        `actions` and `memory` are [B, ...], for the whole batch, as a player gives them.
        """
        played = decode_action(self._spec.actions, actions[numbers], np)
        each = played
        if not isinstance(played, np.ndarray):
            each = np.fromiter((_take(played, x) for x in range(len(numbers))), object)
        scalars, mask, *parts = self._call("step", numbers, each)
        reward, terminated, truncated, success = scalars[:, :4].T
        if self._spec.success == "any":
            self._success[numbers] = success = np.maximum(success, self._success[numbers])
        if metrics := self._spec.metrics:
            tallies = self._tallies[numbers]
            self._tallies[numbers] = task_metrics.added(metrics, tallies, scalars[:, 4:])
        obs = self._encoded(parts, mask, np.asarray(self.obs.step_count)[numbers] + 1)
        ended, unstable = terminated + truncated > 0, np.zeros(len(numbers), bool)
        if ended.any():
            obs, reward, unstable = stabilised(obs, reward, ended, np)
        obs = obs._replace(memory=_take(memory, numbers))
        self._update(numbers, obs, self.score[numbers] + reward)
        terminated = (terminated > 0) | unstable
        truncated = (truncated > 0) & ~terminated
        return Stepped(
            obs, reward, terminated, truncated, success.astype(np.int8), unstable, played
        )

    def _encoded(self, parts: list[np.ndarray], mask: np.ndarray, count: Tree) -> Observation:
        by_path = dict(zip(self._paths, parts, strict=True))
        raw = spaces.map_parts(lambda path, _: by_path[path], self._spec.observations)
        return encode_observation(self._spec, raw, mask, count, np)

    def _update(self, numbers: np.ndarray, obs: Observation, score: np.ndarray) -> None:
        def with_rows(old: np.ndarray, new: np.ndarray) -> np.ndarray:
            (changed := old.copy())[numbers] = new
            return changed

        if len(numbers) < len(self.score):
            obs, score = jax.tree.map(with_rows, (self.obs, self.score), (obs, score))
        self.obs, self.score = obs, score


def _take(tree: Tree, numbers: np.ndarray | int) -> Tree:
    return tree and jax.tree.map(lambda x: np.asarray(x)[numbers], tree)
