"""Our side of a race for throughput. Run by `throughput` and `search`.

python -m benchmarks.contestant SYSTEM|product|bare|wrapped|search [KEY=VALUE ...]

With `cores=N` it keeps to that many cores, and has a device on each, or `devices=N` in all.
"""

import functools
import os
import sys
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.turns import compete, iterations_per_call
from stoix_like.cli.arguments import parse_options
from stoix_like.config import catalogue, layers
from stoix_like.core.simulator import Simulator, WorldModel
from stoix_like.core.system import Mode
from stoix_like.core.types import Tree
from stoix_like.experiment.build import build
from stoix_like.experiment.resolve import resolve
from stoix_like.platform import compilation, costs, cpu, patches
from stoix_like.policies import evaluation
from stoix_like.policies.request import PlayRequest
from stoix_like.runtime.anakin import episodes


def training(system: str, overrides: dict[str, Any]) -> None:
    """Environment steps, with the learning that goes with them and without evaluation."""
    overrides = {"compile_effort": "full"} | overrides
    experiment = build(resolve(catalogue.find_system(system), overrides, owns_process=True))
    runtime, traced = experiment.runtime, experiment.runtime.trace_advance()
    state = runtime.init(runtime.lower_init().compile(), experiment.seeds)
    advance = compilation.start(traced.lower(), options=runtime.options).result()
    for iteration in range(first := runtime.system.warmup_rollouts):
        state, _ = runtime.advance(advance, state, iteration, 1)
    steps = runtime.steps_per_iteration * len(experiment.members)
    count = iterations_per_call(steps, jax.default_backend())

    def work() -> float:
        nonlocal state, first
        state, _ = runtime.advance(advance, state, first, count)
        first += count
        return count * steps

    flops = costs.product_flops(traced.jaxpr.jaxpr) * runtime.mesh.size
    compete(work, flops_per_step=round(flops / steps))


def product(batch: int = 4096, width: int = 256, count: int = 200) -> None:
    """The FLOPs of a chain of bare matrix products."""
    x, key = jax.random.normal(jax.random.key(0), (batch, width)), jax.random.key(1)
    weights = jax.random.orthogonal(key, width)
    chain = jax.jit(lambda x, w: jax.lax.fori_loop(0, count, lambda _, x: x @ w, x, unroll=10))

    def work() -> float:
        chain(x, weights).block_until_ready()
        return 2 * batch * width * width * count

    compete(work)


def rollout(wrapped: bool, env: str, num_envs: int, length: int = 200) -> None:
    """Steps under random actions: of Brax alone, or with our resets, scores and time steps."""
    from brax import envs as brax_envs

    simulator = catalogue.make_task(layers.preset_env(env))
    assert isinstance(simulator, Simulator)
    brax = brax_envs.get_environment(env.partition("/")[2], backend=simulator.spec.backend)
    key, shape = jax.random.PRNGKey(0), (length, num_envs, brax.action_size)
    actions = jax.random.uniform(key, shape, minval=-1)

    def ours(state: Tree, action: Tree) -> Tree:
        state, timestep = episodes.step(simulator, state, action)
        return state, (timestep.observation.agent_view, timestep.reward)

    def theirs(state: Tree, action: Tree) -> Tree:
        with jax.default_matmul_precision(simulator.precision):
            state = jax.vmap(brax.step)(state, action)
        return state, (state.obs, state.reward)

    if wrapped:
        start = jax.jit(lambda: episodes.start(simulator, key, num_envs)[0])()
    else:
        start = jax.jit(jax.vmap(brax.reset))(jax.random.split(key, num_envs))
    play = jax.jit(lambda state, actions: jax.lax.scan(ours if wrapped else theirs, state, actions))
    compete(lambda: jnp.size(jax.block_until_ready(play(start, actions))[1][1]))


def searching(run: str, at_once: int, system: dict[str, Any], states: int = 64) -> None:
    """A trained run's decisions, `at_once` at a time, in states that its network has played to."""
    prepared = evaluation.prepare(run, PlayRequest(search=True, system=system), devices=1)
    simulator, key = catalogue.make_task(prepared.env), jax.random.PRNGKey(0)
    assert isinstance(simulator, Simulator)

    def act(mode: Mode, params: Tree, obs: Tree, state: Tree, key: Tree) -> Tree:
        return prepared.saved.player.act(params, obs, key, mode, WorldModel(simulator, state))[0]

    def situations(now: Tree) -> Tree:
        return now[1], now[0].simulator_state, now[0].env_state["key"]

    def play(_: Tree, now: Tree) -> Tree:
        bare = jax.vmap(functools.partial(act, Mode(), prepared.params))
        state, timestep = episodes.step(simulator, now[0], bare(*situations(now)))
        return state, timestep.observation

    @jax.jit
    def decide(params: Tree, asked: Tree) -> Tree:
        search = functools.partial(act, Mode(greedy=True, search=True), params)
        return jax.lax.map(lambda x: search(*x), asked, batch_size=at_once)

    @jax.jit
    def later() -> Tree:
        state, timestep = episodes.start(simulator, key, states)
        return jax.lax.fori_loop(0, 200, play, (state, timestep.observation))

    asked = situations(later())
    compete(lambda: len(decide(prepared.params, asked).block_until_ready()))


def main(what: str, *words: str) -> None:
    cpu.skip_absent_tpu()
    overrides = parse_options(words)
    if count := overrides.pop("cores", None):
        os.sched_setaffinity(0, cpu.cores()[:count])
        cpu.make_devices(overrides.pop("devices", count))
    if what == "product":
        product()
    elif what == "search":
        searching(**overrides)
    elif what in ("bare", "wrapped"):
        rollout(what == "wrapped", overrides["env"]["name"], overrides["num_envs"])
    else:
        training(what, overrides)


if __name__ == "__main__":
    with patches.for_a_run():
        main(*sys.argv[1:])
