"""Variants, sweeps that grow, and changes to the user's code. Only the slow tests really train."""

import itertools
import json
import random
import sys
from pathlib import Path

import pytest

from stoix_like.config import catalogue, layers, population, presets
from stoix_like.core import user_code
from stoix_like.experiment.run import train
from stoix_like.report import figures, results
from stoix_like.storage.run_directory import RunDirectory
from stoix_like.sweep import coordinator, handlers, reuse
from tests.support import FIXTURES, copy_of, edit, info, tool_command
from tests.test_baselines import HEAD, scores_csv
from tests.test_sweeps import InProcess

BASE = "envs: gymnax/cartpole\nseeds: [0, 1]\noverrides: {total_steps: 100}\n"
ABLATION = """\
systems: vmpo
variants:
  No trust region: {system: MPO, overrides: {System.epsilon_policy: 100}}
  MPO: {system: mpo}
  metrics, lr 0.5: {system: mpo, grid: {system.learning_rate: [0.25, 0.5]}}
"""
OWN = """\
from systems.mpo import MPO
from lab_parts import RATE


class Mine(MPO):
    name = "mine"
"""


def pretend_to_train(system, overrides, owns_process):
    """Writes a run in which a member's score is its seed plus its learning rate."""
    config, name = layers.resolve_settings(system, overrides), catalogue.system_name(system)
    (run := RunDirectory.at(config.run_dir)).path.mkdir(parents=True)
    run.write_config(config.as_saved())
    code = user_code.versions(user_code.modules_in([name]))
    facts = {"status": "finished", "diverged": [], "step": config.total_steps, "system": name}
    run.write_info(facts | ({"code": [code]} if code else {}))
    with run.metrics.open("w") as file:
        for index, (seed, floats) in enumerate(population.members_of(config)):
            score = round(seed + floats.get("learning_rate", config.system.learning_rate), 2)
            who = {"step": config.total_steps, "seed": seed, "member": index, "wall_s": 1}
            print(json.dumps(who | {"eval/return": score, "eval/episodes": 4}), file=file)


@pytest.fixture
def sweep(monkeypatch, capsys):
    """Gives the result, and the settings of the populations that were trained."""
    trained, perform = [], handlers.perform

    def run(text, *words, status=0, pretend=True):
        def performed(job, ledger, *arguments):
            trained.extend([job.settings] * (job.kind == "train"))
            if not (pretend and job.kind == "evaluate"):
                perform(job, ledger, *arguments)

        monkeypatch.setattr(handlers, "perform", performed)
        monkeypatch.setattr(
            "stoix_like.experiment.run.train", pretend_to_train if pretend else train
        )
        trained.clear()
        Path("sweep.yaml").write_text(text)
        assert tool_command("sweep", "sweep.yaml", "run_dir=sweep", "json=true", *words) == status
        shown = capsys.readouterr()
        return shown.err if status else (json.loads(shown.out), list(trained))

    monkeypatch.setattr(figures, "draw", lambda analysis: {})
    monkeypatch.setattr(coordinator, "_engine", lambda config: InProcess(config, [], {}))
    return run


@pytest.fixture
def own_code(monkeypatch):
    Path("lab_system.py").write_text(OWN)
    Path("lab_parts.py").write_text("RATE = 1\n")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(user_code, "_registered", {})
    yield
    for name in ("lab_system", "lab_parts"):
        sys.modules.pop(name, None)


def rows(*columns):
    return [tuple(row[name] for name in columns) for row in scores_csv("sweep/report")]


def test_each_variant_is_a_column_beside_the_baselines(sweep):
    Path("theirs.csv").write_text(HEAD + "DQN,CartPole-v1,0,3")
    text = BASE + ABLATION + "baselines: theirs.csv\nnames: {gymnax/cartpole: Cart and pole}"
    result, trained = sweep(text)
    assert len(trained) == 4
    table = Path("sweep/report/table.tex").read_text()
    order = [
        "vmpo",
        "No trust region",
        "MPO",
        "metrics, lr 0.5",
        "DQN",
        "Cart and pole",
        "best of 2",
    ]
    assert sorted(order, key=table.index) == order
    selected = {x["system"]: (x.get("variant_of"), x["score"]) for x in result["selected"]}
    assert selected["metrics, lr 0.5"] == ("mpo", 1.0)
    assert selected["No trust region"] == selected["MPO"] == ("mpo", 0.5)

    Path("theirs.csv").write_text(HEAD + "DQN,CartPole-v1,0,4")
    text = text.replace("No trust region", "Free").replace("systems: vmpo", "systems: mpo")
    assert sweep(text)[1] == []  # Names decide no run, and the columns mpo and MPO share one.
    every = rows("system", "seed", "score")
    assert {("Free", "1", "1"), ("mpo", "1", "1"), ("MPO", "1", "1"), ("DQN", "0", "4")} < set(
        every
    )
    Path("theirs.csv").unlink()
    assert tool_command("report", "sweep", *Path("sweep/runs").glob("mpo*")) == 0
    assert [(x["system"], x["seed"], x["score"]) for x in scores_csv()] == every


def test_a_variant_overrides_the_rules_that_do_not_name_it(sweep):
    text = BASE + "variants: {A: {system: mpo, overrides: {num_envs: 1, network: shared}}}\n"
    text += "rules: [{variants: A, overrides: {system.updates: 3}}, {systems: mpo, overrides: "
    text += "{num_envs: 2, system.updates: 2, system.n_step: 2}}]"
    plan, _ = sweep(text, "dry_run=true", "variants.A.overrides.system.gamma=0.5")
    expected = {"num_envs": 1, "system.updates": 3, "system.n_step": 2, "system.gamma": 0.5}
    expected |= {"network.name": "shared"}
    assert expected.items() < plan["jobs"][0]["settings"]["overrides"].items()


def test_a_variant_that_sets_an_argument_stays_in_its_tasks_row(sweep):
    text = "variants: {A: {system: mpo}, B: {system: mpo, overrides: {env.kwargs.gravity: 1}}}"
    (note,) = sweep(BASE + text)[0]["notes"]
    assert "B sets env.kwargs.gravity" in note
    assert set(rows("system", "env")) == {(name, "gymnax/CartPole-v1") for name in "AB"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "names no systems and no variants"),
        ("variants: {A: {}, B: {system: mpo}}", "the variant A needs a system"),
        ("variants: {A: mpo}", "the variant A needs a system"),
        ("variants: {off: {system: mpo}}", "Put it in quotes"),
        ("variants: {A: {system: mpo, override: {num_envs: 1}}}", "'variants.A.overrides'"),
        ("variants: {A: {system: ppo, overrides: {system.epsilon: 1}}}", "A on gymnax/cartpole"),
        ("variants: {A: {system: 'lab:Mine'}}", "allow=lab"),
        ("systems: mpo\nvariants: {mpo: {system: mpo}}", "cannot have that name"),
        (ABLATION + "rules: [{variants: mp0, skip: true}]", "unknown variant in rule 1"),
        ("systems: mpo\nnames: {gymnax/acrobot: A}", "unknown task or system"),
        ("systems: mpo\nbaselines: absent.csv", "absent.csv cannot be read"),
        ("systems: mpo\nbaselines: sweep.yaml", "the header lacks"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_trained(sweep, text, cause):
    assert cause in sweep(BASE + text, status=2)
    assert not Path("sweep").exists()


def test_a_sweep_of_the_release_trains_only_what_is_added(sweep):
    copy_of("sweep")
    text, rate = (FIXTURES / "sweep.yaml").read_text(), "system.learning_rate"
    assert sweep(text)[1] == []
    before = rows("settings", "seed", "score", "run")
    more = ("seeds=[0,1,2]", f"grid.{rate}=[1e-3,3e-2,0.5]")
    result, trained = sweep(text, *more)
    shapes = sorted((x["seeds"], x["grid"][rate]) for x in trained)
    assert shapes == [([0, 1], [0.5]), ([2], [1e-3, 3e-2, 0.5])]
    after = rows("settings", "seed", "score", "run")
    assert (len(after), set(before) < set(after)) == (9, True)
    (best,) = result["selected"]
    assert (best["seeds"], [len(x["members"]) for x in best["runs"]]) == ([0, 1, 2], [2, 1])

    again, trained = sweep(text, *more)
    assert (again["hash"], again["counts"]["done"]) == (result["hash"], 0)
    assert sweep(text, "seeds=[1,2]", f"grid.{rate}=[3e-2]", "max_members=2")[1] == []
    assert rows("settings", "seed", "score", "run") == after[4:6]


def test_added_members_keep_to_the_presets_of_those_that_they_join(sweep, monkeypatch):
    sweep(BASE + "systems: mpo")
    tuned, newer = presets.tuned_layers, {"num_envs": 6, "system": {"gamma": 0.5}}
    monkeypatch.setattr(presets, "tuned_layers", lambda *a, **k: [*tuned(*a, **k), newer])
    sweep(BASE + "systems: [mpo, vmpo]", "seeds=[0,1,2]")
    found = results.collect([RunDirectory.at("sweep").path])
    is_newer = [(x.system, x.config["system.gamma"] == 0.5) for x in found]
    assert is_newer == [("mpo", False)] * 3 + [("vmpo", True)] * 3
    assert set(rows("settings")) == {("",)}


def test_a_value_that_moves_from_the_overrides_to_the_grid_is_not_trained_again(sweep):
    sweep(BASE + "systems: mpo", "overrides.system.learning_rate=0.25")
    _, (trained,) = sweep(BASE + "systems: mpo", "grid.system.learning_rate=[0.25,0.5]")
    assert trained["grid"] == {"system.learning_rate": [0.5]}
    assert rows("settings", "score")[1:3] == [
        ("system.learning_rate=0.25", "1.25"),
        ("system.learning_rate=0.5", "0.5"),
    ]


def test_new_populations_have_every_missing_member_once():
    every = list(itertools.product(range(3), repeat=3))
    for size in range(len(every) + 1):
        points = random.Random(size).sample(every, size)
        boxes = list(reuse._boxes(frozenset(points)))
        assert sorted(x for box in boxes for x in itertools.product(*box)) == sorted(points)
    assert len(boxes) == 1


def test_a_version_is_of_the_meaning_of_all_the_users_modules(own_code):
    Path("lab_tasks/deep").mkdir(parents=True)
    Path("lab_tasks/__init__.py").write_text("import numpy, os\nENTRY = 'lab_tasks.deep.walk:Walk'")
    Path("lab_tasks/deep/walk.py").write_text("from .. import ground\nraise SystemExit")
    Path("lab_tasks/ground.py").write_text("def height():\n    import lab_parts\n    return 1")
    Path("lab_tasks/unused.py").write_text("")
    before = user_code.versions(["lab_tasks", "absent", "../lab_parts"])
    assert list(before) == ["lab_parts", "lab_tasks", "lab_tasks.deep.walk", "lab_tasks.ground"]
    edit("lab_tasks/ground.py", "():\n", '( ):  # Flat.\n    """In metres."""\n\n')
    assert user_code.versions(["lab_tasks"]) == before
    edit("lab_parts.py", "1", "2")
    after = user_code.versions(["lab_tasks"])
    assert [name for name in before if before[name] != after[name]] == ["lab_parts"]


def test_a_change_of_code_is_told_and_can_be_trained_again(sweep, own_code):
    text, table = BASE + "systems: [mpo, 'lab_system:Mine']", Path("sweep/report/table.tex")
    assert sweep(text, "allow=lab_system")[0]["changed"] == []
    edit("lab_parts.py", "1", "2")
    result, trained = sweep(text, "allow=lab_system")
    assert (trained, len(result["changed"])) == ([], 1)
    assert "lab_parts changed since train-lab_system-mine" in result["changed"][0]
    assert "code of lab_parts has changed" in Path("sweep/report/report.html").read_text()

    sweep(text, "allow=lab_system", "seeds=[0,1,2]")
    assert table.read_text().count(r"$^{\ddagger}$") == 3  # In its column, and in the remark.
    assert r"The runs used different versions of lab\_parts.}" in table.read_text()
    result, trained = sweep(text, "allow=lab_system", "seeds=[0,1,2]", "changed_code=retrain")
    assert ([x["seeds"] for x in trained], result["changed"], result["notes"]) == ([[0, 1]], [], [])
    assert "kept as outdated/" in result["retrained"][0]
    assert list(Path("sweep/outdated").glob("*/metrics.jsonl"))
    assert "versions" not in table.read_text()

    edit(Path("sweep", trained[0]["run"], "run.json"), '"code"', '"as the release wrote it"')
    assert tool_command("report", "sweep") == 0
    assert "do not record their version of lab_system" in Path("report/report.html").read_text()


@pytest.mark.slow
def test_real_runs_record_their_code_and_grow(sweep, own_code):
    text = (FIXTURES / "sweep.yaml").read_text().replace("systems: mpo", "")
    text += "variants: {Mine: {system: 'lab_system:Mine'}}"
    _, (first,) = sweep(text, "allow=lab_system", pretend=False)
    before, old = rows("settings", "seed", "score"), user_code.versions(["lab_system"])
    edit("lab_parts.py", "1", "2")
    result, (added,) = sweep(text, "allow=lab_system", "seeds=[0,1,2]", pretend=False)
    assert (added["seeds"], len(result["changed"])) == ([2], 1)
    assert set(before) < set(rows("settings", "seed", "score"))
    assert set(rows("system", "evaluation")) == {("Mine", "fresh seed")}

    run, new = Path("sweep", first["run"]), user_code.versions(["lab_system"])
    assert json.loads((run / "evaluation.json").read_text())["code"] == [old]
    longer = {"run_dir": str(run), "total_steps": 640, "allow": ["lab_system"]}
    train(user_code.find("lab_system:Mine"), longer)
    assert info(run)["code"] == [old, new]
    assert results.of_run(RunDirectory.at(run))[0].code == (old, new)
