"""The statistics against rliable, and the report, diagnosis and selection on made-up runs."""

import csv
import dataclasses
import json
import re
import shutil
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest
import scipy.stats
import yaml
from etils import epath
from rliable import metrics

from stoix_like.core.settings import flatten_keys, nest_keys
from stoix_like.report import diagnosis, distinctions, results, selection, statistics
from stoix_like.storage.run_directory import RunDirectory
from tests.support import FIXTURES, tool_command

RISING = [10, 40, 70, 90, 100, 100]


def made_up(
    name, returns, seed=0, system="mpo", env="gymnax/A", status="finished", logged=(), **settings
):
    """A run's folder, without checkpoints."""
    config = yaml.safe_load((FIXTURES / "mpo/config.yaml").read_text())
    config |= {"seed": seed, "total_steps": 100 * len(returns) + 100 * (status == "running")}
    config["system"] |= {"name": system, **settings}
    config["env"]["name"] = env
    run = RunDirectory.at(name)
    run.path.mkdir(parents=True)
    run.write_config(config)
    diverged = [{"member": 0, "step": 150, "cause": "loss/critic is nan"}] * (status == "diverged")
    run.write_info({"status": status.replace("diverged", "failed"), "diverged": diverged})
    with run.metrics.open("w") as file:
        for number, value in enumerate(returns, 1):
            when = {"step": 100 * number, "seed": seed, "wall_s": number + seed}
            print(json.dumps(when | {"train/return": value, **dict(logged)}), file=file)
            print(json.dumps(when | {"eval/return": value, "eval/episodes": 4}), file=file)
    return run


def test_the_iqm_of_the_example():
    assert statistics.iqm([np.array([1, 2, 3, 4, 5, 6, 7, 100])]) == 4.5


def test_the_statistics_are_rliables():
    random = np.random.default_rng(0)
    first, second = (random.gamma(2, size=(7, 5)).round(1) + shift for shift in (0.5, 0))
    ours, theirs = list(first.T), list(second.T)
    for name in ("iqm", "mean", "median"):
        oracle = getattr(metrics, f"aggregate_{name}")
        assert getattr(statistics, name)(ours) == pytest.approx(oracle(first))
    assert statistics.improvement(ours, theirs) == pytest.approx(
        metrics.probability_of_improvement(first, second)
    )
    assert statistics.profile(ours, np.array([0, 2, 99])) == pytest.approx(
        [1, (first > 2).mean(), 0]
    )
    # SciPy draws from each sample apart, which is the stratified bootstrap.
    oracle = lambda *tasks: metrics.aggregate_iqm(np.stack(tasks, 1))  # noqa: E731
    interval = scipy.stats.bootstrap(
        ours, oracle, n_resamples=2000, method="percentile", random_state=random
    )
    assert statistics.estimate(statistics.iqm, ours)[1:] == pytest.approx(
        tuple(interval.confidence_interval), abs=0.06
    )


def test_the_bootstrap_keeps_to_each_task():
    assert statistics.estimate(statistics.mean, [np.zeros(3), np.ones(9)]) == (0.5, 0.5, 0.5)


def test_selection_goes_by_all_seeds_and_shuns_divergence():
    outcomes = {0.1: [1000, 10, 10, 10], 0.2: [50, 60, 70, 80], 0.3: [900, 900, 900, None]}
    for rate, finals in outcomes.items():
        for seed, final in enumerate(finals):
            status = "finished" if final else "diverged"
            made_up(f"runs/{rate}-{seed}", [final or 1], seed, status=status, learning_rate=rate)
    root = epath.Path("runs")
    (best,) = selection.to_json(distinctions.distinguished(results.collect([root]))[0], root, {})[
        "selected"
    ]
    assert (best["settings"], best["score"]) == ({"system.learning_rate": 0.2}, 65)


KL = {"kl/e_step": 0.1, "kl/e_step_budget": 0.1, "kl/mean": 0.001, "kl/mean_budget": 0.02}
KL |= {"dual/temperature": 0.2, "dual/alpha_mean": 0.01, "dual/entropy_weight": 3e-8}


@pytest.mark.parametrize(
    ("returns", "facts", "kind", "advice"),
    [
        (RISING, {}, None, None),
        ([-1200, -900, -300, -150, -170], {}, None, None),
        ([10], {"status": "diverged"}, "divergence", {"system.learning_rate": 3e-4}),
        ([*RISING, 30], {}, "collapse", {"system.anneal": True}),
        ([20, 23, 19, 22, 21], {}, "no_learning", {"total_steps": 2000}),
        ([-500] * 4, {"learning_rate": 1e-7}, "no_learning", {"system.learning_rate": 1e-3}),
        (
            RISING,
            {"logged": KL | {"kl/mean": 0.2}},
            "kl_off_budget",
            {"system.dual_learning_rate": 0.09},
        ),
        (
            RISING,
            {"logged": KL | {"kl/e_step": 0.01}},
            "kl_off_budget",
            {"system.dual_learning_rate": 0.09},
        ),
        (
            RISING,
            {"logged": KL | {"dual/alpha_mean": 3e-8}},
            "dual_at_bound",
            {"system.epsilon_mean": 0.006},
        ),
    ],
)
def test_each_fault_is_diagnosed_with_a_setting_to_try(returns, facts, kind, advice):
    report = diagnosis.failure_report(
        results.of_run(made_up("run", returns, **{"logged": KL} | facts))
    )
    assert [(x["kind"], x["try"]) for x in report["findings"]] == [(kind, advice)] * bool(kind)
    assert report["healthy"] == (kind is None)


def test_a_held_out_score_is_not_compared_with_training_on_an_easier_task():
    easy = {"train/return": 100, **KL}
    (result,) = results.of_run(made_up("run", RISING, logged=easy))
    held_out = dataclasses.replace(result, config=result.config | {"eval.env_kwargs.level": 9})
    kinds = [
        [x["kind"] for x in diagnosis.failure_report([y])["findings"]] for y in (result, held_out)
    ]
    assert kinds == [["no_learning"], []]


def test_the_report_uses_what_there_is_and_says_what_is_missing(capsys):
    odd = "=<b>$x^$_&"
    for seed, final in enumerate([1, 2, 3, 4, 5, 6, 7, 100]):
        made_up(f"runs/a{seed}", [0, final], seed)
        made_up(f"runs/b{seed}", [0, final / 2], seed, system=odd)
    made_up("runs/killed", [1], 8, status="running")
    made_up("runs/nan", [1, 1], 8, system=odd, status="diverged")
    made_up("runs/lone", RISING, env="gymnax/B")
    (made_up("runs/torn", RISING).path / "run.json").write_text("{")
    shutil.copytree(FIXTURES / "sweep", "sweep")
    shutil.rmtree("sweep/runs")
    assert tool_command("report", "runs", "runs/a0", "sweep", "out=out", "json=true") == 0
    result = json.loads(capsys.readouterr().out)
    assert result["aggregates"]["mpo"]["iqm"] == pytest.approx(0.045)
    assert result["aggregates"][odd]["iqm"] == pytest.approx(0.02)  # Its diverged seed counts as 0.
    counts = {"finished": 17, "unfinished": 1, "diverged": 1, "failed": 1, "missing": 4}
    assert result["counts"] == counts

    page = Path("out/report.html").read_text()
    for words in ("<b>4.50</b>", "running at step 100 of 200", "loss/critic is nan", "Not pooled"):
        assert words in page
    assert odd not in page
    assert str(Path.cwd()) not in page
    assert set(re.findall(r'(?:src|href)="(.{10})', page)) == {"data:image"}
    with open("out/scores.csv") as file:
        rows = list(csv.DictReader(file))
    assert {row["system"] for row in rows} == {"mpo", f"'{odd}", "?"}
    assert [x["normalised_score"] for x in rows if x["run"] in ("a7", "killed", "nan")] == [
        "0",
        "1",
        "",
    ]
    assert r"\$x\textasciicircum{}\$\_\&" in Path("out/table.tex").read_text()
    pictures = list(Path("out").glob("*.png"))
    assert len(pictures) == 5
    for picture in pictures:
        assert matplotlib.image.imread(picture).std() > 0
        assert picture.with_suffix(".pdf").read_bytes().startswith(b"%PDF")

    Path("bounds.yaml").write_text("gymnax/a: [-1, 1e1]")
    assert tool_command("report", "runs/a3", "out=out", "bounds=bounds.yaml", "json=true") == 0
    assert json.loads(capsys.readouterr().out)["aggregates"]["mpo"]["iqm"] == pytest.approx(5 / 11)
    assert not Path("out/improvement.png").exists()


@pytest.mark.parametrize(
    ("path", "cause"), [("absent", "does not exist"), (".", "no run and no sweep")]
)
def test_a_folder_without_runs_is_refused(path, cause, capsys):
    assert tool_command("report", path) == 2
    assert cause in capsys.readouterr().err
    assert not Path("report").exists()


def changed(name, changes, seed=0):
    run = made_up(name, [1, 2 + len(name)], seed, anneal=True)
    config = dict(flatten_keys(run.read_config())) | {"anneal_steps": 200} | changes
    run.write_config(nest_keys({key: x for key, x in config.items() if x != {}}))
    return run.path


def found(*runs):
    kept, notes = distinctions.distinguished(results.collect(runs))
    return [(x.env, x.label) for x in kept], notes


@pytest.mark.parametrize(
    "key", ["anneal_steps", "eval.max_steps", "actors.lag", "system.anneal_to"]
)
def test_runs_that_differ_are_not_seeds_of_one_method(key):
    rows, notes = found(changed("a", {}), changed("b", {key: 0.5 if "to" in key else 7}))
    assert (len(set(rows)), notes) == (2, [])
    assert any(label.startswith(f"{key}=") for _, label in rows)


def test_a_setting_that_is_newer_than_a_run_counts_as_its_default():
    newer = {"system.noise_hold": 1, "network.q_heads": 1, "env.critic_only": None}
    assert found(changed("a", {}), changed("b", newer, seed=1))[0] == [("gymnax/A", "")] * 2


def test_a_copy_counts_once_with_a_note():
    run = changed("a", {})
    rows, (note,) = found(run, epath.Path(shutil.copytree(run, "copy")), changed("b", {}, seed=1))
    assert len(rows) == 2
    assert "count once" in note


def test_a_task_is_its_id_with_its_arguments():
    games = [changed(x, {"env.kwargs.game": x, "env.kwargs.size": 3}) for x in ("go", "chess")]
    assert found(*games)[0] == [("gymnax/A game=chess", ""), ("gymnax/A game=go", "")]


def test_a_run_in_which_no_training_episode_ended_is_too_short_to_tell():
    run = made_up("run", [-500, -500], logged={"train/return": None})
    (finding,) = diagnosis.failure_report(results.of_run(run))["findings"]
    assert (finding["kind"], finding["try"]) == ("too_short", {"total_steps": 800})
