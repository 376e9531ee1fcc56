"""Scores a policy in environments that are not written in JAX."""

import concurrent.futures
import contextlib
import dataclasses
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import jax
import numpy as np
from jax import Array
from jax.stages import Compiled, Lowered

from stoix_like.config.schema import ActorsConfig
from stoix_like.core.environment import Camera, HostTask
from stoix_like.core.types import Observation, Tree
from stoix_like.platform import hosts
from stoix_like.platform.signals import POLL_SECONDS, in_background
from stoix_like.runtime.evaluator import STREAM, EpisodeScores, Evaluator, Frame, Transitions
from stoix_like.runtime.sebulba.episodes import HostEpisodes, Stepped, dummy_batch, episode_seed
from stoix_like.runtime.sebulba.pool import Pool, worker_count

SLOTS = 16  # Episodes that are played side by side. Fixed, as rounding depends on a batch's size.


@dataclass
class SebulbaEvaluator(Evaluator):
    """It has environments of its own, which it keeps from one evaluation to the next."""

    task: HostTask
    actors: ActorsConfig

    def __post_init__(self) -> None:
        workers = worker_count(self.task, self.actors, min(SLOTS, self.episodes))
        self._pool = Pool(self.task, workers, self.actors.timeout)
        self._device = jax.sharding.SingleDeviceSharding(self.mesh.local_devices[0])
        self._blank = dummy_batch(self.task.spec, jax.eval_shape(self.player.blank_memory), SLOTS)

    def lower(self, abstract_params: Tree) -> Lowered:
        params = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self._device), abstract_params
        )
        arguments = (
            self.player.traced_settings,
            np.uint32(0),
            np.zeros(SLOTS, np.uint32),
            self._blank,
        )
        return jax.jit(self._act).lower(params, *arguments)

    def run(self, program: Compiled, params: Tree, seed: Tree) -> EpisodeScores:
        params = hosts.local(params)
        played = in_background(lambda: self._play_all(program, params, seed))
        while not concurrent.futures.wait([played], POLL_SECONDS).done:
            self._pool.note_waiting(POLL_SECONDS)
        # Process 0 has the last word, as a task need not give every process the same episodes.
        return jax.tree.map(lambda x: x[0], hosts.all_gather_arrays(played.result()))

    def watch(
        self, program: Compiled, params: Tree, seed: int
    ) -> tuple[Camera | None, Iterator[Frame]]:
        env, camera = self.task.make_with_camera()
        pool = Pool(dataclasses.replace(self.task, make=lambda: env), 0, self.actors.timeout)
        episodes = HostEpisodes(pool.call, self.task.spec, self._blank)

        def scenes() -> Iterator[Frame]:
            with contextlib.closing(pool):
                for _ in self._steps(program, params, seed, episodes, count=1):
                    obs = jax.tree.map(lambda x: x[0], episodes.obs)
                    yield Frame(None, obs, float(episodes.score[0]))

        return camera, scenes()

    def transitions(self, params: Tree, seed: int) -> Iterator[Transitions]:
        program = self.lower(params).compile()
        episodes = HostEpisodes(self._pool.call, self.task.spec, self._blank)
        for slots, numbers, x in self._steps(program, params, seed, episodes, self.episodes):
            obs = jax.tree.map(operator.itemgetter(slots), episodes.obs)
            yield Transitions(
                numbers, obs, (x.action, x.reward, x.terminated, x.truncated) if x else ()
            )

    def close(self) -> None:
        self._pool.close()

    def _play_all(self, program: Compiled, params: Tree, seed: int) -> EpisodeScores:
        episodes = HostEpisodes(self._pool.call, self.task.spec, self._blank)
        scores = EpisodeScores(
            *(np.zeros(self.episodes, x) for x in (np.float32, np.int32, bool, np.int8))
        )
        for slots, numbers, step in self._steps(program, params, seed, episodes, self.episodes):
            if step:
                scores.returns[numbers] = episodes.score[slots]
                scores.lengths[numbers] = step.obs.step_count
                scores.unfinished[numbers] = ~(step.terminated | step.truncated)
                scores.successes[numbers] = step.success
        return scores

    def _steps(
        self, program: Compiled, params: Tree, seed: int, episodes: HostEpisodes, count: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray, Stepped | None]]:
        """After each reset and each step: the slots, their episodes' numbers, and the step."""
        params, floats = jax.device_put((params, self.player.traced_settings), self._device)
        numbers, live, started = np.zeros(SLOTS, np.uint32), np.zeros(SLOTS, bool), 0
        while live.any() or started < count:
            if len(free := np.flatnonzero(~live)[: count - started]):
                numbers[free], live[free] = started + np.arange(len(free)), True
                started += len(free)
                episodes.begin(free, [episode_seed(STREAM, seed, x) for x in numbers[free]])
                yield free, numbers[free], None
            slots = np.flatnonzero(live)
            action, memory = program(params, floats, np.uint32(seed), numbers.copy(), episodes.obs)
            step = episodes.step(slots, np.asarray(action), memory)
            live[slots] = ~(step.terminated | step.truncated) & (step.obs.step_count < self.cap)
            yield slots, numbers[slots], step

    def _act(
        self, params: Tree, floats: Mapping[str, Array], seed: Array, numbers: Array, obs: Tree
    ) -> tuple[Array, Tree]:
        player = self.player.with_traced_settings(floats)
        root = jax.random.fold_in(jax.random.PRNGKey(seed), STREAM)

        def act(number: Array, obs: Observation) -> tuple[Array, Tree]:
            key = jax.random.fold_in(jax.random.fold_in(root, number), obs.step_count)
            action, _ = player.act(params, obs, key, self.mode, None)
            return action, player.recall(params, obs, self.mode)

        return jax.vmap(act)(numbers, obs)
