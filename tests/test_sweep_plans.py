"""Sweep files as people type them, and the graphs that they stand for."""

import json
from pathlib import Path

import pytest

from stoix_like.config import presets
from tests.support import tool_command

CLEAN = """\
systems: [mpo, vmpo]
envs: [gymnax/cartpole]
seeds: [0, 1, 2]
overrides: {total_steps: 100000, eval.episodes: 8}
grid: {system.learning_rate: [0.0003, 0.001], network: [shared, separate]}
"""
UNTIDY = """\
```yaml
---
# Learning rates, in café order.
Grid:
\tNetwork: [Separate, shared]
\tsystem: {Learning_Rate: [1E-3, 3e-4]}
SEEDS:
  - 2
  - 01
  - 0
overrides:
  eval: {episodes: "8"}
  total_steps: 1e5
Envs: Gymnax/CartPole-v1
systems: [VMPO, mpo]
workers: {accelerator: 7}
rules:
```
"""


@pytest.fixture
def planned(capsys):
    def plan(text, *words):
        Path("sweep.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        status = tool_command(
            "sweep", "sweep.yaml", "run_dir=out", "dry_run=true", "json=true", *words
        )
        shown = capsys.readouterr()
        assert not Path("out").exists()
        return json.loads(shown.out) if status == 0 else (status, shown.err)

    return plan


def trainings(plan):
    return [job for job in plan["jobs"] if job["kind"] == "train"]


def test_the_graph(planned):
    plan = planned(CLEAN)
    kinds = [job["kind"] for job in plan["jobs"]]
    assert kinds == ["train", "evaluate", "diagnose"] * 4 + ["select", "report"]
    made, seen = set(), set()
    for job in plan["jobs"]:
        assert set(job["depends_on"]) <= seen
        assert bool(job["depends_on"]) == (job["kind"] != "train")
        assert {x["path"] for x in job["inputs"]} <= made
        assert job["resource"] in ("accelerator", "cpu", "io")
        made |= {x["path"] for x in job["outputs"]}
        seen.add(job["id"])
    assert (len(seen), plan["schema_version"]) == (14, 1)
    assert [job["budget"] for job in trainings(plan)] == [{"steps": 100_000, "members": 6}] * 4


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_the_hash_is_of_the_meaning(planned, encoding):
    assert planned(UNTIDY.replace("\n", "\r\n").encode(encoding))["hash"] == planned(CLEAN)["hash"]


def test_a_change_of_meaning_changes_the_hash_and_only_the_jobs_concerned(planned):
    changes = ["seeds=[0,1]", "overrides.total_steps=5", "evaluation.episodes=3", "systems=mpo"]
    assert len({planned(CLEAN, *x)["hash"] for x in [[], *zip(changes)]}) == 5
    ruled = planned(CLEAN + "rules: [{systems: vmpo, overrides: {network: separate}}]")
    before, after = ([job["id"] for job in trainings(x)] for x in (planned(CLEAN), ruled))
    assert (after[:2], len(after)) == (before[:2], 3)
    assert after[2] not in before


def test_a_large_population_is_split_along_its_grid(planned):
    jobs = trainings(planned(CLEAN, "max_members=4", "systems=mpo"))
    assert [job["budget"]["members"] for job in jobs] == [3] * 4
    assert len({json.dumps(job["settings"]["point"]) for job in jobs}) == 4


def test_ten_thousand_jobs_are_planned(planned):
    grid = f"grid: {{num_envs: {list(range(1, 51))}, system.updates: {list(range(1, 68))}}}"
    jobs = planned(f"systems: mpo\nenvs: probe/counter\n{grid}")["jobs"]
    assert len({job["id"] for job in jobs}) == 3 * 50 * 67 + 2


BOMB = "a: &a [1,1,1,1,1,1,1,1]\n" + "".join(
    f"{new}: &{new} [{', '.join([f'*{old}'] * 8)}]\n"
    for old, new in zip("abcdefg", "bcdefgh", strict=True)
)
BASE = "systems: mpo\nenvs: gymnax/cartpole\n"
MISTAKES = [
    (CLEAN + "seeds: [3]", "'seeds' is given twice, on lines 3 and 6"),
    (CLEAN + "Seeds: [3]", "seeds is given twice"),
    (BASE + "overrides: {system.gamma: 0.9, system: {gamma: 0.8}}", "gamma is given twice"),
    (BASE + "seed: 3", "Did you mean 'seeds'"),
    (BASE + "seeds: [1, 1]", "seeds has 1 twice"),
    (BASE + "seeds: []", "names no seeds"),
    (BASE + "overrides: {system.gama: 0.9}", "Did you mean 'system.gamma'"),
    (BASE + "overrides: {seed: 3}", "Use seeds"),
    (BASE + "overrides: {num_envs: 2}\ngrid: {num_envs: [4]}", "both overrides and grid"),
    (BASE + "grid: {system.gamma: [0.9, 9e-1]}", "twice"),
    (BASE + "grid: {system.gamma: [0.9, 2]}", "at most 1"),
    (BASE + "grid: {network: [shared, shard]}", "Did you mean 'shared'"),
    (
        BASE + "grid: {system.critic: [scalar, categorical], system.returns: [n_step, retrace]}",
        "needs system.returns",
    ),
    (
        BASE + f"grid: {{num_envs: {list(range(1, 999))}, system.updates: {list(range(1, 999))}}}",
        "at most 30,000 jobs",
    ),
    (BASE + "rules: [{systems: ppo, skip: true}]", "applies to none"),
    (BASE + "bounds: {gymnax/cartpole: [5, 1]}", "[LOW, HIGH]"),
    (
        "systems: [mpo, ppo]\nenvs: gymnax/cartpole\ngrid: {system.epsilon: [0.1]}",
        "ppo on gymnax/cartpole",
    ),
    ("systems: mpo\nenvs: [gymnax/cartpole, gymnax/CartPole-v1]", "twice"),
    ("systems: mpo\nenvs: gymnax/cartpol", "Did you mean 'cartpole'"),
    ("systems: spo\nenvs: gymnasium/CartPole-v1", "skip: true"),
    ("systems: mpo\nenvs: gymnasium/tests.tasks:Walk-v0", "allow=tests.tasks"),
    ("systems: [mpo\nenvs: 3", "line 2"),
    ("", "keys and values"),
    ("a: " + "[" * 5000 + "]" * 5000, "nested more than"),
    (BOMB, "more than 200,000 values"),
    ("systems: !!python/object/apply:os.getcwd []", "cannot be read"),
]


@pytest.mark.parametrize(("text", "cause"), MISTAKES, ids=[cause for _, cause in MISTAKES])
def test_a_mistake_is_refused_before_anything_starts(planned, text, cause):
    status, told = planned(text)
    assert status == 2
    assert cause in told


def shipped():
    slow = [pytest.mark.slow]  # Making Brax's tasks takes seconds.
    return [pytest.param(x, marks=slow * ("brax" in x)) for x in sorted(presets.shipped_sweeps())]


@pytest.mark.parametrize("name", shipped())
def test_a_shipped_sweep_is_valid(name, capsys):
    assert tool_command("sweep", name, "dry_run=true") == 0
    assert (
        f"with the {'cpu' if 'cpu' in name else 'accelerator'} presets" in capsys.readouterr().out
    )
