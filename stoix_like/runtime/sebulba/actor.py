"""One of Sebulba's actors: a thread that turns each version of the parameters into a rollout."""

import concurrent.futures
import queue
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from stoix_like.core.environment import EnvSpec
from stoix_like.core.types import EpisodeMetrics, Observation, Rollout, Tree
from stoix_like.platform import hosts
from stoix_like.platform.signals import POLL_SECONDS, in_background
from stoix_like.runtime.sebulba.episodes import HostEpisodes, episode_seed
from stoix_like.runtime.sebulba.pool import CLOSING_SECONDS, Pool


class EnvPosition(NamedTuple):
    """Where environments stand. Every leaf starts with [environments]."""

    obs: Observation
    episode: np.ndarray  # Its number, from which its seed is made; -1 before the first.
    score: np.ndarray


class Experience(NamedTuple):
    rollout: Rollout
    actions: np.ndarray  # [time, environments] as they were played
    position: EnvPosition  # after the rollout
    waited: float  # seconds, for the parameters


class Assignment(NamedTuple):
    spec: EnvSpec
    numbers: np.ndarray  # Of its environments, among all of the run's.
    key: np.ndarray  # The run's, for actions and episodes.
    first_step: int  # Of each environment.
    rollout_length: int
    blank: Observation
    position: EnvPosition  # To go on from.
    history: np.ndarray  # [environments, steps] the actions that led there


class Actor:
    """What it produces depends on its assignment and the parameters alone, and never on time."""

    def __init__(
        self,
        assignment: Assignment,
        act: Callable[..., tuple[Any, Tree, Tree]],
        device: Any,
        pool: Pool,
        versions: list[Tree],
        say: Callable[[str], None],
    ) -> None:
        self._work, self._act, self._device = assignment, act, device
        self._pool, self._say = pool, say
        self._episodes = HostEpisodes(pool.call, assignment.spec, assignment.blank)
        self._episode, self._all = assignment.position.episode, np.arange(len(assignment.numbers))
        self._stopping = False
        # Neither can overflow: there is a rollout for each version, and a version for each rollout.
        self._inbox: queue.Queue[Tree] = queue.Queue(len(versions) + 1)
        self._outbox: queue.Queue[Experience] = queue.Queue(len(versions))
        self._next: Experience | None = None
        for params in versions:
            self.publish(params)
        self._thread = in_background(self._run)

    def publish(self, params: Tree) -> None:
        """Copies on the caller's thread: two that first look at an array's shards corrupt it."""
        self._inbox.put_nowait(jax.device_put(hosts.local(params), self._device))

    def wait(self, check: Callable[[], None]) -> None:
        """Until `take` has a rollout to give. Raises why there will be none."""
        while self._next is None:
            ended = self._thread.done()
            try:
                self._next = self._outbox.get(not ended, POLL_SECONDS)
            except queue.Empty:
                if ended:
                    self._thread.result()
                check()
                self._pool.note_waiting(POLL_SECONDS)

    def take(self) -> Experience:
        experience, self._next = self._next, None
        assert experience is not None
        return experience

    def stop(self) -> None:
        self._stopping = True
        self._inbox.put_nowait(None)

    def close(self) -> None:
        """After `stop`. A thread that is stuck in an environment is left behind."""
        concurrent.futures.wait([self._thread], CLOSING_SECONDS)
        self._pool.close()

    def _run(self) -> None:
        self._restore()
        step = self._work.first_step
        fixed = jax.device_put((self._work.key, self._work.numbers), self._device)
        while True:
            began = time.monotonic()
            params, waited = self._inbox.get(), time.monotonic() - began
            steps = []
            for _ in range(self._work.rollout_length):
                if self._stopping:
                    return
                steps.append(self._step(params, fixed, np.uint32(step % 2**32)))
                step += 1
            rollout, actions = jax.tree.map(lambda *each: np.stack(each), *steps)
            position = EnvPosition(self._episodes.obs, self._episode, self._episodes.score)
            self._outbox.put_nowait(Experience(rollout, actions, position, waited))

    def _step(self, params: Tree, fixed: Tree, step: np.uint32) -> tuple[Rollout, np.ndarray]:
        episodes, obs = self._episodes, self._episodes.obs
        action, extras, memory = jax.tree.map(np.asarray, self._act(params, *fixed, step, obs))
        after = episodes.step(self._all, action, memory)
        ended: Any = after.terminated | after.truncated
        info = EpisodeMetrics._make((episodes.score, after.obs.step_count, ended, after.success))
        if ended.any():
            self._episode = self._episode + ended
            self._begin(np.flatnonzero(ended))
        fields = (obs, extras, after.reward, after.terminated, after.truncated, after.obs, info)
        return Rollout._make(fields), action

    def _begin(self, rows: np.ndarray) -> None:
        work = self._work
        seeds = [episode_seed(*work.key, work.numbers[x], self._episode[x]) for x in rows]
        self._episodes.begin(rows, seeds)

    def _restore(self) -> None:
        """Plays each episode again from its seed, and starts anew where that ends elsewhere."""
        episodes, saved, history = self._episodes, self._work.position, self._work.history
        self._episode = np.maximum(saved.episode, 0)
        self._begin(self._all)
        if (saved.episode < 0).all():
            return
        length = np.asarray(saved.obs.step_count)
        same = length <= history.shape[1]
        for step in range(length[same].max(initial=0)):
            if len(rows := np.flatnonzero(same & (step < length))) and not self._stopping:
                after = episodes.step(rows, history[:, step], saved.obs.memory)
                same[rows] = ~(after.terminated | after.truncated)
        pairs = map(jax.tree.leaves, ((episodes.obs, episodes.score), (saved.obs, saved.score)))
        for found, wanted in zip(*pairs, strict=True):
            same &= (found == wanted).all(tuple(range(1, found.ndim)))
        if not same.all() and not self._stopping:
            self._say(
                f"{(~same).sum()} of {len(same)} environments could not be restored:"
                f" {self._work.spec.id} is not deterministic given a seed, or its episodes pass"
                f" {history.shape[1]:,} steps. They start new episodes, so this run will differ"
                " from an unbroken one."
            )
            self._episode = self._episode + ~same
            self._begin(np.flatnonzero(~same))
