"""The examples that go through a whole project: tuning, and a paper."""

import csv
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.sharing import shared_programs
from tests.support import AS_A_USER, ROOT, info

PAGE = (ROOT / "docs/paper.md").read_text()


def test_optuna_prunes_a_trial_and_its_run_stops(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["tuning.py", "3"])
    with shared_programs():
        names = runpy.run_path(str(ROOT / "examples/tuning.py"), run_name="__main__")
    pruned = [x.last_step for x in names["study"].trials if x.state.name == "PRUNED"]
    steps = sorted(info(x.parent)["step"] for x in Path("runs").rglob("run.json"))
    assert min(pruned) < 32_768
    assert steps == sorted([*pruned, *[32_768] * (3 - len(pruned))])
    assert f"pruned {len(pruned)} of 3" in capsys.readouterr().out


def test_the_page_shows_the_examples_sweep():
    assert (ROOT / "examples/paper/ablation.yaml").read_text() in PAGE


@pytest.mark.slow
def test_the_worked_example_ends_in_a_paper():
    shutil.copytree(ROOT / "examples/paper", ".", dirs_exist_ok=True)
    *commands, latex = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)[0].splitlines()
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = {**os.environ, **AS_A_USER, "PATH": path}
    for command in commands:
        subprocess.run(command, shell=True, env=env, check=True, timeout=900)
    scores = {}
    for row in csv.DictReader(Path("runs/ablation/report/scores.csv").read_text().splitlines()):
        scores.setdefault(row["system"], []).append(float(row["score"]))
        assert row["system"] == "Scripted pilot" or 0 <= float(row["eval/fuel"]) <= 60
    assert list(scores) == ["V-MPO", "V-MPO without curriculum", "Scripted pilot"]
    assert sum(scores["V-MPO"]) > 2 * sum(scores["V-MPO without curriculum"])
    if not shutil.which("pdflatex"):
        pytest.skip("pdflatex is not installed")
    log = subprocess.check_output(latex.split(), stdin=subprocess.DEVNULL, timeout=120)
    assert (b"Overfull" in log, Path("paper.pdf").exists()) == (False, True)
