"""`run_dir=gs://...`, against a stand-in for Cloud Storage that listens on loopback."""

import json
import socket
from pathlib import Path

import pytest
from gcp_storage_emulator.server import create_server

from tests.support import TINY, finish, launch, mpo_command, untimed_lines

SCRIPT = """
import json, sys
from etils.epath import Path
import stoix_like
from stoix_like.cli import tools, train
from stoix_like.storage import lock
from systems.mpo import MPO

lock.RENEW_SECONDS = 0.5
run, words = "gs://research/runs/a", sys.argv[1:]
train.run(MPO, [*words, f"run_dir={run}", "total_steps=192"])
Path(run, "checkpoints/256/state/_METADATA").write_text("{")  # A save that a crash cut short.
train.run(MPO, [*words, f"run_dir={run}"])
tools.run(["export", run, "out=gs://research/policy"])
print(json.dumps({
    "lines": Path(run, "metrics.jsonl").read_text(),
    "files": sorted(x.name for x in Path(run).iterdir()),
    "steps": sorted(x.name for x in Path(run, "checkpoints").iterdir()),
    "exported": stoix_like.load_policy("gs://research/policy").step,
}))
"""


@pytest.fixture
def bucket():
    """The environment that points every client, and every search for credentials, at it."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = create_server("127.0.0.1", port, in_memory=True, default_bucket="research")
    server.start()
    address = f"127.0.0.1:{port}"
    yield {
        **dict.fromkeys(("STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"), f"http://{address}"),
        **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), address),
        "NO_GCE_CHECK": "true",
        "FSSPEC_GCS_TOKEN": "anon",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "TENSORSTORE_GCS_BACKEND": "gcs",
        "GOOGLE_APPLICATION_CREDENTIALS": "",
        "HOME": str(Path.cwd()),  # Where no real credentials are.
        "NO_PROXY": "127.0.0.1",
    }
    server.stop()


def test_a_run_lives_resumes_and_exports_in_a_bucket(bucket):
    words = [*TINY, "anneal_steps=320", "checkpoint.every_steps=64", "checkpoint.keep_best=0"]
    code, out, err = finish(launch("-c", SCRIPT, *words, env=bucket))
    assert code == 0, err
    assert not list(Path().iterdir())
    found = json.loads(out.splitlines()[-1])
    assert (found["steps"], found["exported"]) == (["256", "320"], 320)
    assert found["files"] == [
        *("checkpoints", "config.yaml", "learning_curve.png", "metrics.jsonl", "run.json")
    ]
    assert mpo_command(*words, "run_dir=local", "total_steps=192") == 0
    assert mpo_command(*words, "run_dir=local") == 0
    Path("metrics.jsonl").write_text(found["lines"])
    assert untimed_lines(".") == untimed_lines("local")
