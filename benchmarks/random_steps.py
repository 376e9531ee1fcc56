"""A game under random actions, in a race for throughput. Run by `games`.

python -m benchmarks.random_steps ENV bare|adapted

`bare` is the library's own environment, with no resets in JAX and Gymnasium's preprocessing on
Atari. `adapted` has our observations, metrics and resets, as a run does.
"""

import itertools
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks.turns import compete
from stoix_like.config import catalogue, layers
from stoix_like.config.schema import ActorsConfig
from stoix_like.core.environment import HostTask
from stoix_like.core.simulator import Simulator
from stoix_like.core.types import Tree
from stoix_like.platform import patches
from stoix_like.runtime.anakin import episodes
from stoix_like.runtime.sebulba.episodes import HostEpisodes, dummy_batch
from stoix_like.runtime.sebulba.pool import Pool

ENVS, LENGTH, HOST_ENVS = 64, 100, 8


def _library(env: str) -> tuple[Callable, Callable]:
    """Its reset and step, which give the state, and then the observation with the reward."""
    suite, _, name = env.partition("/")
    if suite == "jumanji":
        import jumanji

        task = jumanji.make(name)
        return task.reset, lambda state, action, key: task.step(state, action)
    from craftax.craftax_env import make_craftax_env_from_name

    game = make_craftax_env_from_name(name, auto_reset=False)

    def step(state: Tree, action: Tree, key: Tree) -> Tree:
        observation, state, reward, *_ = game.step_env(key, state, action, game.default_params)
        return state, (observation, reward)

    return lambda key: game.reset_env(key, game.default_params)[::-1], step


def in_jax(simulator: Simulator, adapted: bool) -> Callable[[], float]:
    """Both sides choose among the legal actions alike, and keep what they observe."""
    key, (reset, bare_step) = jax.random.PRNGKey(0), _library(simulator.spec.id)
    legal = np.ones((ENVS, vars(simulator.spec.actions)["size"]), bool)

    def step(carry: Tree, keys: Tree) -> Tree:
        state, mask = carry
        action = jax.random.categorical(keys[0], jax.numpy.log(mask))
        if adapted:
            state, after = episodes.step(simulator, state, action)
            return (state, after.observation.action_mask), (after.observation, after.reward)
        state, seen = jax.vmap(bare_step)(state, action, keys)
        return (state, getattr(state, "action_mask", mask)), seen

    def start() -> Tree:
        if adapted:
            return episodes.start(simulator, key, ENVS)[0], legal
        return jax.vmap(reset)(jax.random.split(key, ENVS))[0], legal

    play = jax.jit(lambda now, key: jax.lax.scan(step, now, jax.random.split(key, (LENGTH, ENVS))))
    now, calls = jax.jit(start)(), itertools.count()

    def work() -> float:
        nonlocal now
        now, _ = jax.block_until_ready(play(now, np.array([1, next(calls)], np.uint32)))
        return ENVS * LENGTH

    work()  # A library's first state may have other types than its later ones.
    return work


def on_host(task: HostTask, adapted: bool) -> Callable[[], float]:
    random, every = np.random.default_rng(0), np.arange(HOST_ENVS)
    pool = Pool(task, 0, ActorsConfig().timeout)
    batch = HostEpisodes(pool.call, task.spec, dummy_batch(task.spec, None, HOST_ENVS))
    games: list[Any] = [] if adapted else [vars(task.make())["env"] for _ in every]
    for game in games:
        game.reset(seed=0)
    if adapted:
        batch.begin(every, every.tolist())

    def work() -> float:
        actions = random.integers(vars(task.spec.actions)["size"], size=HOST_ENVS)
        for game, action in zip(games, actions, strict=False):
            if any(game.step(action)[2:4]):
                game.reset()
        if adapted:
            after = batch.step(every, actions, None)
            if len(ended := np.flatnonzero(after.terminated | after.truncated)):
                batch.begin(ended, random.integers(2**31, size=len(ended)).tolist())
        return HOST_ENVS

    return work


def main(env: str, how: str) -> None:
    task, adapted = catalogue.make_task(layers.preset_env(env)), how == "adapted"
    compete(on_host(task, adapted) if isinstance(task, HostTask) else in_jax(task, adapted))


if __name__ == "__main__":
    with patches.for_a_run():
        main(*sys.argv[1:])
