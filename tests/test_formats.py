"""Run directories and exports that were committed once, and that every release must open."""

import json

import jax
import numpy as np
import pytest
import yaml

import stoix_like
from stoix_like.config.catalogue import SYSTEMS, find_system
from tests.support import (
    FIXTURES,
    assert_same_bits,
    command,
    copy_of,
    edit,
    info,
    lines,
    saved_state,
    scores,
    tool_command,
    train,
    untimed_lines,
)

EXPECTED = json.loads((FIXTURES / "expected.json").read_text())


@pytest.mark.parametrize("name", [*SYSTEMS, "export"])
def test_it_acts_and_scores_as_when_it_was_written(name, capsys):
    actions = stoix_like.load_policy(FIXTURES / name)(EXPECTED[name]["observations"])
    np.testing.assert_allclose(actions, EXPECTED[name]["actions"], atol=1e-5)
    logged = lines(FIXTURES / ("mpo" if name == "export" else name))[-1]["eval/return"]
    assert scores(capsys, FIXTURES / name)["mean_return"] == pytest.approx(logged, rel=0.02)


@pytest.mark.parametrize("name", SYSTEMS)
def test_it_resumes(name, capsys):
    def gradient_steps(run):
        return saved_state(run)["opt_states"]["ac_opt_state"][1][0]["count"]

    run = copy_of(name)
    assert command(name, f"run_dir={run}", "total_steps=384") == 0
    assert "resuming at step 256" in (told := capsys.readouterr()).out
    assert not told.err
    assert (info(run)["status"], info(run)["step"]) == ("finished", 384)
    assert lines(run)[:-2] == lines(FIXTURES / name)
    assert gradient_steps(run) > gradient_steps(FIXTURES / name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["vmpo", "ppo"])
def test_an_on_policy_run_with_its_settings_resumes_exactly(name):
    """V-MPO has memory and a JAX task, and PPO has actors. The test above compiles for both."""
    settings = yaml.safe_load((FIXTURES / name / "config.yaml").read_text())
    for folder, steps in (("whole", 256), ("parts", 128), ("parts", 256)):
        changed = {"run_dir": folder, "total_steps": steps, "checkpoint": {"every_steps": 128}}
        train(find_system(name), settings | changed, devices=4)
    assert_same_bits(saved_state("parts"), saved_state("whole"))
    assert untimed_lines("parts") == untimed_lines("whole")
    moved = [saved_state("whole", step)["params"] for step in (128, 256)]
    assert not all(jax.tree.leaves(jax.tree.map(np.array_equal, *moved)))


@pytest.mark.parametrize(
    ("name", "file"),
    [("mpo", "run.json"), ("mpo", "checkpoints/256/progress/metadata"), ("export", "policy.json")],
)
def test_a_newer_format_is_refused_and_left_alone(name, file, capsys):
    folder = copy_of(name)
    edit(folder / file, '"format_version": 1', '"format_version": 2')
    assert tool_command("evaluate", folder) == 2
    assert "format_version 2, which is newer" in capsys.readouterr().err
    if name != "export":
        assert command(name, f"run_dir={folder}", "total_steps=384") == 2
        assert "Upgrade" in capsys.readouterr().err
        assert not (folder / "damaged").exists()
