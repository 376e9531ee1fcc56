"""The outer loop's rules, on a NumPy runtime: logging, saving, stopping, resuming and callbacks."""

import signal
from pathlib import Path

import orbax.checkpoint as ocp
import pytest
from etils import epath

from stoix_like.core.errors import TaskError
from stoix_like.experiment.callbacks.base import Callback
from stoix_like.storage import checkpoints
from stoix_like.storage.run_directory import RunDirectory
from tests.numpy_runtime import counting_run
from tests.support import (
    assert_same_bits,
    contents,
    cut_short,
    info,
    lines,
    saved_state,
    steps_saved,
    untimed_lines,
)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    run = tmp_path_factory.mktemp("whole") / "run"
    assert counting_run(f"run_dir={run}") == 0
    return run


def assert_like(whole):
    assert_same_bits(saved_state("run"), saved_state(whole))
    assert untimed_lines("run") == untimed_lines(whole)


def logged(name):
    return {line["step"]: line[name] for line in lines("run") if name in line}


def at(iteration, action):
    """For `before`: does something just before that iteration."""
    return lambda number: number == iteration and action()


def test_lines_come_when_due_and_average_the_iterations_that_learnt():
    assert counting_run("log.every_steps=100", "eval.every_steps=150", "total_steps=330") == 0
    assert list(logged("eval/return")) == [160, 320, 352]  # Each at the next whole iteration.
    assert logged("loss/iteration") == {128: 2, 160: 4, 224: 5.5, 320: 8, 352: 10}
    counts = saved_state("run")["params"]
    assert (info("run")["step"], counts["steps"], counts["updates"]) == (352, 352, 10)


def test_the_last_and_the_best_checkpoints_are_kept():
    returns = {64: 5.0, 128: 9.0, 192: 1.0, 256: 7.0, 320: 2.0}
    keep = ["checkpoint.keep_last=1", "checkpoint.keep_best=2"]
    assert counting_run(*keep, "eval.every_steps=64", returns=returns) == 0
    assert steps_saved("run") == [128, 256, 320]
    assert checkpoints.best_step(epath.Path("run/checkpoints"), epath.Path("no log")) == 128

    assert counting_run("total_steps=448", "eval.every_steps=64", returns={384: 8, 448: 0}) == 0
    assert steps_saved("run") == [128, 384, 448]  # A resume remembers the earlier returns.


def test_stop_at_return(whole, capsys):
    for _ in range(2):
        assert counting_run("stop_at_return=128") == 0
        assert (info("run")["status"], steps_saved("run")) == ("finished", [128])
    assert "Reached a return" in capsys.readouterr().out
    assert counting_run() == 0
    assert_like(whole)


def test_a_signal_between_two_lines_loses_nothing(whole):
    stop = at(5, lambda: signal.raise_signal(signal.SIGTERM))
    assert counting_run("checkpoint.every_steps=192", before=stop) == 143
    assert (info("run")["status"], steps_saved("run")[-1]) == ("interrupted", 192)
    assert counting_run() == 0
    assert_like(whole)


def test_a_second_writer_is_refused(capsys):
    assert counting_run("total_steps=32") == 0
    with RunDirectory.at("run").claimed():
        assert counting_run("total_steps=999") == 2
    assert "another process" in capsys.readouterr().err


def test_a_failed_background_save_fails_the_run(monkeypatch, capsys):
    def full_disk(*_, **__):
        raise OSError("No space left on device")

    assert counting_run("total_steps=256") == 0
    monkeypatch.setattr(ocp.CompositeCheckpointHandler, "finalize", full_disk)
    assert counting_run() == 1
    assert "No space left on device" in capsys.readouterr().err
    assert (info("run")["status"], steps_saved("run")) == ("failed", [128, 256])


def test_a_run_with_no_whole_checkpoint_is_not_started_again(capsys):
    assert counting_run("total_steps=256") == 0
    for step in steps_saved("run"):
        cut_short(Path(f"run/checkpoints/{step}"))
    before = contents(Path("run"))
    assert counting_run() == 1
    assert "Nothing was changed" in capsys.readouterr().err
    assert contents(Path("run")) == before


class Recorder(Callback):
    """Notes each event. Progress is noted only at evaluations, as the rest goes by the clock."""

    def __init__(self):
        self.events, self.lines = [], []

    def on_start(self, step):
        self.events.append(f"start {step}")

    def on_compiling(self):
        self.events.append("compiling")

    def on_metrics(self, line):
        self.lines.append(line)
        self.events.append(f"{'evaluation' if 'eval/return' in line else 'line'} {line['step']}")

    def on_progress(self, step, rate, score, evaluated):
        if evaluated:
            self.events.append(f"progress {step}, scoring {score:g}")

    def on_checkpoint(self, path):
        self.events.append(f"save {path}")

    def on_warning(self, text):
        self.events.append("warning")

    def on_stop(self):
        self.events.append("stop")

    def on_end(self, ending):
        self.events.append(f"end {ending.status} with {len(ending.lines)} lines")


def events(*words, status=0, **options):
    recorder = Recorder()
    assert counting_run(*words, callbacks=[recorder], **options) == status
    assert recorder.lines == lines("run")[len(lines("run")) - len(recorder.lines) :]
    return recorder.events


def test_callbacks_are_told_of_each_event_in_order():
    assert events("total_steps=192", returns={128: 7, 192: 3}) == [
        *("start 0", "compiling"),
        *("line 128", "evaluation 128", "save run/checkpoints/128", "progress 128, scoring 7"),
        *("line 192", "evaluation 192", "progress 192, scoring 3", "save run/checkpoints/192"),
        *("stop", "end finished with 4 lines"),
    ]
    assert events("total_steps=192") == ["end finished with 4 lines"]

    cut_short(Path("run/checkpoints/192"))
    assert events("total_steps=160") == [
        *("warning", "start 128", "compiling"),
        *("line 160", "evaluation 160", "save run/checkpoints/160", "progress 160, scoring 160"),
        *("stop", "end finished with 4 lines"),
    ]


def fail():
    raise TaskError("the wheel came off.")


@pytest.mark.parametrize(
    ("action", "status", "step", "ending"),
    [(fail, 1, 32, "failed"), (lambda: signal.raise_signal(signal.SIGINT), 130, 64, "interrupted")],
    ids=["failure", "signal"],
)
def test_callbacks_are_told_of_a_run_that_is_cut_short(action, status, step, ending):
    assert events(status=status, before=at(1, action)) == [
        *("start 0", "compiling", f"save run/checkpoints/{step}"),
        *("stop", f"end {ending} with 0 lines"),
    ]
