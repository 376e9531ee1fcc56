"""Costs that should not grow: with the replay, the length of a run, Brax's resets or the search.

python -m benchmarks.scaling
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax

from benchmarks.measure import save, train
from stoix_like.config.catalogue import make_task
from stoix_like.config.schema import EnvConfig
from stoix_like.core.records import Tree
from stoix_like.core.simulator import Simulator
from stoix_like.runtime import episodes

CARTPOLE = "env=gymnax/cartpole eval.every_steps=0"
LIGHT = f"{CARTPOLE} num_envs=256 system.updates=1"
PAPER = (
    f"{CARTPOLE} num_envs=1024 network.torso=[256,256] network=separate system.rollout_length=32"
)
PAPER += (
    " system.updates=128 system.batch_size=32 system.sequence_length=32 system.buffer_size=65536"
)
RUNS = {
    "replay of 1e4": ("mpo", f"{CARTPOLE} total_steps=1e5 system.buffer_size=1e4"),
    "replay of 1e6": ("mpo", f"{CARTPOLE} total_steps=1e5 system.buffer_size=1e6"),
    "warming the cache": ("mpo", f"{LIGHT} total_steps=1e5"),
    "1e5 steps": ("mpo", f"{LIGHT} total_steps=1e5"),
    "1e7 steps": ("mpo", f"{LIGHT} total_steps=1e7"),
    "SPO at the paper's size": ("spo", f"{PAPER} total_steps=1e5"),
}


def brax_resets(envs: int = 128, steps: int = 500) -> dict[str, float]:
    """Hopper under random actions, where nearly every step ends some episode."""
    simulator = make_task(EnvConfig("brax/hopper", {"backend": "spring"}))
    assert isinstance(simulator, Simulator)
    keys = jax.random.split(jax.random.PRNGKey(0), envs)
    actions = jax.random.uniform(keys[0], (steps, envs, *simulator.spec.actions.shape), minval=-1)
    start, _ = jax.jit(episodes.start, static_argnums=(0, 2))(simulator, keys[0], envs)

    def rollout(step: Callable, state: Tree) -> Callable[[], float]:
        program = jax.jit(lambda state: jax.lax.scan(step, state, actions)).lower(state).compile()

        def rate() -> float:
            began = time.perf_counter()
            jax.block_until_ready(program(state))
            return envs * steps / (time.perf_counter() - began)

        return rate

    bare = rollout(lambda s, a: jax.vmap(simulator.step)(s, a, keys), start.simulator_state)
    fresh = rollout(lambda s, a: episodes.step(simulator, s, a), start)
    rates = zip(*((bare(), fresh()) for _ in range(5)), strict=True)
    return dict(zip(("no_resets", "fresh_resets"), map(statistics.median, rates), strict=True))


def main() -> None:
    runs: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory() as cache:
        for name, (system, words) in RUNS.items():
            with tempfile.TemporaryDirectory() as run:
                lines, cost = train(system, run, cache, *words.split())
            rate = lines[0]["train/steps_per_s"]
            runs.append({"name": name, "settings": words, "steps_per_s": rate, **cost})
            print(runs[-1], flush=True)
    runs.append({"name": "Brax steps/s", **brax_resets()})
    print(runs[-1])
    save("scaling", runs)


if __name__ == "__main__":
    main()
