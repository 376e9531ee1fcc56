"""Every accelerator preset and shipped sweep fits a 16 GiB chip.

The GPU's compiler is too large a download for these tests, so `python -m benchmarks.compiled`
records its verdicts. Here they are held against the presets and sweeps as they are today.
"""

import jax
import pytest

from benchmarks import compiled, measure
from stoix_like.platform import costs

OUTDATED = "Run `python -m benchmarks.compiled` again."


def assert_fits(table, program):
    """The verdict must be on a learner state of today's size."""
    runs = measure.load(f"compiled_{table}")
    found = measure.matching(runs, system=program.system, env=program.env, members=program.members)
    assert len(found) == 1, OUTDATED
    assert found[0]["peak_mb"] * 1e6 <= compiled.CHIP_BYTES, program
    state = compiled.built(program, "h100", jax.devices()[:1]).runtime.abstract_state
    on_device = costs.size_in_bytes([x for x in jax.tree.leaves(state) if x.sharding])
    assert on_device / 1e6 == pytest.approx(found[0]["state_mb"], abs=1), OUTDATED


def presets():
    for program in compiled.of_presets():
        quick = (program.system, program.env) == ("mpo", "gymnax/acrobot")
        name = f"{program.system}-{program.env}"
        yield pytest.param(program, id=name, marks=() if quick else pytest.mark.slow)


@pytest.mark.parametrize("program", list(presets()))
def test_a_preset_fits(program):
    assert_fits("presets", program)


@pytest.mark.slow
def test_every_sweep_fits():
    programs = compiled.of_sweeps()
    assert len(programs) == len(measure.load("compiled_sweeps")), OUTDATED
    for program in programs:
        assert_fits("sweeps", program)


@pytest.mark.parametrize("table", ["presets", "sweeps"])
def test_no_recorded_program_is_too_large(table):
    peak = max(run["peak_mb"] for run in measure.load(f"compiled_{table}"))
    assert peak * 1e6 <= compiled.CHIP_BYTES
