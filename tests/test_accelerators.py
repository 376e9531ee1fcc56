"""What can be known of accelerators without one: the real compilers' verdicts, and bfloat16."""

import importlib.util
import math
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from stoix_like.config import catalogue, layers
from stoix_like.experiment import ahead_of_time, resolve
from stoix_like.platform import costs, placement
from stoix_like.platform.kernels import Schedule
from tests import support
from tests.support import TINY, finish, launch, mpo_command

needs_libtpu = pytest.mark.skipif(
    not importlib.util.find_spec("libtpu"), reason="needs the TPU compiler: pip install '.[tpu]'"
)
needs_cuda = pytest.mark.skipif(
    not importlib.util.find_spec("jax_plugins"),
    reason="needs the GPU compiler: pip install '.[cuda]'",
)


def compile_for(system, *words):
    """In a process of its own, which libtpu is loaded into."""
    env = {"TPU_SKIP_MDS_QUERY": "1", "XLA_FLAGS": ""}
    return finish(launch("-m", f"systems.{system}", *words, env=env), timeout=900)


def test_needs_are_told_and_a_misfit_fails_with_cpu_devices_as_the_chips(monkeypatch, capsys):
    monkeypatch.setattr(ahead_of_time, "target_of", lambda name: (jax.devices(), 1024))
    assert mpo_command(*TINY, "compile_for=v5e:2x2") == 1
    shown, told = capsys.readouterr()
    assert re.search(r"memory +[\d.]+ .B of 1.0 kB", shown)
    assert re.search(r"FLOPs +[1-9]", shown)
    assert "all-reduce" in shown
    assert "all-gather" not in shown
    assert "does not fit v5e:2x2" in told
    assert not list(Path().iterdir())


@needs_libtpu
def test_a_slice_is_compiled_for_and_nothing_is_written():
    status, shown, told = compile_for("mpo", *TINY, "compile_for=v5e:2x2")
    assert (status, told) == (0, "")
    assert "4 x TPU v5 lite" in shown
    assert re.search(r"memory +[\d.]+ .B of 17.2 GB", shown)
    assert re.search(r"FLOPs +[1-9]", shown)
    assert "all-reduce" in shown
    assert "all-gather" not in shown
    assert not list(Path().iterdir())


@needs_libtpu
@pytest.mark.slow
def test_a_misfit_is_told():
    status, _, told = compile_for(
        "mpo", "env=gymnax/breakout", "compile_for=v5e:2x2", "system.buffer_size=4e7"
    )
    assert status == 1
    assert "does not fit" in told
    assert "Traceback" not in told


@needs_libtpu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("system", "name"), [("mpo", "v4:2x2x1"), ("vmpo", "v6e:4x4"), ("spo", "v5e:2x4")]
)
def test_replay_and_environments_are_never_gathered(system, name):
    status, shown, _ = compile_for(system, "env=gymnax/cartpole", f"compile_for={name}")
    assert status == 0
    assert f"{math.prod(map(int, name.partition(':')[2].split('x')))} x TPU" in shown
    gathered = re.findall(r"all-gather, of up to ([\d.]+ \w+)", shown)
    (size,) = gathered  # V-MPO's advantages for all its minibatches, or each device's statistics.
    assert size == "131.1 kB" if system == "vmpo" else size.endswith(" bytes")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("v5e", "such as v5e:2x4"),
        ("v5:2x4", "Did you mean"),
        ("v4:0x2x2", "from 1"),
        ("v4:2x4", "3 sides"),
        ("h10", "Did you mean"),
        ("h100:2x4", "from 1 to 16 cards"),
    ],
)
def test_a_slice_that_does_not_exist_is_refused(name, cause, capsys):
    assert mpo_command(*TINY, f"compile_for={name}") == 2
    assert cause in capsys.readouterr().err


HLO = """
%reset (p: s32[]) -> s32[] {
  %p = s32[] parameter(0)
  ROOT %a = s32[] fusion(%p), kind=kLoop, calls=%fused
}

%keep (p: s32[]) -> s32[] {
  ROOT %p = s32[] parameter(0)
}

%step (p: (s32[], f32[2])) -> (s32[], f32[2]) {
  %b = (f32[2]{0}, /*index=1*/s8[4]{0}) custom-call(%p), custom_call_target="__cublas$gemm"
  %c = f32[2]{0} get-tuple-element(%b), index=0
  %d = ((f32[2]), f32[2]) fusion-start(%c), kind=kLoop, calls=%fused
  %e = f32[2]{0} fusion-done(%d)
  %f = s32[] conditional(%p, %p, %p), branch_computations={%keep, %reset}
  ROOT %g = (s32[], f32[2]) tuple(%f, %e)
}

ENTRY %main (p: s32[]) -> s32[] {
  %h = s32[] copy(%p)
  %i = s32[] while(%h), condition=%keep, body=%reset
  ROOT %j = s32[] while(%i), condition=%keep, body=%step, metadata={op_name="f/vmap(acting)/while"}\
, backend_config={"known_trip_count":{"n":"8"}}
}
"""


def test_kernels_and_round_trips_are_counted_through_loops_and_branches():
    schedule = Schedule(HLO)
    assert schedule.of_loop("acting") == (3, 1)
    assert schedule.of_program() == (1 + 1 + 8 * 3, 1 + 8)
    assert schedule.of_loop("updates") is None


@needs_cuda
@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "most_in_update", "most_in_step"),
    [
        ("mpo env=gymnax/pendulum compile_for=h100", 82, 25),
        ("vmpo env=gymnax/cartpole compile_for=h100", 68, 33),
        ("vmpo env=gymnax/cartpole compile_for=a100:4", 100, 33),
    ],
)
def test_a_gpu_launches_few_kernels_and_never_waits_for_the_host(
    words, most_in_update, most_in_step
):
    status, shown, told = compile_for(*words.split())
    assert status == 0, told
    update, step = re.search(r"(\d+) in an update, (\d+) in an acting step", shown).groups()
    assert 20 < int(update) <= most_in_update
    assert 10 < int(step) <= most_in_step
    assert re.search(r"round trips +0 ", shown)
    assert ("all-reduce" in shown) == (":4" in words)


@needs_cuda
@pytest.mark.slow
def test_the_continuous_preset_compiles_for_a_gpu():
    status, shown, told = compile_for("mpo", "env=brax/hopper", "compile_for=h100")
    assert status == 0, told
    assert re.search(r"round trips +1 ", shown)  # SOAP's new bases.


@pytest.mark.skipif(not needs_cuda.args[0], reason="the GPU compiler is installed")
def test_a_missing_gpu_compiler_is_named(capsys):
    assert mpo_command(*TINY, "compile_for=h100") == 2
    assert 'pip install ".[cuda]"' in capsys.readouterr().err


def test_flops_count_every_turn_of_a_loop_and_collectives_are_found():
    def turn(x, _):
        return jax.lax.cond(x[0, 0] > 0, lambda: x @ jnp.ones((5, 5)), lambda: x), None

    def program(x):
        return jax.lax.all_gather(jax.lax.scan(turn, x, length=7)[0], "data")

    traced = support.on_devices(program, 4, placement.SHARDED).trace(np.ones((12, 5), np.float32))
    assert costs.product_flops(traced.jaxpr.jaxpr) == 7 * 2 * 3 * 5 * 5
    assert costs.collectives(traced.lower().compile()) == [("all-gather", 1, 12 * 5 * 4)]


@pytest.mark.parametrize("env", ["gymnax/cartpole", "gymnax/breakout", "brax/ant", "gymnax/catch"])
@pytest.mark.parametrize("name", catalogue.SYSTEMS)
def test_every_system_has_larger_sizes_for_an_accelerator(name, env):
    system = catalogue.find_system(name)
    small, large = (
        layers.resolve_settings(system, {"env": env, "preset": x}) for x in ("cpu", "accelerator")
    )
    assert large.num_envs > small.num_envs
    longest = 1000 if env in ("brax/ant", "gymnax/breakout") else 500  # Steps of an evaluation.
    assert large.eval.every_steps / large.num_envs >= longest
    assert resolve._fit_sizes(large, 16) == (large, [])
    assert (
        layers.resolve_settings(system, {"env": env, "compile_for": "v4:2x2x1"}).preset
        == "accelerator"
    )


def test_bfloat16_computes_in_it_keeps_float32_state_and_learns():
    task = support.simulator("gymnax/cartpole")
    network = {"compute_dtype": "bfloat16", "layer_norm": True}
    trainer = support.Trainer(support.small("vmpo", task.spec, 16, network), task)
    assert re.search(
        r"dot_general.*xbf16>\) -> .*xbf16>", trainer.runtime.lower_advance().as_text()
    )
    state, metrics = trainer.run(60)
    assert {str(x.dtype) for x in jax.tree.leaves(state[:2])} == {"float32", "int32"}
    assert metrics["episode_return"][-20:].sum() / metrics["episodes"][-20:].sum() > 60
