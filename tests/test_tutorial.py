"""The tutorial's code and commands, and the adapter of "Adding a suite", run as written."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import jax
import pytest
import yaml

from stoix_like.config import catalogue, layers
from tests.support import AS_A_USER, KEY, ROOT, command, finish, launch, simulator, tool_command

TUTORIAL = (ROOT / "docs/tutorial.md").read_text()
TINY = [
    "num_envs=4",
    "actors.workers=0",
    "network.torso=[8]",
    "network.critic_head=[8]",
    "system.updates=2",
    "system.batch_size=8",
    "system.buffer_size=200",
    "system.warmup_steps=32",
    "eval.episodes=4",
]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


def follow_the_tutorial(run):
    """Saves its files and gives each command to `run`. Returns what was printed, by command."""
    for source in blocks(TUTORIAL, "python"):
        Path(source.split()[1]).write_text(source)
    session = "".join(blocks(TUTORIAL, "console"))
    steps = re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", session, re.MULTILINE)
    printed = {line: run(shlex.split(line)) for line, _ in steps}
    assert len(printed) == 8
    for line, shown in steps:
        assert labels(shown) <= labels(printed[line]), line
    assert "(resuming at step" in printed[steps[3][0]]
    assert printed["python drive.py"].startswith(printed["python drive_onnx.py"])
    return printed


def labels(output):
    """The first word of each line, and the names of metrics. Numbers vary between machines."""
    return set(re.findall(r'^ *[a-zA-Z][\w.]*|"[\w/]+"', output, re.MULTILINE))


@pytest.mark.slow
def test_the_tutorial_runs_at_a_tiny_size(capsys, monkeypatch, request):
    monkeypatch.syspath_prepend(Path.cwd())
    request.addfinalizer(lambda: sys.modules.pop("parking", None))

    def run(words):
        match words:
            case ["python", "-m", "systems.mpo", *keys, total]:
                steps = int(total.removeprefix("total_steps=")) // 100
                assert command("mpo", *keys, *TINY, f"total_steps={steps}") == 0
            case ["stoix-like", *keys]:
                assert tool_command(*keys) == 0
            case ["python", script]:
                runpy.run_path(script)
            case _:
                return subprocess.check_output(words, text=True)
        # Only a command of its own is told which command to run next.
        return capsys.readouterr().out + "  next" * ("systems.mpo" in words)

    follow_the_tutorial(run)


@pytest.mark.slow
def test_the_tutorials_car_learns_to_park():
    def run(words):
        match words:
            case ["python", *rest]:
                pass
            case ["stoix-like", *keys]:
                rest = ["-m", "stoix_like", *keys]
            case _:
                return subprocess.check_output(words, text=True)
        status, out, err = finish(launch(*rest, env=AS_A_USER))
        assert status == 0, err
        return out

    printed = "".join(follow_the_tutorial(run).values())
    assert float(re.search(r"success +([\d.]+)%", printed)[1]) >= 90
    assert "parked: True" in printed


def test_the_worked_adapter_is_a_suite(monkeypatch):
    page = (ROOT / "docs/add-a-suite.md").read_text()
    source, row = blocks(page, "python")
    (suite,) = eval(f"{{{row}}}", vars(catalogue.registry).copy()).values()
    adapter = ModuleType(suite.module)
    adapter.__package__ = suite.module.rpartition(".")[0]
    exec(source, vars(adapter))
    monkeypatch.setitem(sys.modules, suite.module, adapter)
    monkeypatch.setitem(catalogue.SUITES, "toy", suite)

    task = simulator("toy/short", time_limit=4)
    step = jax.jit(task.step)
    for action, arrives in [(1, True), (0, False)]:
        state, _ = task.reset(KEY)
        for _ in range(4):
            state, end = step(state, action, KEY)
        assert (end.reward, end.terminated, end.truncated) == (arrives, arrives, not arrives)
    (preset,) = yaml.safe_load(*blocks(page, "yaml"))
    layers.parse_run(catalogue.find_system("ppo"), preset["settings"])
