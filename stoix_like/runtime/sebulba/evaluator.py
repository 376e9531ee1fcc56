"""Scores a policy in environments that are not written in JAX."""

import contextlib
import dataclasses
import operator
from collections.abc import Iterator
from dataclasses import dataclass

import jax
import numpy as np
from jax import Array
from jax.stages import Compiled, Lowered

from stoix_like.config.schema import ActorsConfig
from stoix_like.core.environment import HostTask
from stoix_like.core.types import Observation, Tree
from stoix_like.platform import debugging, hosts
from stoix_like.platform.signals import in_background
from stoix_like.runtime.evaluator import STREAM, EpisodeScores, Evaluator, Frame, Transitions, Video
from stoix_like.runtime.population import Floats
from stoix_like.runtime.sebulba.episodes import HostEpisodes, Stepped, dummy_batch, episode_seed
from stoix_like.runtime.sebulba.pool import Pool, worker_count

SLOTS = 16  # Episodes that are played side by side. Fixed, as rounding depends on a batch's size.


@dataclass
class SebulbaEvaluator(Evaluator):
    """Plays episodes in environments of its own. It keeps them unless their number is limited."""

    task: HostTask
    actors: ActorsConfig

    def __post_init__(self) -> None:
        self._slots = min(SLOTS, self.episodes, self.task.max_instances or SLOTS)
        self._pool = self._new_pool()
        self._device = jax.sharding.SingleDeviceSharding(self.mesh.local_devices[0])
        self._blank = dummy_batch(self.task.spec, jax.eval_shape(self.player.blank_memory), SLOTS)

    def lower(self, abstract_params: Tree) -> Lowered:
        """The program that chooses one action for each of the `SLOTS` episodes."""
        params = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self._device), abstract_params
        )
        floats, numbers = self.player.traced_settings, np.zeros(SLOTS, np.uint32)
        inputs = (params, floats, np.uint32(0), numbers, self._blank)
        return debugging.traced(jax.jit(self._act), *inputs).lower()

    def run(self, program: Compiled, params: Tree, seed: Tree) -> EpisodeScores:
        """Plays the episodes in a thread, while this one watches for a task that hangs.

        All processes return process 0's scores, as a task need not give each the same episodes.
        """
        params = hosts.local(params)
        scores = self._pool.watch(in_background(lambda: self._play_all(program, params, seed)))
        if self.task.max_instances:
            self._pool.close(patient=True)
            self._pool = self._new_pool()
        return jax.tree.map(lambda x: x[0], hosts.all_gather_arrays(scores))

    def watch(self, program: Compiled, params: Tree, seed: int) -> Video:
        """Plays the first episode in this process, in an environment that can be drawn."""
        env, camera = self.task.make_with_camera()
        pool = Pool(dataclasses.replace(self.task, make=lambda: env), 0, self.actors.timeout)
        episodes = HostEpisodes(pool.call, self.task.spec, self._blank)

        def frames() -> Iterator[Frame]:
            with contextlib.closing(pool):
                for _ in self._steps(program, params, seed, episodes, count=1):
                    obs = jax.tree.map(lambda x: x[0], episodes.obs)
                    yield Frame(None, obs, float(episodes.score[0]))

        return camera, frames()

    def transitions(self, params: Tree, seed: int) -> Iterator[Transitions]:
        """Yields every reset and every step of the episodes."""
        program = self.lower(params).compile()
        episodes = HostEpisodes(self._pool.call, self.task.spec, self._blank)
        for slots, numbers, x in self._steps(program, params, seed, episodes, self.episodes):
            obs = jax.tree.map(operator.itemgetter(slots), episodes.obs)
            step = (x.action, x.reward, x.terminated, x.truncated) if x else ()
            yield Transitions(numbers, obs, step)

    def close(self) -> None:
        """Closes the environments and ends their worker processes."""
        self._pool.close()

    def _new_pool(self) -> Pool:
        workers = worker_count(self.task, self.actors, self._slots)
        return Pool(self.task, workers, self.actors.timeout)

    def _play_all(self, program: Compiled, params: Tree, seed: int) -> EpisodeScores:
        episodes = HostEpisodes(self._pool.call, self.task.spec, self._blank)
        dtypes = (np.float32, np.int32, bool, np.int8)
        scores = EpisodeScores(*(np.zeros(self.episodes, dtype) for dtype in dtypes))
        own = np.zeros((self.episodes, len(names := self.task.spec.metrics)), np.float32)
        for slots, numbers, step in self._steps(program, params, seed, episodes, self.episodes):
            if step:
                scores.returns[numbers] = episodes.score[slots]
                scores.lengths[numbers] = step.obs.step_count
                scores.unfinished[numbers] = ~(step.terminated | step.truncated)
                scores.successes[numbers] = step.success
                if (latest := episodes.metrics) is not None:
                    own[numbers] = latest[slots]
        return scores._replace(metrics=dict(zip(names, own.T, strict=True)))

    def _steps(
        self, program: Compiled, params: Tree, seed: int, episodes: HostEpisodes, count: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray, Stepped | None]]:
        """Plays `count` episodes, starting the next whenever a slot is free.

        It yields the slots that have just moved, their episodes' numbers, and the step, which is
        None after a reset.
        """
        params, floats = jax.device_put((params, self.player.traced_settings), self._device)
        numbers, live, started = np.zeros(SLOTS, np.uint32), np.zeros(SLOTS, bool), 0
        while live.any() or started < count:
            if len(free := np.flatnonzero(~live[: self._slots])[: count - started]):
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
        self, params: Tree, floats: Floats, seed: Array, numbers: Array, obs: Tree
    ) -> tuple[Array, Tree]:
        player = self.player.with_traced_settings(floats)
        root = jax.random.fold_in(jax.random.PRNGKey(seed), STREAM)

        def act(number: Array, obs: Observation) -> tuple[Array, Tree]:
            key = jax.random.fold_in(jax.random.fold_in(root, number), obs.step_count)
            action, _ = player.act(params, obs, key, self.mode, None)
            return action, player.recall(params, obs, self.mode)

        return jax.vmap(act)(numbers, obs)
