"""The checkpoint is the truth: whatever happens to a file, a resume is right or changes nothing."""

import json
import shutil
import tracemalloc
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from etils import epath

import stoix_like
from stoix_like import Optimiser, Params, SystemConfig
from stoix_like.runtime import base
from stoix_like.storage import checkpoints, metrics
from tests.support import (
    TINY,
    assert_same_bits,
    contents,
    copy_of,
    edit,
    lines,
    mpo_run,
    on_devices,
    saved_state,
    scores,
    steps_saved,
    untimed_lines,
)

LONG = [*TINY, "anneal_steps=320", "checkpoint.every_steps=64", "eval.every_steps=64"]
MORE = "total_steps=384"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A run of 320 steps, and one that went on to 384."""
    folder = tmp_path_factory.mktemp("runs")
    assert mpo_run(*LONG, f"run_dir={folder / 'short'}") == 0
    assert mpo_run(*LONG, MORE, f"run_dir={folder / 'long'}") == 0
    return folder / "short", folder / "long"


@pytest.fixture
def run(runs):
    return shutil.copytree(runs[0], Path("run"))


def damage_one(run, random):
    """Removes, cuts or alters a file. The few that are not Orbax's are drawn half of the time."""
    names = sorted(contents(run), key=lambda path: (len(path.parts), path.parent, path.name))
    texts = [x for x in names if x.suffix in (".json", ".jsonl", ".yaml") or x.name == "metadata"]
    file = run / random.choice(texts if random.random() < 0.5 else names)
    data, how = bytearray(file.read_bytes()), random.choice(["remove", "cut", "byte", "digit"])
    digits = [place for place, byte in enumerate(data) if chr(byte) in "0123456789"]
    if how == "remove" or not data:
        file.unlink()
        return file, "remove"
    if how == "cut":
        del data[random.integers(len(data)) :]
    elif how == "digit" and digits:
        data[random.choice(digits)] ^= 1
    else:
        data[random.integers(len(data))] ^= 1 << random.integers(8)
    file.write_bytes(data)
    return file, how


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(x, marks=pytest.mark.slow) for x in range(4, 200))]
)
def test_after_any_damage_a_resume_is_right_or_changes_nothing(runs, run, seed, capsys):
    file, how = damage_one(run, np.random.default_rng(seed))
    before, status = contents(run), mpo_run(MORE, "run_dir=run")
    told = capsys.readouterr().err
    assert "Traceback" not in told, (file, how, told)
    if status:
        assert told.startswith("error: ") and contents(run) == before, (file, how, told)
        return
    assert_same_bits(saved_state(run), saved_state(runs[1]))
    assert set(steps_saved(run)) | {int(x.name) for x in run.glob("damaged/[0-9]*")} >= set(
        steps_saved(runs[1])
    )
    assert untimed_lines(run) == untimed_lines(runs[1]) or "metrics.jsonl" in told, (file, how)


@pytest.mark.parametrize("source", ["now", "0.1.0"])
@pytest.mark.parametrize("change", ["activation", "cut"])
def test_the_checkpoints_settings_rule_and_a_difference_is_named(runs, source, change, capsys):
    run = shutil.copytree(runs[0], Path("run")) if source == "now" else copy_of("mpo")
    expected, text = scores(capsys, run)["returns"], (run / "config.yaml").read_text()
    old = "activation: " + text.partition("activation: ")[2].split()[0]
    changed = {"activation": text.replace(old, "activation: tanh"), "cut": text.partition(old)[0]}
    (run / "config.yaml").write_text(changed[change])
    result = scores(capsys, run)
    assert result["returns"] == expected
    assert "network.activation" in result["notes"][0]
    assert mpo_run(f"run_dir={run}", MORE) == 0
    assert "network.activation" in capsys.readouterr().err
    assert old in (run / "config.yaml").read_text()


def test_an_edit_cannot_prune_but_a_later_launch_is_remembered(run, capsys):
    edit(run / "config.yaml", "keep_last: 2", "keep_last: 1")
    before = steps_saved(run)
    assert mpo_run("run_dir=run") == 0
    assert "checkpoint.keep_last=1 for 2" in capsys.readouterr().err
    assert steps_saved(run) == before
    assert mpo_run("run_dir=run", MORE) == 0
    shutil.rmtree(run / "checkpoints/384")  # As if it had been killed before that save.
    assert mpo_run("run_dir=run") == 0
    assert steps_saved(run)[-1] == 384
    assert "run.json has step 384, but the newest checkpoint has 320" in capsys.readouterr().err


@pytest.mark.parametrize("source", ["now", "0.1.0"])
@pytest.mark.parametrize("loss", ["folder", "contents", "disk"])
def test_a_run_without_its_checkpoints_is_not_started_again(runs, source, loss, capsys):
    run = shutil.copytree(runs[0], Path("run")) if source == "now" else copy_of("mpo")
    shutil.rmtree(run / "checkpoints")
    if loss == "contents":
        (run / "checkpoints").mkdir()
    elif loss == "disk":
        (run / "checkpoints").symlink_to("/not/mounted")
    if source == "now":
        edit(run / "run.json", '"finished"', '"running"')  # As after a kill.
    before = contents(run)
    assert mpo_run(f"run_dir={run}") == 2
    assert "Nothing was changed" in capsys.readouterr().err
    assert contents(run) == before


@pytest.mark.parametrize("kept", [0, 3])
def test_the_best_is_known_without_the_log_and_the_hole_is_told(run, kept, capsys):
    assert mpo_run("run_dir=run", "checkpoint.keep_best=2", "checkpoint.keep_last=1", MORE) == 0
    before, best = steps_saved(run), scores(capsys, run, "checkpoint=best")["step"]
    texts = (run / "metrics.jsonl").read_text().splitlines(keepends=True)
    (run / "metrics.jsonl").write_text("".join(texts[:kept]))
    assert scores(capsys, run, "checkpoint=best")["step"] == best
    assert mpo_run("run_dir=run") == 0
    assert f"lacks {len(texts) - kept} of its {len(texts)} lines" in capsys.readouterr().err
    assert steps_saved(run) == before != [384]
    assert lines(run)[-1]["eval/return"] == json.loads(texts[-1])["eval/return"]


def test_a_checkpoint_of_the_first_release_whose_score_is_lost_is_kept_for_good(capsys):
    run = copy_of("mpo")
    (run / "metrics.jsonl").unlink()
    for total in (384, 448):
        words = ["checkpoint.keep_best=0", "checkpoint.keep_last=1", "eval.every_steps=0"]
        assert mpo_run("run_dir=mpo", f"total_steps={total}", *words) == 0
        assert steps_saved(run) == [256, total]
    assert capsys.readouterr().err.count("lacks some of its lines") == 1


@pytest.mark.parametrize(
    ("old", "new"),
    [('"step": 256', '"step": 356'), ('"tallies"', '"tullies"'), ('"sums"', '"suns"')],
)
def test_damage_to_the_first_releases_progress_is_noticed(old, new, capsys):
    edit(copy_of("mpo") / "checkpoints/256/progress/metadata", old, new)
    assert mpo_run("run_dir=mpo", MORE) == 1
    assert "256 cannot be read: its progress" in capsys.readouterr().err


def test_a_restore_leaves_out_no_array_and_converts_none(run):
    params = saved_state(run)["params"]
    checkpoint = epath.Path(run / "checkpoints/320")
    fewer = {key: x for key, x in params.items() if key != "value_stats"}
    with pytest.raises(stoix_like.UsageError, match="at params/value_stats/batches, where nothing"):
        checkpoints.restore(checkpoint, {"params": fewer})
    with pytest.raises(stoix_like.UsageError, match=r"has float32\[2\] at .*, where float16\[2\]"):
        checkpoints.restore(checkpoint, {"params": jax.tree.map(np.float16, params)})


def test_a_resume_in_64_bits_is_refused_by_that_name(run, capsys):
    before = contents(run)
    jax.config.update("jax_enable_x64", True)
    try:
        assert mpo_run("run_dir=run", MORE) == 2
    finally:
        jax.config.update("jax_enable_x64", False)
    assert "run with JAX_ENABLE_X64=0" in capsys.readouterr().err
    assert contents(run) == before


def test_what_the_user_put_among_the_checkpoints_is_not_pruned(run):
    own = ["checkpoints/320/notes.txt", "checkpoints/ideas.discarded/a", "checkpoints/7/mine.txt"]
    for name in own:
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).write_text("mine")
    assert mpo_run("run_dir=run", MORE, "checkpoint.keep_last=1", "checkpoint.keep_best=0") == 0
    assert all((run / name).read_text() == "mine" for name in own)
    assert steps_saved(run) == [7, 320, 384]


def test_a_lower_total_finishes_a_killed_run_for_reports_too(run, capsys):
    assert mpo_run("run_dir=run", MORE) == 0
    shutil.rmtree(run / "checkpoints/384")
    assert mpo_run("run_dir=run", "total_steps=320") == 0
    assert "total_steps: 320" in (run / "config.yaml").read_text()


def test_a_run_goes_on_past_the_iterations_that_a_program_can_count(runs, monkeypatch):
    monkeypatch.setattr(base, "ERA", 3)
    monkeypatch.setattr("stoix_like.experiment.loop.ERA", 3)
    assert mpo_run(*LONG, "run_dir=run") == 0
    assert_same_bits(saved_state("run"), saved_state(runs[0]))


def test_a_long_log_is_sampled_in_bounded_memory_with_its_ends_and_extremes():
    def peak(count):
        log = ({"step": x, "eval/return": float(x == 7777) - (x == 999)} for x in range(count))
        metrics.MetricsWriter(epath.Path("log"), log)
        tracemalloc.start()
        chosen = metrics.sample(metrics.iter_lines(epath.Path("log")))
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert {0, 999, 7777, count - 1} <= {line["step"] for line in chosen}
        return most

    assert peak(40_000) < 1.2 * peak(10_000)


def test_a_long_log_is_read_only_when_it_is_asked_for(run, monkeypatch):
    monkeypatch.setattr("stoix_like.api.MAX_EAGER_BYTES", 0)
    result = stoix_like.train("mpo", run_dir=run)
    assert "metrics" not in vars(result)
    assert result.metrics == lines(run)


def test_the_count_of_gradient_steps_never_sticks():
    params = Params({"w": np.ones(1, np.float32)}, None, None, None, None)
    optimiser = Optimiser(SystemConfig())
    states = optax.tree.set(optimiser.init(params), count=np.int32(2**31 - 2))
    step = on_devices(lambda *x: optimiser.step(lambda w, _: (w["w"].sum(), {}), *x)[:2])
    counts = []
    for _ in range(3):
        params, states = step(params, states)
        counts.append(int(states.gradient_steps))
    assert np.diff(counts).tolist() == [1, 1]


def test_the_summary_counts_the_episodes_that_hit_the_cap(capsys):
    assert mpo_run(*LONG, "eval.max_steps=3", "total_steps=64", "run_dir=run") == 0
    assert "5 of those episodes hit the cap of 3 steps" in capsys.readouterr().out
