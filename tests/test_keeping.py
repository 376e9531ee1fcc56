"""No run is lost: to damage, a full disk, a second writer or another number of devices."""

import resource
import shutil
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from etils import epath

from stoix_like.core.errors import RunError, UsageError
from stoix_like.storage import lock, trees
from systems.mpo import MPO
from tests.support import (
    TINY,
    assert_same_bits,
    contents,
    copy_of,
    cut_short,
    finish,
    info,
    launch,
    lines,
    mpo_command,
    mpo_run,
    saved_state,
    scores,
    steps_saved,
    tool_command,
    train,
    untimed_lines,
)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    run = tmp_path_factory.mktemp("whole") / "run"
    assert mpo_run(*TINY, f"run_dir={run}", "checkpoint.every_steps=64") == 0
    return run


@pytest.fixture
def copy(whole):
    return shutil.copytree(whole, Path("copy"))


def change_a_weight(checkpoint):
    """In the last place, in files that Orbax finds nothing wrong with."""
    state = saved_state(checkpoint.parents[1], int(checkpoint.name))
    layer = state["params"]["ac_params"]["params"]["shared_torso"]["Dense_0"]
    layer["kernel"] = np.nextafter(layer["kernel"], 9)
    shutil.rmtree(checkpoint / "state")
    trees.write(epath.Path(checkpoint / "state"), {"learner_state": state})


DAMAGE = {
    "a bit": change_a_weight,
    "cut short": cut_short,
    "no state": lambda checkpoint: shutil.rmtree(checkpoint / "state"),
    "no metadata": lambda checkpoint: (checkpoint / "state/_METADATA").write_text(""),
    "no progress": lambda checkpoint: (checkpoint / "progress/metadata").write_bytes(bytes(99)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_reader_passes_over_a_damaged_checkpoint_and_moves_nothing(copy, capsys, damage):
    DAMAGE[damage](copy / "checkpoints/320")
    before = contents(copy)
    assert tool_command("export", copy, "out=policy") == 0
    told = capsys.readouterr()
    assert "checkpoints/320" in told.err
    assert "at step 256" in told.out
    assert contents(copy) == before


def test_a_resume_sets_a_damaged_checkpoint_aside_and_uses_the_one_before(whole, copy, capsys):
    cut_short(copy / "checkpoints/320")
    damaged = contents(copy / "checkpoints/320")
    assert mpo_run(*TINY, "run_dir=copy") == 0
    assert "copy/damaged/320, and step 256 is used" in capsys.readouterr().err
    assert contents(copy / "damaged/320") == damaged
    assert_same_bits(saved_state(copy), saved_state(whole))
    assert untimed_lines(copy) == untimed_lines(whole)


def test_a_write_that_the_system_refuses_fails_the_run_and_spoils_nothing(whole, copy, capsys):
    before, limits = contents(copy / "checkpoints"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8000, limits[1]))  # Enough for all but a save.
    try:
        status = mpo_run(*TINY, "run_dir=copy", "total_steps=352")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, info(copy)["status"]) == (1, "failed")
    assert "a checkpoint could not be saved" in capsys.readouterr().err
    assert before.items() <= contents(copy / "checkpoints").items()
    assert steps_saved(copy) == steps_saved(whole)
    assert mpo_run(*TINY, "run_dir=copy", "total_steps=352") == 0
    assert steps_saved(copy)[-1] == 352


def test_a_checkpoint_without_replay_is_announced_and_refilled(whole, capsys):
    words = [*TINY, "checkpoint.replay=false", "checkpoint.refill_steps=96", "run_dir=run"]
    assert mpo_run(*words) == 0
    assert "leave out the replay" in capsys.readouterr().out
    assert "buffer_state" not in saved_state("run")
    assert_same_bits(saved_state("run")["params"], saved_state(whole)["params"])

    assert mpo_run(*words, "total_steps=448", "checkpoint.replay=true") == 0
    assert "96 steps refill it" in capsys.readouterr().err
    state = saved_state("run")
    assert state["opt_states"]["ac_opt_state"][1][0]["count"] == 18 + 2 * 2
    assert state["buffer_state"]["experience"]["reward"].sum() == 128


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2, 8])
def test_a_run_saved_on_four_devices_resumes_on(devices):
    words = [*TINY, "num_envs=8", "system.buffer_size=800", "total_steps=128", "run_dir=run"]
    assert mpo_run(*words) == 0
    before = saved_state("run")["buffer_state"]["experience"]["obs"]["agent_view"]
    if devices > len(jax.devices()):
        more = {"JAX_NUM_CPU_DEVICES": str(devices)}
        assert finish(launch("-m", "systems.mpo", *words, "total_steps=256", env=more))[0] == 0
    else:
        train(MPO, {"run_dir": "run", "total_steps": 256}, devices)
    assert (len(info("run")["devices"]), info("run")["step"]) == (devices, 256)
    after = saved_state("run")["buffer_state"]["experience"]["obs"]["agent_view"]
    np.testing.assert_array_equal(after[:, :16], before[:, :16])
    assert after[:, 16:32].all()


def test_init_from_takes_the_network_and_its_weights_and_nothing_else(whole, capsys):
    others = [x for x in TINY if not x.startswith("network.")]
    assert mpo_run(*others, f"init_from={whole}", "total_steps=32", "run_dir=run") == 0
    assert "The policy and critic of" in capsys.readouterr().out
    source, state = saved_state(whole)["params"], saved_state("run")
    for name in ("ac_params", "target_ac_params"):
        assert_same_bits(state["params"][name], source["ac_params"])
    assert state["opt_states"]["ac_opt_state"][1][0]["count"] == 0
    assert state["params"]["dual_params"]["log_alpha"] != source["dual_params"]["log_alpha"]
    assert str(whole.parent) not in Path("run/config.yaml").read_text()


@pytest.mark.parametrize(
    ("words", "told"),
    [
        (["network.torso=[9]"], "of shape (8, 2), where this run has (9, 2)"),
        (["env=gymnax/acrobot"], "shape (6,) and 3 discrete actions, but init_from=copy is for"),
        (["init_from=nowhere"], "nowhere does not exist"),
    ],
)
def test_init_from_refuses(copy, capsys, words, told):
    assert mpo_command(*TINY, "init_from=copy", *words, "run_dir=run") == 2
    assert told in capsys.readouterr().err
    assert not Path("run").exists()


def test_averaged_weights_are_evaluated_and_exported_and_change_no_training(whole, capsys):
    assert mpo_run(*TINY, "system.ema_decay=0.99", "run_dir=run") == 0
    params, plain = saved_state("run")["params"], saved_state(whole)["params"]
    leaves = [jax.tree.leaves(x) for x in (params["ema_ac_params"], params["ac_params"])]
    for average, online, alone in zip(*leaves, jax.tree.leaves(plain["ac_params"]), strict=True):
        np.testing.assert_allclose(online, alone, atol=1e-6)
        assert 0 < np.abs(average - online).max() < 1

    run = copy_of("mpo")
    averaged, online = scores(capsys, run), scores(capsys, run, "ema=false")
    assert (averaged["ema"], online["ema"]) == (True, False)
    logged = lines(run)[-1]["eval/return"]
    assert abs(averaged["mean_return"] - logged) < abs(online["mean_return"] - logged)
    assert tool_command("export", run, "out=policy") == 0
    assert scores(capsys, "policy")["returns"] == pytest.approx(averaged["returns"], rel=1e-4)


@pytest.fixture
def leased(monkeypatch):
    """A folder on a file system without locks."""
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.2)
    monkeypatch.setattr(lock, "_flock", lambda *_: False)
    return epath.Path(".")


def test_a_lease_keeps_out_a_second_writer_until_it_is_released(leased):
    with lock.held(leased), pytest.raises(UsageError, match="another process"), lock.held(leased):
        pass
    assert not (leased / ".lease").exists()


def test_the_lease_of_a_dead_machine_expires(leased):
    (leased / ".lease").write_text("elsewhere 1 0a 0")
    with lock.held(leased):
        assert "elsewhere" not in (leased / ".lease").read_text()


def test_a_writer_whose_lease_was_taken_over_finds_out(leased):
    with lock.held(leased) as confirm, pytest.raises(RunError, match="taken over"):
        for _ in range(600):
            (leased / ".lease").write_text("elsewhere 1 0a 0")
            time.sleep(0.05)
            confirm()
    assert "elsewhere" in (leased / ".lease").read_text()
