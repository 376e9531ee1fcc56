"""A command deletes or overwrites only what it wrote, and can tell that it wrote."""

from pathlib import Path

import pytest

from stoix_like.report import figures, ownership
from tests.support import FIXTURES, contents, copy_of, edit, mpo_run, tool_command
from tests.test_report import made_up

RUN = FIXTURES / "mpo"


def mine(*names):
    for name in map(Path, names):
        name.parent.mkdir(parents=True, exist_ok=True)
        name.write_text("mine")


@pytest.mark.parametrize(
    ("words", "name"),
    [
        (["export", RUN, "out=out", "overwrite=true"], "out/params/weights.npy"),
        (["export", RUN, "out=out", "overwrite=true"], "out/policy.json"),
        (["export", RUN, "out=out", "overwrite=true"], "out/assets/norm_stats.json"),
        (["export", RUN, "out=out.onnx", "overwrite=true"], "out.onnx"),
        (["evaluate", RUN, "video=out.gif"], "out.gif"),
        (["record", RUN, "dataset=mine-v0", "overwrite=true"], "minari/mine-v0/data/metadata.json"),
        (["sweep", FIXTURES / "sweep.yaml", "run_dir=out"], "out/report/table.tex"),
    ],
)
def test_a_file_of_the_users_is_a_refusal(words, name, tmp_path):
    mine(name)
    before = contents(tmp_path)
    assert tool_command(*words) == 2
    assert contents(tmp_path) == before


def test_a_run_does_not_draw_over_a_picture_of_the_users():
    mine("out/learning_curve.png")
    assert mpo_run("env=gymnax/cartpole", "run_dir=out") == 2


@pytest.mark.parametrize("name", ["params/notes.txt", "policy.onnx"])
def test_an_export_is_replaced_unless_something_was_added_to_it(name):
    export = copy_of("export")
    assert tool_command("export", RUN, "out=export", "overwrite=true", "format=onnx") == 0
    assert tool_command("export", RUN, "out=export", "overwrite=true") == 0
    mine(export / name)
    assert tool_command("export", RUN, "out=export", "overwrite=true") == 2
    assert (export / name).read_text() == "mine"


@pytest.fixture
def report(monkeypatch):
    picture = figures.Picture(b"a picture that is long enough", b"Matplotlib")
    monkeypatch.setattr(figures, "draw", lambda x: {"profiles": picture} if x.systems[1:] else {})
    made_up("one", [1, 2]), made_up("other", [1, 3], system="ppo")
    return lambda *runs: tool_command("report", *runs, "out=paper")


@pytest.mark.parametrize("first_release", [False, True])
def test_a_report_renews_its_own_files_and_no_others(report, first_release, capsys):
    mine("paper/improvement.pdf", "paper/aggregates.png")
    assert report("one", "other") == 0
    if first_release:
        Path("paper", ownership.MANIFEST).unlink()
    assert report("one") == 0
    assert not list(Path("paper").glob("profiles.*"))
    assert "ppo" not in Path("paper/table.tex").read_text()
    assert {Path("paper", x).read_text() for x in ("improvement.pdf", "aggregates.png")} == {"mine"}

    edit("paper/table.tex", "Task", "Game")
    before = contents(Path("paper"))
    assert report("one", "other") == 2
    assert "has table.tex, which no report wrote" in capsys.readouterr().err
    assert contents(Path("paper")) == before


def test_a_report_is_refused_a_folder_with_the_users_table(report):
    mine("paper/table.tex")
    assert report("one") == 2
    assert contents(Path("paper")) == {Path("table.tex"): b"mine"}
