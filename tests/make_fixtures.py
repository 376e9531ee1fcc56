"""Writes tests/data/format_N for the present format: python -m tests.make_fixtures

Once a format is released its folder never changes, as every later release must open it.
"""

import json
import os
import shutil
import subprocess
import sys

import numpy as np

import stoix_like
from stoix_like.storage.files import FORMAT_VERSION
from tests.support import ROOT

REPLICATED = (
    "num_envs=4 network.torso=[8] eval.episodes=3 eval.every_steps=128 total_steps=256"
    " anneal_steps=1024 checkpoint.keep_last=1 checkpoint.keep_best=0"
)
REPLAY = "system.updates=2 system.batch_size=8 system.buffer_size=256 system.warmup_steps=64"
RUNS = {
    "mpo": f"env=gymnax/pendulum {REPLAY} network.critic_head=[8] system.ema_decay=0.9",
    "spo": f"env=gymnax/cartpole {REPLAY} system.num_particles=4 system.sequence_length=4",
    "vmpo": "env=gymnax/cartpole network=lstm network.memory_size=4 network.critic_head=[]",
    "ppo": "env=gymnasium/Blackjack-v1 network=separate network.critic_head=[]",
}
SWEEP = """\
systems: mpo
envs: gymnax/cartpole
seeds: [0, 1]
overrides:
  total_steps: 320
  num_envs: 4
  network: {torso: [8], critic_head: []}
  system: {updates: 2, batch_size: 8, buffer_size: 200, warmup_steps: 64}
  eval: {episodes: 5, every_steps: 128}
  checkpoint: {keep_best: 0, every_steps: 256}
grid: {system.learning_rate: [1e-3, 3e-2]}
evaluation: {episodes: 5}
"""


def observations(name):
    random = np.random.default_rng(0)
    if name == "ppo":
        return [random.integers(size, size=16).tolist() for size in (32, 11, 2)]
    return (random.normal(size=(16, 3 if name == "mpo" else 4)) / 8).round(3).tolist()


def run(*words):
    subprocess.run([sys.executable, "-m", *words], check=True)


if __name__ == "__main__":
    (folder := ROOT / f"tests/data/format_{FORMAT_VERSION}").mkdir()
    os.chdir(folder)
    os.environ["PYTHONPATH"], expected = str(ROOT), {}
    for name, words in RUNS.items():
        run(f"systems.{name}", *REPLICATED.split(), *words.split(), f"run_dir={name}")
        for spare in ("learning_curve.png", ".lock"):
            (folder / name / spare).unlink()
        actions = stoix_like.load_policy(name)(observations(name))
        expected[name] = {"observations": observations(name), "actions": actions.tolist()}
    run("stoix_like", "export", "mpo", "out=export")
    (folder / "sweep.yaml").write_text(SWEEP)
    run("stoix_like", "sweep", "sweep.yaml", "run_dir=sweep")
    for spare in ("sweep/report", "sweep/ledger/report"):
        shutil.rmtree(spare)
    for spare in ("log.txt", ".lock", "learning_curve.png"):
        for file in list(folder.glob(f"sweep/**/{spare}")):
            file.unlink()
    (folder / "expected.json").write_text(json.dumps(expected | {"export": expected["mpo"]}) + "\n")
