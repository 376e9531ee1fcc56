"""`run_dir=gs://...`, against a stand-in for Cloud Storage that listens on loopback."""

import json
from pathlib import Path

import pytest

from tests import bucket
from tests.support import FIXTURES, TINY, finish, launch, mpo_run, untimed_lines

SCRIPT = """
import json, sys, types
from etils.epath import Path
import stoix_like
from stoix_like.cli import tools, train
from stoix_like.storage import lock
from stoix_like.sweep.ledger import Ledger
from systems.mpo import MPO

lock.RENEW_SECONDS = 0.5
run, words = "gs://research/runs/a", sys.argv[1:]
train.run(MPO, [*words, f"run_dir={run}", "total_steps=192"])
Path(run, "checkpoints/256/state/_METADATA").write_text("{")  # A save that a crash cut short.
train.run(MPO, [*words, f"run_dir={run}", "total_steps=320"])
tools.run(["export", run, "out=gs://research/policy"])
ledger = Ledger(Path("gs://research/sweep"))
(ledger.root / "runs/b/config.yaml").write_text("{")
ledger.set_aside(types.SimpleNamespace(id="b"), ledger.root / "runs/b", "It is damaged.")
print(json.dumps({
    "lines": Path(run, "metrics.jsonl").read_text(),
    "files": sorted(x.name for x in Path(run).iterdir()),
    "steps": sorted(x.name for x in Path(run, "checkpoints").iterdir()),
    "aside": [x.name for x in Path("gs://research/sweep/damaged/b-1").iterdir()],
    "exported": stoix_like.load_policy("gs://research/policy").step,
}))
"""


@pytest.mark.usefixtures("unrolled_threefry")
def test_a_run_lives_resumes_and_exports_in_a_bucket(monkeypatch):
    words = [*TINY, "anneal_steps=320", "checkpoint.every_steps=64", "checkpoint.keep_best=0"]
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS", raising=False)
    with bucket.served() as env:  # With a home that holds no real credentials.
        code, out, err = finish(launch("-c", SCRIPT, *words, env=env | {"HOME": str(Path.cwd())}))
    assert code == 0, err[-2000:]
    assert not list(Path().glob("[!.]*"))
    found = json.loads(out.splitlines()[-1])
    assert (found["steps"], found["exported"]) == (["256", "320"], 320)
    assert found["aside"] == ["config.yaml"]
    assert found["files"] == [
        *("checkpoints", "config.yaml", "learning_curve.png", "metrics.jsonl", "run.json")
    ]
    assert mpo_run(*words, "run_dir=local", "total_steps=192") == 0
    assert mpo_run(*words, "run_dir=local") == 0
    Path("metrics.jsonl").write_text(found["lines"])
    assert untimed_lines(".") == untimed_lines("local")


@pytest.mark.slow
def test_a_sweep_lives_in_a_bucket(monkeypatch):
    words = ["sweep", str(FIXTURES / "sweep.yaml"), "run_dir=gs://research/sweep", "json=true"]
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS", raising=False)
    with bucket.served() as env:
        for status in ("done", "reused"):
            process = launch("-m", "stoix_like", *words, env=env | {"HOME": str(Path.cwd())})
            code, out, err = finish(process)
            assert code == 0, out + err[-2000:]
            assert json.loads(out)["counts"][status] == 5
