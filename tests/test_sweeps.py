"""A sweep does only what is missing, changed or damaged, and a failure stops only what needs it."""

import csv
import hashlib
import json
import shutil
from pathlib import Path

import pytest

from stoix_like.core.errors import RunError
from stoix_like.report import figures
from stoix_like.storage.run_directory import MAX_EVALUATION_BYTES, MAX_RETURNS
from stoix_like.sweep import coordinator, handlers, worker
from stoix_like.sweep.engines.base import Engine
from tests.support import FIXTURES, copy_of, edit, lines, scores, tool_command


class InProcess(Engine):
    """So that jobs share this process's imports. `fates` has statuses to end them with instead."""

    def __init__(self, config, started, fates):
        super().__init__(config)
        self.started, self.fates, self.pending = started, fates, []

    def accelerated(self):
        return False

    def start(self, job):
        self.pending.append(job)
        self.started.append(job.kind)
        assert sum(x.resource == job.resource for x in self.pending) <= self.caps[job.resource]

    def poll(self):
        if not self.pending:
            return {}
        job = self.pending.pop(0)
        fates = self.fates.get(job.kind)
        return {job.id: fates.pop() if fates else worker.work(self.ledger, job.id)}

    def close(self):
        pass

    def _capacity(self):
        return 1


@pytest.fixture
def sweep(monkeypatch, capsys):
    """Gives the exit status, the JSON, and the kinds of the jobs that were started."""
    monkeypatch.setattr(figures, "draw", lambda analysis: {})

    def run(*words, **fates):
        started = []
        monkeypatch.setattr(
            coordinator, "_engine", lambda config: InProcess(config, started, fates)
        )
        capsys.readouterr()
        status = tool_command(
            "sweep", FIXTURES / "sweep.yaml", "run_dir=sweep", "json=true", *words
        )
        return status, json.loads(capsys.readouterr().out), started

    copy_of("sweep")
    assert run()[::2] == (0, ["report"])  # The fixture, from an earlier release, has all the rest.
    return run


def the_run():
    (run,) = Path("sweep/runs").iterdir()
    return run


def table():
    with open("sweep/report/scores.csv") as file:
        return [{k: x for k, x in row.items() if k != "wall_s"} for row in csv.DictReader(file)]


def test_nothing_is_done_twice_and_the_plan_has_true_hashes(sweep):
    status, result, started = sweep()
    assert (status, started, result["counts"]["reused"]) == (0, [], 5)
    jobs = json.loads(Path("sweep/plan.json").read_text())["jobs"]
    listed = [x for job in jobs for x in job["inputs"] + job["outputs"] if "." in x["path"]]
    assert len(listed) > 10
    for x in listed:
        assert x["sha256"] == hashlib.sha256(Path("sweep", x["path"]).read_bytes()).hexdigest()


def test_the_final_evaluation_is_on_fresh_seeds_and_can_be_repeated(sweep, capsys):
    assert sweep("evaluation.episodes=6")[2] == ["evaluate", "diagnose", "select", "report"]
    members = json.loads((the_run() / "evaluation.json").read_text())["members"]
    assert not {x["evaluation_seed"] for x in members} & {x["seed"] for x in lines(the_run())}
    again = scores(
        capsys, the_run(), "member=3", "episodes=6", f"seed={members[3]['evaluation_seed']}"
    )
    assert again["returns"] == pytest.approx(members[3]["returns"])
    (selected,) = json.loads(Path("sweep/selection.json").read_text())["selected"]
    means = [(members[i]["mean_return"] + members[i + 1]["mean_return"]) / 2 for i in (0, 2)]
    assert (selected["system"], selected["env"]) == ("mpo", "gymnax/cartpole")
    assert selected["score"] == pytest.approx(max(means))
    assert selected["settings"] == {"system.learning_rate": [1e-3, 3e-2][means.index(max(means))]}


@pytest.mark.slow
def test_damage_is_mended_and_nothing_is_deleted(sweep):
    edit("sweep/selection.json", "selected", "chosen")
    assert sweep()[::2] == (0, ["select"])  # It comes out the same, so the report stands.
    (the_run() / "failure_report.json").unlink()
    Path("sweep/plan.json").write_text("{")
    assert sweep()[::2] == (0, ["diagnose"])

    (the_run() / "metrics.jsonl").write_text("")
    assert sweep()[::2] == (0, ["train", "evaluate", "diagnose", "select", "report"])
    (aside,) = Path("sweep/damaged").glob("*-1")
    assert list(aside.glob("checkpoints/*/state"))


@pytest.mark.slow
def test_a_run_with_damaged_checkpoints_goes_on_from_the_best_that_is_left(sweep):
    shutil.rmtree("sweep")  # The fixture's bits are another machine's.
    sweep()
    before = table()
    for lost in ("*[1-9]0/state/ocdbt.process_0", "*/state/ocdbt.process_0"):  # The last; all.
        for folder in the_run().glob(f"checkpoints/{lost}"):
            shutil.rmtree(folder)
        assert sweep()[2][0] == "train"
        assert table() == before
    assert len(list(Path("sweep/damaged").glob("*/"))) == 1


def test_a_failure_stops_only_its_dependants_and_is_tried_again(sweep, monkeypatch):
    def perform(job, *arguments):
        if job.kind == "train":
            raise RunError("the <simulator> broke.")
        return working(job, *arguments)

    working = handlers.perform
    monkeypatch.setattr(handlers, "perform", perform)
    for _ in range(2):
        status, result, started = sweep("envs=[gymnax/cartpole,gymnax/acrobot]")
        assert (status, started[0], result["counts"]["skipped"]) == (1, "train", 2)
    assert [x["error"] for x in result["failed"]] == ["the <simulator> broke."]
    assert [x["env"] for x in result["selected"]] == ["gymnax/cartpole"]
    assert [row["status"] for row in table()] == ["failed"] * 4 + ["finished"] * 4
    assert "the &lt;simulator&gt; broke." in Path("sweep/report/report.html").read_text()


def test_a_killed_job_is_tried_again_and_a_preempted_one_more_often(sweep):
    shutil.rmtree("sweep/report")
    assert sweep(report=[-9, None, -9, -9])[::2] == (1, ["report"] * 4)
    assert sweep(report=[143] * 20)[::2] == (0, ["report"] * 21)


def test_divergence_is_diagnosed_and_never_selected(sweep):
    status, result, _ = sweep("grid.system.learning_rate=[1e-3,1e30]")
    assert (status, result["counts"]["failed"], result["findings"]["divergence"]) == (1, 0, 2)
    assert result["selected"][0]["settings"] == {"system.learning_rate": 1e-3}
    assert [row["status"] for row in table()] == ["finished"] * 2 + ["diverged"] * 2


@pytest.mark.slow
def test_the_summary_tells_of_a_run_that_was_changed_by_hand_and_retrained(sweep):
    edit(the_run() / "config.yaml", "total_steps: 320", "total_steps: 640")
    (notice,) = sweep()[1]["retrained"]
    assert "config.yaml has changed" in notice
    assert f"kept as damaged/{the_run().name}-1" in notice
    assert sweep()[1]["retrained"] == []


def test_all_the_returns_that_a_plan_accepts_can_be_read_back(capsys):
    longest = len(
        json.dumps({"members": [{"returns": [-1.2345678901234567e-30]}]}, indent=2).split("\n")[4]
    )
    assert (longest + 2) * MAX_RETURNS < MAX_EVALUATION_BYTES
    words = ["sweep", FIXTURES / "sweep.yaml", "evaluation.episodes=100000", "dry_run=true"]
    assert tool_command(*words, f"seeds={list(range(30))}".replace(" ", "")) == 0
    assert (
        tool_command(*words, f"seeds={list(range(101))}".replace(" ", ""), "max_members=999") == 2
    )
    assert "returns that a run can record" in capsys.readouterr().err
