"""A run that has been seen before is not traced again, and no other run gets its programs."""

import functools
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from stoix_like.cli.arguments import parse_options
from stoix_like.config.catalogue import SYSTEMS, find_system
from stoix_like.core.settings import float_settings
from stoix_like.experiment import programs, resolve
from stoix_like.platform import cpu, program_cache
from stoix_like.platform.program_cache import ProgramCache
from tests.support import TINY, built, finish, launch


def experiment(*words, system="mpo"):
    return built(find_system(system), parse_options(words))


class Traced:
    """A program that JAX's cache has never seen, and how often it has been traced."""

    def __init__(self):
        self.factor, self.count = int.from_bytes(os.urandom(2)) + 0.5, 0

    def __call__(self):
        self.count += 1
        return jax.jit(lambda x: {"y": jnp.sin(x) * self.factor}).lower(np.ones(3, np.float32))

    def run(self, sources="", folder="cache"):
        cache = ProgramCache(Path(folder), jax.devices()[:1], "", sources)
        result = cache.start("sine", self).result()(np.ones(3, np.float32))
        assert_allclose(result["y"], np.sin(1) * self.factor, rtol=1e-5)
        return self.count


@pytest.fixture
def traced():
    least = jax.config.values[name := "jax_persistent_cache_min_compile_time_secs"]
    jax.config.update(name, 0)
    yield Traced()
    jax.config.update(name, least)


def test_a_program_is_traced_once_for_each_state_of_its_sources(traced):
    assert [traced.run(sources) for sources in "aabba"] == [1, 1, 2, 2, 2]
    traced.factor += 1
    assert [traced.run(sources) for sources in "cc"] == [3, 3]


def test_programs_with_one_text_but_other_arguments_are_not_confused(traced):
    cases = [("a", {"a": 1.0, "b": 2.0}), ("b", {"a": 1.0, "b": 2.0}), ("b", {"b": 2.0})]
    for number, (used, floats) in enumerate(cases):
        program = jax.jit(lambda floats, used=used: traced.factor * floats[used])
        cache = ProgramCache(Path("cache"), jax.devices()[:1], "", str(number))
        compiled = cache.start("scale", functools.partial(program.lower, floats)).result()
        assert compiled(floats) == traced.factor * floats[used]


def test_a_stored_program_can_call_lapack_in_a_process_that_has_lowered_nothing():
    """Recurrent networks do, for their orthogonal weights."""
    script = """
import jax, numpy, pathlib
from stoix_like.platform.program_cache import ProgramCache
x = numpy.full((1, 1), 9, "float32")
cache = ProgramCache(pathlib.Path("cache"), jax.devices()[:1], "", "")
program = cache.start("root", lambda: print("traced") or jax.jit(jax.lax.linalg.cholesky).lower(x))
print(program.result()(x).item())
"""
    env = {
        "JAX_COMPILATION_CACHE_DIR": "jax_cache",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    for printed in ("traced\n3.0\n", "3.0\n"):
        assert finish(launch("-c", script, env=env))[:2] == (0, printed)


def test_a_damaged_or_unwritable_cache_costs_only_a_trace(traced):
    traced.run()
    for file in Path("cache").iterdir():
        file.write_bytes(file.read_bytes()[:-1])
    assert traced.run() == 2
    assert traced.run() == 3  # What JAX's cache gave could not be run if it were stored again.
    Path("file").touch()
    assert traced.run(folder="file") == 4


def test_the_cache_forgets_what_has_gone_unused_the_longest(traced, monkeypatch):
    traced.run()
    size = sum(file.stat().st_size for file in Path("cache").iterdir())
    monkeypatch.setattr(program_cache, "MAX_BYTES", 2.5 * size)
    Traced().run("unused")
    for file in Path("cache").iterdir():
        os.utime(file, (0, 0))
    traced.run()
    Traced().run("new")
    assert sum(file.stat().st_size for file in Path("cache").iterdir()) <= 2.5 * size
    assert traced.run() == 1


def test_a_short_run_is_compiled_with_less_effort_and_never_gets_another_efforts_program():
    short = ("env=gymnax/cartpole", "preset=cpu")
    low, full = (experiment(*short, *more, system="vmpo") for more in ([], ["total_steps=1e7"]))
    assert (low.runtime.options["xla_backend_optimization_level"], full.runtime.options) == (1, {})
    assert programs.compiler(low) != programs.compiler(full)

    program, cache = mock.Mock(wraps=jax.jit(abs).lower(-1)), ProgramCache(Path("c"), [], "", None)
    with mock.patch.object(program_cache, "_identity", return_value=""):
        assert cache.start("abs", lambda: program, False, low.runtime.options).result()(-1) == 1
    program.compile.assert_called_once_with(low.runtime.options)


def test_settings_and_edits_that_could_change_a_program_set_it_apart(monkeypatch):
    monkeypatch.setattr(programs, "_IMPORTED_AT_NS", time.time_ns() + programs.CLOCK_LAG_NS)
    compiled_in = "num_envs=8 network.activation=tanh env.kwargs.gravity=3 eval.episodes=6"
    compiled_in += " system.n_step=2 system.ema_decay=0.9 system.support=[0,1] num_seeds=3"
    others = [experiment(*TINY, word) for word in compiled_in.split()]
    left_out = "seed=4 total_steps=99 system.gamma=0.5 checkpoint.keep_last=1"
    same = experiment(*TINY, *left_out.split())
    assert programs.sources(same) == programs.sources(experiment(*TINY))
    assert len({programs.sources(x) for x in (same, *others)}) == 1 + len(others)

    monkeypatch.setitem(sys.modules, "edited", SimpleNamespace(__file__="edited.py"))
    before = programs.sources(same), programs.compiler(same)
    Path("edited.py").write_text("gravity = 3")
    monkeypatch.setenv("XLA_FLAGS", "")
    assert not {programs.sources(same), programs.compiler(same)} & {*before}
    assert programs.sources(same) is None  # What was loaded is no longer what the file holds.
    monkeypatch.setattr(programs, "_IMPORTED_AT_NS", time.time_ns() + 10**9)  # A later process.
    later, written = programs.sources(same), os.stat("edited.py")
    time.sleep(0.02)
    Path("edited.py").write_text("gravity = 4")
    os.utime("edited.py", ns=(written.st_atime_ns, written.st_mtime_ns))
    assert len({None, before[0], later, programs.sources(same)}) == 4


def test_only_our_own_command_on_our_own_code_skips_tracing(monkeypatch):
    assert not programs.is_predictable(experiment(*TINY))
    monkeypatch.setattr(sys.modules["__main__"], "__spec__", SimpleNamespace(name="systems.mpo"))
    assert programs.is_predictable(experiment(*TINY))
    for word in ("env=python/examples.jax_task:Homing", "network.module=flax.linen:LayerNorm"):
        assert not programs.is_predictable(experiment(*TINY, word))


@pytest.mark.parametrize(
    ("system", "env"),
    [
        pytest.param(x, env, marks=() if (x, env) == ("spo", "cartpole") else pytest.mark.slow)
        for x in SYSTEMS
        for env in ("cartpole", "pendulum")
    ],
)
def test_no_float_setting_is_compiled_in(system, env):
    """Nor is any setting of the outer loop. The cache and tests/sharing.py take this on trust."""
    first = experiment(f"env=gymnax/{env}", system=system)
    floats = float_settings(first.config.system)
    words = [f"system.{name}={0.9 * x + 0.01}" for name, x in floats.items()]
    words += ["eval.every_steps=7", "eval.max_steps=9", "log.every_steps=5", "anneal_steps=99"]
    words += ["checkpoint.every_steps=3", "checkpoint.replay=false", "stop_at_return=1"]
    second = experiment(f"env=gymnax/{env}", "seed=3", "total_steps=77", *words, system=system)

    def texts(run):
        runtime = run.runtime
        evaluate = run.evaluator.lower(runtime.abstract_state.params)
        return [x.as_text() for x in (runtime.lower_init(), runtime.lower_advance(), evaluate)]

    assert texts(first) == texts(second)


@pytest.mark.parametrize(
    ("words", "devices", "threads"),
    [
        ("env=gymnax/cartpole", 1, "1"),
        ("env=gymnax/cartpole num_seeds=6", 3, "1"),
        ("env=gymnax/breakout num_seeds=8", 4, None),
        ("env=gymnasium/CartPole-v1 num_seeds=4", None, None),
    ],
)
def test_cores_go_to_members_and_to_wide_networks(monkeypatch, words, devices, threads):
    made = []
    monkeypatch.setattr(cpu, "cores", lambda: [0, 1, 2, 3])
    monkeypatch.setattr(cpu, "make_devices", made.append)
    with mock.patch.dict(os.environ, clear=True):
        resolve.resolve(find_system("vmpo"), parse_options(words.split()), owns_process=True)
        assert (made, os.environ.get("PJRT_NPROC")) == ([devices] if devices else [], threads)
