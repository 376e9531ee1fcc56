"""What only a real process shows: signals, imports, the compilation cache and the wheel."""

import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest

from stoix_like.cli.exit import status_of
from tests.support import (
    ROOT,
    TINY,
    assert_same_bits,
    finish,
    info,
    launch,
    mpo_run,
    saved_state,
    steps_saved,
    untimed_lines,
    wait_for,
)

MPO = ["-m", "systems.mpo"]


@pytest.mark.parametrize(("words", "status"), [(["--help"], 0), (["env=brax/ant", "sed=1"], 2)])
def test_help_and_a_misspelt_key_answer_before_a_suite_or_a_back_end_loads(words, status):
    code, _, err = finish(launch("-X", "importtime", *MPO, *words, env={"JAX_PLATFORMS": "none"}))
    assert code == status
    imported = {line.split("|")[-1].strip() for line in err.splitlines()}
    assert "hydra" in imported
    assert not imported & {"gymnax", "brax", "mujoco", "matplotlib", "orbax.checkpoint"}


def test_no_module_starts_a_back_end_when_imported():
    """The suites' adapters are left out: gymnax itself makes arrays as it is imported."""
    files = [file for top in ("stoix_like", "systems") for file in (ROOT / top).rglob("[a-z]*.py")]
    names = [".".join(file.relative_to(ROOT).with_suffix("").parts) for file in files]
    code, _, err = finish(launch("-c", f"import {', '.join(names)}", env={"JAX_PLATFORMS": "none"}))
    assert code == 0, err


def test_a_misspelt_system():
    code, _, err = finish(launch("-m", "systems.mppo", "env=gymnax/cartpole"))
    assert (code, err) == (2, "error: unknown system 'mppo'. Did you mean 'mpo' or 'ppo'?\n")


@pytest.mark.usefixtures("unrolled_threefry")
def test_signals_stop_a_run_that_new_processes_finish_as_if_unbroken():
    long = [*TINY, "total_steps=1e9", "eval.every_steps=3200", "anneal_steps=1e6", "run_dir=broken"]
    for number in (signal.SIGTERM, signal.SIGINT):
        process, before = launch(*MPO, *long), steps_saved("broken")
        while "steps/s" not in (line := process.stdout.readline()):
            assert line, process.stderr.read()
        process.send_signal(number)
        code, out, err = finish(process)
        assert (code, err, info("broken")["status"]) == (128 + number, "", "interrupted")
        assert info("broken")["step"] == steps_saved("broken")[-1] > max(before, default=0)
        assert "resume" in out

    end = f"total_steps={info('broken')['step'] + 100}"
    assert mpo_run(*long, end) == mpo_run(*long, end, "run_dir=whole") == 0
    assert_same_bits(saved_state("broken"), saved_state("whole"))
    assert untimed_lines("broken") == untimed_lines("whole")


def test_a_signal_during_compilation_does_not_wait_for_it():
    process = launch(*MPO, *TINY, "run_dir=run", env={"JAX_ENABLE_COMPILATION_CACHE": "false"})
    while "Compiling" not in (line := process.stdout.readline()):
        assert line, process.stderr.read()
    process.terminate()
    code, _, err = finish(process)
    assert (code, err, info("run")["status"], steps_saved("run")) == (143, "", "interrupted", [])
    assert "compile_seconds" not in info("run")


@pytest.mark.slow
def test_a_signal_during_an_endless_evaluation_saves_and_exits():
    words = ["env=probe/endless", "eval.max_steps=2e9", "eval.episodes=4000", "run_dir=run"]
    process = launch(*MPO, *TINY, *words)
    wait_for(lambda: Path("run/metrics.jsonl").is_file() and untimed_lines("run"), process)
    process.terminate()
    assert (finish(process)[0], steps_saved("run")) == (143, [128])


def test_another_seed_or_learning_rate_hits_the_cache_and_a_terminal_gets_a_bar():
    env = {"XDG_CACHE_HOME": str(Path("home").absolute()), "JAX_COMPILATION_CACHE_DIR": ""}
    assert finish(launch(*MPO, *TINY, env=env))[0] == 0
    cached = {file: file.stat().st_mtime_ns for file in Path("home/stoix-like").rglob("*-cache")}
    whole = {*Path("home/stoix-like/compiled/whole").iterdir()}
    assert (len(cached) >= 3, len(whole)) == (True, 6)  # Three programs, and a link to each.

    screen, terminal = pty.openpty()
    other = ["seed=9", "system.learning_rate=0.007", "system.initial_alpha=3", "total_steps=999"]
    process = launch(*MPO, *TINY, *other, env={**env, "TERM": "xterm"}, stdout=terminal)
    os.close(terminal)
    shown = b""
    with pytest.raises(OSError):  # The terminal closes with the process.
        while chunk := os.read(screen, 4096):
            shown += chunk
    assert finish(process)[0] == 0
    assert {f: f.stat().st_mtime_ns for f in Path("home/stoix-like").rglob("*-cache")} == cached
    assert {*Path("home/stoix-like/compiled/whole").iterdir()} == whole
    assert all(text in shown.decode() for text in ("━", "steps/s", "left", "Finished"))


def pip(*words):
    offline = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([sys.executable, "-m", "pip", words[0], *offline, *words[1:]], check=True)


@pytest.fixture
def project(in_scratch_folder):
    junk = shutil.ignore_patterns(".*", "runs", "wandb", "build", "*.egg-info", "__pycache__")
    return shutil.copytree(ROOT, Path("project").absolute(), ignore=junk)


def wheel_of(project):
    pip("wheel", str(project))
    (wheel,) = Path().glob("*.whl")
    return wheel


def test_the_wheel_holds_two_packages_with_the_suites_and_presets_inside(project):
    names = set(zipfile.ZipFile(wheel_of(project)).namelist())
    assert {x.split("/")[0] for x in names if "dist-info" not in x} == {"stoix_like", "systems"}
    inside = [*(project / "envs").rglob("*.py"), *(project / "configs").rglob("*.yaml")]
    assert inside
    assert {f"stoix_like/{x.relative_to(project)}" for x in inside} <= names


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_package_runs_beside_a_users_own_folders(source, project, tmp_path):
    if source == "wheel":
        pip("install", "--target=site", str(wheel_of(project)))
    else:
        git = ["git", "-C", "project", "-c", "user.name=test", "-c", "user.email=test@example.org"]
        for step in (["init"], ["add", "."], ["commit", "-m", "Test"]):
            subprocess.run([*git, *step], check=True, capture_output=True)
        pip("install", "--target=site", f"git+file://{tmp_path}/project")

    for name in ("envs/__init__.py", "configs/__init__.py", "systems/mine.py"):
        Path("work", name).parent.mkdir(parents=True)
        Path("work", name).write_text("import stoix_like; raise SystemExit(stoix_like.__file__)")
    where = {"cwd": "work", "env": {"PYTHONPATH": str(tmp_path / "site")}}
    assert finish(launch("-m", "systems.mine", **where))[2].startswith(str(tmp_path / "site"))
    code, _, err = finish(launch(*MPO, *TINY, "run_dir=run", **where))
    assert (code, err) == (0, "")
    code, out, _ = finish(
        launch(tmp_path / "site/bin/stoix-like", "evaluate", "run", "json=true", **where)
    )
    assert (code, json.loads(out)["mean_return"]) == (
        0,
        untimed_lines("work/run")[-1]["eval/return"],
    )


def test_a_signal_that_comes_during_garbage_collection_is_not_lost(capsys):
    class Garbage:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)

    assert status_of(lambda: (bool(Garbage()), time.sleep(20))) == 143
    assert not capsys.readouterr().err
