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
from stoix_like.runtime.base import Check, Say
from stoix_like.runtime.sebulba.episodes import HostEpisodes, episode_seed
from stoix_like.runtime.sebulba.pool import CLOSING_SECONDS, Pool

Act = Callable[..., tuple[Any, Tree, Tree]]  # (params, key, numbers, step, obs) to actions.


class EnvPosition(NamedTuple):
    """How far each environment has come. Every leaf starts with [environments]."""

    obs: Observation
    episode: np.ndarray  # The episode's number, which decides its seed; -1 before the first.
    score: np.ndarray  # The return so far.


class Experience(NamedTuple):
    """What an actor hands to the learner for one iteration."""

    rollout: Rollout
    actions: np.ndarray  # [time, environments] as they were played
    position: EnvPosition  # after the rollout
    waited: float  # seconds spent waiting for the parameters


class Assignment(NamedTuple):
    """The environments that one actor steps, and the point at which it takes them up."""

    spec: EnvSpec
    numbers: np.ndarray  # The numbers of its environments, among all of the run's.
    key: np.ndarray  # The run's key, from which actions and episodes get their randomness.
    first_step: int  # How many steps each environment has taken already.
    rollout_length: int
    blank: Observation  # Zeros in the shape of its observations.
    position: EnvPosition  # Where the environments are to continue from.
    history: np.ndarray  # [environments, steps] the actions that led there
    schedule_stride: int  # The run's steps for each one of its own; 0 if there is no schedule.


def dummy_step(spec: EnvSpec, obs: Observation, extras: Tree) -> Rollout:
    """One step [B] with the shapes and dtypes that an actor produces, to compile for."""
    count = len(obs.step_count)
    real, flag = np.zeros(count, np.float32), np.zeros(count, bool)
    flags = (flag, np.zeros(count, np.int8), flag)
    own = np.zeros((count, len(spec.metrics)), np.float32) if spec.metrics else None
    info = EpisodeMetrics._make((real, np.zeros(count, np.int32), *flags, own))
    return Rollout._make((obs, extras, real, flag, flag, obs, info))


class Actor:
    """Plays one rollout with each version of the parameters that is published to it.

    What it produces depends on its assignment and the parameters alone, and never on timing. Its
    queues cannot overflow, as the learner publishes one version for each rollout that it takes.
    """

    def __init__(
        self, work: Assignment, act: Act, device: Any, pool: Pool, versions: list[Tree], say: Say
    ) -> None:
        """Starts the thread, which acts on `device` with each of `versions` in turn."""
        self._work, self._act, self._device = work, act, device
        self._pool, self._say = pool, say
        self._episodes = HostEpisodes(pool.call, work.spec, work.blank)
        self._episode, self._all = work.position.episode, np.arange(len(work.numbers))
        self._stopping = False
        self._inbox: queue.Queue[Tree] = queue.Queue(len(versions) + 1)
        self._outbox: queue.Queue[Experience] = queue.Queue(len(versions))
        self._next: Experience | None = None
        for params in versions:
            self.publish(params)
        self._thread = in_background(self._run)

    def publish(self, params: Tree) -> None:
        """Queues a version of the parameters, for one more rollout.

        The copy is made on the caller's thread, because an array is corrupted if two threads are
        both the first to look at its shards.
        """
        self._inbox.put_nowait(jax.device_put(hosts.local(params), self._device))

    def wait(self, check: Check) -> None:
        """Blocks until `take` has a rollout to give, or raises the error that prevents one."""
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
        """Hands over the rollout that `wait` has waited for."""
        experience, self._next = self._next, None
        assert experience is not None
        return experience

    def stop(self) -> None:
        """Asks the thread to end, without waiting for it."""
        self._stopping = True
        self._inbox.put_nowait(None)

    def close(self, patient: bool = False) -> None:
        """Closes the environments, after `stop`.

        A thread that is still in one is left behind, or if `patient` awaited until the timeout.
        """
        try:
            if patient:
                self._pool.watch(self._thread)
            concurrent.futures.wait([self._thread], CLOSING_SECONDS)
        finally:
            self._pool.close(patient)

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
                steps.append(self._step(params, fixed, step))
                step += 1
            rollout, actions = jax.tree.map(lambda *each: np.stack(each), *steps)
            position = EnvPosition(self._episodes.obs, self._episode, self._episodes.score)
            self._outbox.put_nowait(Experience(rollout, actions, position, waited))

    def _step(self, params: Tree, fixed: Tree, step: int) -> tuple[Rollout, np.ndarray]:
        episodes, obs, count = self._episodes, self._episodes.obs, np.uint32(step % 2**32)
        action, extras, memory = jax.tree.map(np.asarray, self._act(params, *fixed, count, obs))
        after = episodes.step(self._all, action, memory)
        ended: Any = after.terminated | after.truncated
        flags = (ended, after.success, after.unstable)
        info = EpisodeMetrics._make(
            (episodes.score, after.obs.step_count, *flags, episodes.metrics)
        )
        if ended.any():
            self._episode = self._episode + ended
            self._begin(np.flatnonzero(ended), step + 1)
        fields = (obs, extras, after.reward, after.terminated, after.truncated, after.obs, info)
        return Rollout._make(fields), action

    def _begin(self, rows: np.ndarray, step: int | np.ndarray) -> None:
        """Starts episodes as they would be once each environment has taken `step` steps."""
        work = self._work
        seeds: Any = [episode_seed(*work.key, work.numbers[x], self._episode[x]) for x in rows]
        if work.schedule_stride:
            seeds = np.stack(np.broadcast_arrays(seeds, step * work.schedule_stride), -1)
        self._episodes.begin(rows, seeds)

    def _restore(self) -> None:
        """Replays each episode's actions from its seed, to reach the saved position.

        An environment that arrives somewhere else starts a new episode.
        """
        episodes, saved, history = self._episodes, self._work.position, self._work.history
        self._episode = np.maximum(saved.episode, 0)
        length = np.asarray(saved.obs.step_count, np.int64)
        self._begin(self._all, self._work.first_step - length)
        if (saved.episode < 0).all():
            return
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
            self._begin(np.flatnonzero(~same), self._work.first_step)
