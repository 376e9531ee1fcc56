"""What can be done with a trained policy: call it, export it, inspect it and film it."""

import json
import shutil
import sys
from pathlib import Path

import av
import jax
import numpy as np
import onnxruntime
import orbax.checkpoint as ocp
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageSequence

from stoix_like import UsageError, load_policy
from stoix_like.config.schema import EnvConfig
from stoix_like.core.settings import parse
from stoix_like.policies.readers import opening
from stoix_like.policies.request import Request
from stoix_like.storage import trees
from tests.support import FIXTURES, command, copy_of, edit, saved_state, scores, tool_command

EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
VIEWS = np.float32(EXPECTED["mpo"]["observations"])
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"

PROGRESS = "checkpoints/256/progress/metadata"


@pytest.fixture(scope="module")
def swing():
    return load_policy(FIXTURES / "mpo")


def test_a_policy_takes_one_observation_or_any_batch(swing):
    actions = swing(VIEWS)
    assert (actions.shape, actions.dtype) == ((16, 1), np.float32)
    assert_allclose(swing(VIEWS[3].tolist()), actions[3], atol=1e-6)
    assert_allclose(swing(VIEWS.reshape(2, 8, 3)), actions.reshape(2, 8, 1), atol=1e-6)
    assert_allclose(jax.jit(swing)(VIEWS), actions, atol=1e-6)
    with pytest.raises(UsageError, match=r"shape \(16, 2\), but the policy takes \(3,\)"):
        swing(VIEWS[:, :2])


def test_a_key_samples_in_the_tasks_own_units(swing):
    same = np.zeros((500, 3))
    first, again, other = (swing(same, jax.random.key(seed)) for seed in (0, 0, 1))
    assert_array_equal(first, again)
    assert (first != other).all()
    assert 1.5 < np.abs(first).max() <= 2


def test_a_mask_is_obeyed():
    policy, views = load_policy(FIXTURES / "spo"), EXPECTED["spo"]["observations"]
    legal = np.arange(16) % 2
    assert_array_equal(policy(views, action_mask=np.eye(2)[legal]), legal)


def test_an_export_is_the_policy_alone_and_can_be_moved(swing):
    run = copy_of("mpo")
    assert tool_command("export", run, "out=a/policy") == 0
    stats = saved_state(run)["params"]["observation_stats"]
    shutil.rmtree(run)
    moved = Path("a/policy").rename("new name")
    assert_allclose(load_policy(moved)(VIEWS), swing(VIEWS), atol=1e-6)
    assert {x.name for x in moved.iterdir()} == {"params", "assets", "policy.json"}
    weights = ocp.PyTreeCheckpointer().restore((moved / "params").absolute())
    assert set(weights["params"]) == {"shared_torso", "action_head"}
    written = json.loads((file := moved / "assets/norm_stats.json").read_text())
    assert_allclose(written["mean"], stats["mean"])
    assert_allclose(written["std"], np.sqrt(stats["variance"]), rtol=1e-3)

    file.write_text(json.dumps(written | {"mean": np.add(written["mean"], 1).tolist()}))
    assert_allclose(load_policy(moved)(VIEWS + 1), swing(VIEWS), atol=1e-5)


def test_an_export_overwrites_only_an_export_and_only_when_told(capsys):
    Path("notes").mkdir()
    Path("notes/mine.txt").touch()
    assert tool_command("export", FIXTURES / "mpo", "out=notes", "overwrite=true") == 2
    assert tool_command("export", FIXTURES / "spo", f"out={copy_of('export')}") == 2
    assert "overwrite=true" in capsys.readouterr().err
    assert tool_command("export", FIXTURES / "spo", "out=export", "overwrite=true") == 0
    assert load_policy("export").env == "gymnax/CartPole-v1"


@pytest.mark.parametrize("name", ["mpo", "spo", "ppo"])
def test_onnx_gives_the_same_actions(name):
    assert tool_command("export", FIXTURES / name, "out=policy", "format=onnx") == 0
    session = onnxruntime.InferenceSession("policy/policy.onnx")
    views = EXPECTED[name]["observations"]
    inputs = {"observation": np.float32(views)}
    if name == "ppo":
        inputs = {f"observation.{i}": np.int64(part) for i, part in enumerate(views)}
    assert_allclose(session.run(["action"], inputs)[0], EXPECTED[name]["actions"], atol=1e-5)


@pytest.mark.parametrize(
    ("module", "words", "extra"),
    [("onnx", ["export", "out=a.onnx"], "onnx"), ("av", ["evaluate", "video=a.mp4"], "video")],
)
def test_a_missing_extra_is_named_with_its_command(module, words, extra, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, module, None)
    assert tool_command(words[0], FIXTURES / "mpo", words[1]) == 2
    assert f'pip install ".[{extra}]"' in capsys.readouterr().err


def test_a_policy_is_opened_from_the_parameters_alone(monkeypatch):
    read, asked = trees.read, []
    monkeypatch.setattr(trees, "read", lambda *args: (asked.append(args[1]), read(*args))[1])
    alone = shutil.copytree(FIXTURES / "mpo/checkpoints/256", "copied out")
    assert load_policy(alone).step == 256
    assert [list(template["learner_state"]) for template in asked] == [["params"]]


def leaves(capsys, path):
    assert tool_command("inspect", path, "json=true") == 0
    return {leaf.pop("path"): leaf for leaf in json.loads(capsys.readouterr().out)["leaves"]}


def test_inspect_reads_runs_other_checkpoints_and_lone_metadata(capsys):
    ours = leaves(capsys, FIXTURES / "mpo")
    view = ours["learner_state/buffer_state/experience/obs/agent_view"]
    assert (view["shape"], view["dtype"], view["bytes"]) == ([4, 64, 3], "float32", 3072)
    lone = shutil.copy(FIXTURES / "mpo/checkpoints/256/state/_METADATA", ".")
    assert list(leaves(capsys, lone)) == list(leaves(capsys, ".")) == list(ours)

    with ocp.CheckpointManager(Path("other").absolute()) as manager:
        manager.save(7, args=ocp.args.StandardSave({"a": [np.zeros((2, 3), np.int8)], "b": 1.5}))
    found = leaves(capsys, "other")
    assert (list(found), found["a/0"]["bytes"]) == (["a/0", "b"], 6)
    assert tool_command("inspect", "other") == 0
    assert "a/0  int8" in capsys.readouterr().out


@pytest.mark.parametrize("pointers", ["*", "d/*"])
def test_git_lfs_pointers_are_recognised(pointers, capsys):
    run = copy_of("mpo")
    for file in filter(Path.is_file, (run / "checkpoints").rglob(pointers)):
        file.write_text(POINTER)
    assert tool_command("evaluate", run) == command("mpo", "run_dir=mpo", "total_steps=999") == 2
    assert capsys.readouterr().err.count("git lfs pull") == 2
    assert not (run / "damaged").exists()


@pytest.mark.parametrize(
    ("fixture", "file", "old", "new"),
    [
        ("mpo", PROGRESS, "gymnax/Pendulum-v1", "gymnasium/planted:Env-v0"),
        ("mpo", PROGRESS, "gymnax/Pendulum-v1", "python/planted:make"),
        ("mpo", PROGRESS, '"module": null', '"module": "planted:Torso"'),
        ("mpo", "config.yaml", "seed: 0", "seed: !!python/module:planted"),
        ("mpo", PROGRESS, '"system": "mpo"', '"system": "planted:S"'),
        ("export", "policy.json", '"module": null', '"module": "planted:Torso"'),
        ("export", "policy.json", "gymnax/Pendulum-v1", "python/planted:make"),
    ],
)
def test_no_module_that_a_file_names_is_imported(fixture, file, old, new, capsys, monkeypatch):
    Path("planted.py").write_text("open('imported', 'w').close(); raise ImportError('it ran')")
    monkeypatch.syspath_prepend(Path.cwd())
    edit(copy_of(fixture) / file, old, new)
    assert tool_command("evaluate", fixture) == 2 * (file != "config.yaml")
    if file == PROGRESS and "system" not in new:
        assert command("mpo", "run_dir=mpo", "total_steps=999") == 2
    assert not Path("imported").exists()
    if "!!" not in new:
        assert "allow=planted" in capsys.readouterr().err
        assert tool_command("evaluate", fixture, "allow=planted") == 2
        assert Path("imported").exists()


def test_a_gif_shows_the_episode_that_was_scored(capsys):
    result = scores(capsys, FIXTURES / "spo", "video=films/a.gif")
    with Image.open("films/a.gif") as film:
        frames = [np.asarray(frame.convert("L"))[40:] for frame in ImageSequence.Iterator(film)]
    assert len(frames) == result["lengths"][0] + 1
    assert (frames[0] != frames[-1]).any()


def test_an_mp4_of_a_gymnasium_task(capsys):
    result = scores(capsys, FIXTURES / "spo", "env=gymnasium/CartPole-v1", "video=a.mp4")
    with av.open("a.mp4") as film:
        frames = [frame.to_ndarray(format="gray")[40:] for frame in film.decode(video=0)]
    assert len(frames) == result["lengths"][0] + 1
    assert np.abs(np.int16(frames[0]) - frames[-1]).max() > 50


@pytest.mark.parametrize(("file", "told"), [("a.avi", ".gif, .mp4"), ("a.html", "only Brax")])
def test_a_video_that_cannot_be_made_is_refused(file, told, capsys):
    assert tool_command("evaluate", FIXTURES / "spo", f"video={file}") == 2
    assert told in capsys.readouterr().err


def test_the_simulators_precision_is_the_runs_unless_one_is_given():
    trained = EnvConfig("probe/counter", precision="default")
    for given, expected in (({}, "default"), ({"precision": "highest"}, "highest")):
        _, task = opening.task_maker(parse(Request, {"env": given}), "run")(trained)
        assert task.precision == expected
