"""No console and no logger can stop a run, or hold it up."""

import signal
import threading
from pathlib import Path

import pytest
from tensorboardX.record_writer import RecordWriter

from stoix_like.experiment.callbacks import loggers
from tests.support import AS_A_USER, TINY, finish, info, launch, mpo_run, steps_saved, wait_for

MPO = ["-m", "systems.mpo", *TINY, "run_dir=run"]


def test_a_run_trains_on_without_its_console_and_saves_at_a_hangup():
    words = [*MPO, "total_steps=1e9", "anneal_steps=1e6", "eval.every_steps=3200"]
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under `nohup`.
    process = launch(*words)
    signal.signal(signal.SIGHUP, before)
    process.stdout.close()  # As `| head` does.
    wait_for(lambda: steps_saved("run"), process)
    process.send_signal(signal.SIGHUP)
    try:
        assert process.wait(60) == 128 + signal.SIGHUP
    finally:
        process.kill()
    assert process.stderr.read() == ""
    assert (info("run")["status"], info("run")["step"]) == ("interrupted", steps_saved("run")[-1])


@pytest.mark.slow
def test_a_run_finishes_with_its_standard_streams_closed():
    code = "import os, sys; os.closerange(0, 3); os.execv(x := sys.executable, [x, *sys.argv[1:]])"
    assert finish(launch("-c", code, *MPO))[0] == 0
    assert info("run")["status"] == "finished"


@pytest.mark.parametrize(("fault", "told"), [("fails", "No space"), ("hangs", "does not respond")])
def test_a_logger_that_fails_or_hangs_is_given_up_with_one_warning(
    fault, told, monkeypatch, capsys
):
    write, count, released = RecordWriter.write, iter(range(10**6)), threading.Event()

    def faulty(self, data):
        if next(count) == 5:
            if fault == "fails":
                raise OSError(28, "No space left on device")
            released.wait()
        write(self, data)

    monkeypatch.setattr(RecordWriter, "write", faulty)
    monkeypatch.setattr(loggers, "PATIENCE", 0.5)
    assert mpo_run(*TINY, "run_dir=run", "log.tensorboard=true") == 0
    released.set()
    (warning,) = capsys.readouterr().err.splitlines()
    assert warning.startswith("warning: log.tensorboard has stopped") and told in warning


def test_settings_with_accents_are_shown_in_an_ascii_locale_from_a_file_with_a_document_mark():
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/mine.yaml").write_text(
        "---\n# @package _global_\ntotal_steps: 77\nlog: {wandb_project: é}\n"
    )
    ascii_only = {"PYTHONIOENCODING": "ascii", **AS_A_USER}
    words = ["-m", "systems.ppo", "--config-dir", "conf", "experiment=mine", "--cfg", "job"]
    status, out, err = finish(launch(*words, env=ascii_only))
    assert (status, "total_steps: 77" in out, r"\xe9" in out) == (0, True, True), err
