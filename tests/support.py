"""Small agents and runs for the tests to share."""

import contextlib
import functools
import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from stoix_like.cli import tools
from stoix_like.cli import train as train_command
from stoix_like.cli.arguments import parse_options
from stoix_like.cli.exit import status_of
from stoix_like.config import catalogue
from stoix_like.config.schema import ActorsConfig, EnvConfig
from stoix_like.core.encoding import dummy_observation
from stoix_like.core.environment import HostTask
from stoix_like.core.settings import parse
from stoix_like.core.simulator import Simulator
from stoix_like.core.system import Mode, NetworkConfig, System
from stoix_like.experiment.build import build
from stoix_like.experiment.resolve import resolve
from stoix_like.experiment.run import run as run_experiment
from stoix_like.experiment.run import train as train_system
from stoix_like.platform import patches, placement
from stoix_like.runtime import factory
from stoix_like.runtime.base import MAX_ITERATIONS
from tests.sharing import shared_programs

ROOT = Path(__file__).parents[1]
REFERENCE_PATHS = (ROOT / "tests/data/reference_paths.txt").read_text().splitlines()
FIXTURES = ROOT / "tests/data/format_1"
AS_A_USER = {"JAX_NUM_CPU_DEVICES": "1", "XLA_FLAGS": ""}
KEY = np.array([0, 7], np.uint32)

# One shape for every command-line test, so that they share its compiled programs.
TINY = [
    "env=gymnax/cartpole",
    "num_envs=4",
    "network.torso=[8]",
    "network.critic_head=[]",
    "system.updates=2",
    "system.batch_size=8",
    "system.buffer_size=200",
    "system.warmup_steps=64",
    "system.anneal=true",
    "eval.episodes=5",
    "eval.every_steps=128",
    "total_steps=320",
]
# MPO's preset for continuous tasks, with every part but tiny.
TINY_CONTINUOUS = [
    "network.action_head=[8]",
    "network.critic_head=[8]",
    "system.num_atoms=11",
    "system.n_step=3",
    "system.updates=4",
    "system.batch_size=8",
    "system.buffer_size=200",
    "system.warmup_steps=32",
    "eval.episodes=2",
    "eval.max_steps=20",
    "total_steps=192",
]


def first_devices(count):
    if count > jax.device_count() and jax.default_backend() != "cpu":
        pytest.skip(f"It needs {count} devices.")
    return jax.devices()[:count]


def mesh(devices=1):
    return placement.make_mesh(first_devices(devices))


def on_devices(function, devices=1, inputs=placement.REPLICATED):
    """`function` as a learner on each device runs it. The result is the first device's."""
    return jax.jit(placement.on_each_device(function, mesh(devices), inputs, placement.REPLICATED))


def built(system, overrides, devices=None):
    return build(resolve(system, overrides, devices))


def train(system, overrides, devices=1, shared=True):
    """A whole run on the first few devices. Gives its folder."""
    with shared_programs() if shared else contextlib.nullcontext(), patches.for_a_run():
        return run_experiment(built(system, overrides, first_devices(devices))).path


def simulator(name, **kwargs):
    return catalogue.make_task(EnvConfig(name, kwargs))


SMALL = {
    "mpo": {"buffer_size": 2000, "warmup_steps": 64, "batch_size": 64, "updates": 8},
    "spo": {"buffer_size": 256, "warmup_steps": 64, "batch_size": 8, "updates": 8},
    "vmpo": {"rollout_length": 16, "minibatches": 2},
    "ppo": {"rollout_length": 16, "minibatches": 2},
}


def small(name, spec, num_envs=4, network=(), **settings):
    system = catalogue.find_system(name)
    widths = parse(NetworkConfig, {"torso": [32], "critic_head": [32], **dict(network)})
    return system(parse(system.Config, SMALL[name] | settings), widths, spec, num_envs)


small_mpo = functools.partial(small, "mpo")


def random_params(system, random):
    """Without statistics, so that outputs are values."""
    shapes = jax.eval_shape(system.init, KEY).params
    params = jax.tree.map(lambda x: 0.3 * random.normal(size=x.shape).astype(np.float32), shapes)
    return params._replace(observation_stats=None, value_stats=None)


def is_zero(tree):
    return not any(np.any(leaf) for leaf in jax.tree.leaves(tree))


IN_PROCESS = ActorsConfig(workers=0)


@dataclass
class Trainer:
    """A system on the runtime, without a run directory."""

    system: System
    simulator: Simulator | HostTask
    devices: int = 1
    actors: ActorsConfig = IN_PROCESS

    @functools.cached_property
    def runtime(self):
        actors = self.actors if isinstance(self.simulator, HostTask) else ActorsConfig()
        fields = {"system": self.system, "mesh": mesh(self.devices), "anneal_steps": 10_000}
        return factory.make_runtime(self.simulator, actors, jax.devices()[:1], **fields)

    @functools.cached_property
    def programs(self):
        return self.runtime.lower_init().compile(), self.runtime.lower_advance().compile()

    def run(self, iterations, seed=0, chunk=MAX_ITERATIONS, **floats):
        """The final state, and the last call's metrics. `floats` replace traced settings."""
        init, advance = self.programs
        changed = {name: np.float32(value) for name, value in floats.items()}
        runtime = self.runtime.with_hyperparams(floats=self.runtime.hyperparams.floats | changed)
        state, metrics = runtime.init(init, seed), None
        with runtime.running(state, 0, print):
            for first in range(0, iterations, chunk):
                state, metrics = runtime.advance(
                    advance, state, first, min(chunk, iterations - first)
                )
        return state, metrics

    def play(self, params, episodes=1):
        """The scores of greedy episodes."""
        evaluator = factory.make_evaluator(
            self.system, self.simulator, mesh(), episodes, Mode(greedy=True), None, self.actors
        )
        params = jax.device_put(jax.device_get(params), placement.replicated(mesh()))
        with contextlib.closing(evaluator):
            return evaluator.run(evaluator.lower(params).compile(), params, 0)


def observation(spec, view):
    return dummy_observation(spec)._replace(agent_view=np.array([view], np.float32))


def assert_same_bits(first, second):
    assert jax.tree.structure(first) == jax.tree.structure(second)
    for (path, a), b in zip(jax.tree.leaves_with_path(first), jax.tree.leaves(second), strict=True):
        np.testing.assert_array_equal(a, b, jax.tree_util.keystr(path), strict=True)


def command(name, *words):
    """The exit status of `python -m systems.NAME`, run in this process."""
    with shared_programs():
        return status_of(lambda: train_command.run(catalogue.find_system(name), words))


def run_status(name, *words):
    """As `command`, for KEY=VALUE words alone. It skips Hydra, which is half of a tiny run."""
    with shared_programs():
        return status_of(lambda: train_system(catalogue.find_system(name), parse_options(words)))


mpo_command = functools.partial(command, "mpo")
mpo_run = functools.partial(run_status, "mpo")


def scores(capsys, *words):
    capsys.readouterr()
    assert tool_command("evaluate", *words, "json=true") == 0
    return json.loads(capsys.readouterr().out)


def tool_command(*words):
    return status_of(lambda: tools.run([str(word) for word in words]))


def launch(*words, env=(), **options):
    """`python WORDS` in a process of its own."""
    paths = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": paths, **dict(env)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *words], env=environment, **pipes | options)


def finish(process, timeout=240):
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    return process.returncode, out, err


def wait_for(condition, process, timeout=240):
    deadline = time.monotonic() + timeout
    while not condition():
        if process.poll() is not None or time.monotonic() > deadline:
            process.kill()
            raise AssertionError(f"it never happened: {process.communicate()}")
        time.sleep(0.01)


def lines(run):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    texts = Path(run, "metrics.jsonl").read_text().splitlines()
    return [json.loads(text, parse_constant=refuse) for text in texts]


def untimed_lines(run):
    return [{k: v for k, v in line.items() if not k.endswith("_s")} for line in lines(run)]


def copy_of(fixture, name=None):
    """A committed run directory or export, in the test's own folder."""
    return shutil.copytree(FIXTURES / fixture, Path(name or fixture))


def edit(file, old, new):
    assert old in Path(file).read_text()
    Path(file).write_text(Path(file).read_text().replace(old, new))


def contents(folder):
    return {x.relative_to(folder): x.read_bytes() for x in folder.rglob("*") if x.is_file()}


def cut_short(checkpoint):
    for file, data in contents(checkpoint / "state").items():
        if file.parent.name == "d":
            (checkpoint / "state" / file).write_bytes(data[: len(data) // 2])


def is_alive(process_id):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(process_id)], capture_output=True).stdout
    return state.strip()[:1] not in (b"", b"Z")


def info(run):
    return json.loads(Path(run, "run.json").read_text())


def steps_saved(run):
    names = [path.name for path in Path(run).glob("checkpoints/*")]
    return sorted(int(name) for name in names if name.isdecimal())


def saved_paths(run):
    """The last checkpoint's entries, written as in tests/data/reference_paths.txt."""
    file = Path(run, "checkpoints", str(steps_saved(run)[-1]), "state/_METADATA")
    paths = []
    for entry in json.loads(file.read_text())["tree_metadata"].values():
        steps = entry["key_metadata"]
        for step in steps:  # Orbax marks an index with 1 and a name with 2.
            assert step["key_type"] == (1 if step["key"].isdigit() else 2)
        empty = entry["value_metadata"]["value_type"] == "None"
        paths.append("/".join(step["key"] for step in steps) + "  (empty)" * empty)
    return paths


def saved_state(run, step=None):
    """Read by plain Orbax, with no code of ours."""
    folder = Path(run, "checkpoints", str(step or steps_saved(run)[-1]), "state").absolute()
    with ocp.PyTreeCheckpointer() as reader:
        tree = reader.metadata(folder).item_metadata.tree
        as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), tree)
        return reader.restore(folder, restore_args=as_numpy)["learner_state"]
