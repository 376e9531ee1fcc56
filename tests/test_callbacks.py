"""A user's callbacks, and the ways in which a run ends early or is made longer."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest

import stoix_like
from stoix_like.cli.arguments import parse_options
from stoix_like.core.errors import UsageError
from stoix_like.experiment import loop
from tests import support
from tests.numpy_runtime import counting_run
from tests.sharing import shared_programs
from tests.support import TINY, info, lines, saved_state, steps_saved, untimed_lines


def train(*words, callbacks=(), system="mpo"):
    with shared_programs():
        settings = parse_options([*TINY, "run_dir=run", *words])
        return stoix_like.train(system, callbacks=callbacks, **settings)


class Watcher(stoix_like.Callback):
    def __init__(self, stop=lambda line: False):
        self.lines, self.policies, self.saved, self.ended, self.stop = [], [], [], [], stop

    def on_metrics(self, line):
        self.lines.append(dict(line))
        line.clear()  # It is a copy.

    def on_evaluation(self, line, policy):
        self.policies.append((line, policy))
        return self.stop(line)

    def on_checkpoint(self, path):
        self.saved.append(stoix_like.load_state(path)["params"])

    def on_end(self, run):
        self.ended.append(run)


OBSERVATION = np.float32([0.1, -0.2, 0.05, 0.3])


def test_a_callback_sees_every_event_and_changes_nothing():
    watcher = Watcher()
    run = train("checkpoint.every_steps=128", "checkpoint.keep_last=9", callbacks=[watcher])
    assert watcher.lines == run.metrics
    assert watcher.ended == [run]
    assert [policy.step for _, policy in watcher.policies] == steps_saved("run") == [128, 256, 320]
    for step, params, (_, policy) in zip(
        [128, 256, 320], watcher.saved, watcher.policies, strict=True
    ):
        support.assert_same_bits(params, saved_state("run", step)["params"])
        loaded = stoix_like.load_policy("run", checkpoint=step)
        np.testing.assert_array_equal(policy.q_values(OBSERVATION), loaded.q_values(OBSERVATION))
    train("run_dir=plain")
    support.assert_same_bits(saved_state("run"), saved_state("plain"))


def test_a_callback_stops_a_run_for_as_long_as_it_wants_to():
    def stopping():
        return [Watcher(lambda line: line["step"] >= 256)]

    assert train(callbacks=stopping()).step == 256
    assert info("run")["status"] == "finished"
    assert train(callbacks=stopping()).step == 256
    assert train(callbacks=[Watcher()]).step == 320
    train("run_dir=plain")
    assert untimed_lines("run") == untimed_lines("plain")


@pytest.mark.parametrize(("event", "step"), [("on_metrics", 128), ("on_checkpoint", None)])
@pytest.mark.parametrize("kind", [KeyError, SystemExit])
def test_an_exception_in_a_callback_saves_the_run_first(event, step, kind):
    def fail(*_):
        raise kind("mine")

    with pytest.raises(kind, match="mine"):
        train("checkpoint.keep_best=0", callbacks=[type("Failing", (), {event: fail})()])
    assert steps_saved("run") == [step or 320]
    assert info("run")["status"] == "failed"
    train()
    train("run_dir=plain")
    assert untimed_lines("run") == untimed_lines("plain")


@pytest.mark.parametrize(
    ("callback", "words"),
    [
        (Watcher, r"give Watcher\(\)"),
        (print, "is no callback"),
        (type("Typo", (), {"on_evaluate": print})(), "Did you mean 'on_evaluation'"),
    ],
)
def test_what_is_no_callback_is_refused(callback, words):
    with pytest.raises(UsageError, match=words):
        train(callbacks=[callback])
    assert not Path("run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("env", ["gymnax/cartpole", "gymnasium/CartPole-v1"])
def test_in_a_population_each_member_is_seen(env):
    watcher = Watcher(lambda line: line["step"] >= 128 * (1 + line["member"]))
    train(f"env={env}", "num_seeds=2", callbacks=[watcher])
    seen = {(line["member"], line["step"]): policy for line, policy in watcher.policies}
    assert set(seen) - {(0, 256)} == {(0, 128), (1, 128), (1, 256)}
    assert ((0, 256) in seen) == (env == "gymnax/cartpole")  # In one program they stop together.
    loaded = stoix_like.load_policy("run", member=1)
    np.testing.assert_array_equal(seen[1, 256].value(OBSERVATION), loaded.value(OBSERVATION))
    assert len(watcher.ended) == 1


@pytest.fixture
def a_second_an_iteration(monkeypatch):
    monkeypatch.setattr(loop.Loop, "wall_s", property(lambda self: float(self.iteration)))
    monkeypatch.setattr(loop, "MAX_ITERATIONS", 1)


@pytest.mark.usefixtures("a_second_an_iteration")
def test_max_seconds_ends_with_an_evaluation_and_counts_every_launch(capsys):
    assert counting_run("max_seconds=5") == 0
    assert "Used up max_seconds at step 160" in capsys.readouterr().out
    assert (lines("run")[-1]["eval/return"], info("run")["status"]) == (160, "finished")
    assert steps_saved("run")[-1] == 160
    assert counting_run() == 0
    assert "Already finished at step 160" in capsys.readouterr().out
    assert counting_run("max_seconds=7") == 0
    assert steps_saved("run")[-1] == 224
    assert counting_run("max_seconds=null") == 0
    assert steps_saved("run")[-1] == 320


def test_the_shortest_max_seconds_still_gives_a_policy():
    assert train("max_seconds=1e-9").step == 32
    assert "eval/return" in lines("run")[-1]


def test_an_annealed_run_learns_again_once_its_schedule_is_lengthened(capsys):
    def weights():
        return saved_state("run")["params"]["ac_params"]["params"]["action_head"]

    train()
    before = weights()
    train("total_steps=384")
    assert "add anneal_steps=384" in capsys.readouterr().out
    support.assert_same_bits(weights(), before)
    train("total_steps=448", "anneal_steps=512")
    with pytest.raises(AssertionError):
        support.assert_same_bits(weights(), before)
    assert "anneal_steps: 512" in Path("run/config.yaml").read_text()


def test_the_console_shows_the_training_return_until_an_evaluation(capsys, monkeypatch):
    monkeypatch.setattr("stoix_like.platform.terminal.QUIET_SECONDS", -1)
    train("eval.every_steps=256")
    shown = [x for x in capsys.readouterr().out.splitlines() if x.startswith("step ")]
    first = next(i for i, text in enumerate(shown) if text.startswith("step 256/"))
    assert "training return" in shown[first - 1]
    assert not any("training" in text for text in shown[first:])


def test_a_profile_is_written_once_and_changes_nothing(capsys):
    train("log.profile=2")
    (trace,) = Path("run/profile").glob("plugins/profile/*/run.trace.json.gz")
    assert str(trace) in capsys.readouterr().out
    assert trace.with_name("run.xplane.pb").exists()
    names = {
        x.get("name", "") for x in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    }
    assert any("dot" in name for name in names)
    train("run_dir=plain")
    support.assert_same_bits(saved_state("run"), saved_state("plain"))
