"""Real processes, a real Ray on loopback, and submitit against a stand-in for Slurm's commands."""

import csv
import ipaddress
import json
import os
import re
import signal
import sys
from pathlib import Path

import psutil
import pytest

from stoix_like.sweep.engines import local, ray
from tests.support import (
    FIXTURES,
    copy_of,
    finish,
    is_alive,
    launch,
    steps_saved,
    tool_command,
    wait_for,
)

ONE = {"JAX_NUM_CPU_DEVICES": "1"}
LONG = ["overrides.total_steps=60000", "overrides.eval.every_steps=0"]
LONG += ["overrides.checkpoint.every_steps=2048"]


def sweep(*words, folder="sweep", env=()):
    arguments = ["sweep", str(FIXTURES / "sweep.yaml"), f"run_dir={folder}", *words]
    return launch("-m", "stoix_like", *arguments, env=ONE | dict(env))


def jobs_of(process):
    def is_job(child):
        try:
            return "stoix_like.sweep.worker" in child.cmdline()
        except psutil.Error:
            return False

    return list(filter(is_job, psutil.Process(process.pid).children(recursive=True)))


def last_save():
    return max(
        (step for run in Path("sweep").glob("runs/*") for step in steps_saved(run)), default=0
    )


def table(folder):
    with open(f"{folder}/report/scores.csv") as file:
        return [{k: x for k, x in row.items() if k != "wall_s"} for row in csv.DictReader(file)]


def test_a_local_job_is_pinned_off_the_accelerator_and_outlives_no_coordinator():
    copy_of("sweep")
    process = sweep("workers.accelerator=2", env={"JAX_PLATFORMS": "cpu,"})
    wait_for(lambda: jobs_of(process), process)
    (job,) = jobs_of(process)
    share = max(len(local.cores()) // 2, 1)
    wait_for(lambda: job.num_threads() > 1, process)  # It has set itself up.
    assert len(job.cpu_affinity()) == share
    assert (job.environ()["JAX_PLATFORMS"], job.environ()["CUDA_VISIBLE_DEVICES"]) == ("cpu", "")
    job.send_signal(signal.SIGUSR2)  # Slurm's warning, of which it must not die unsaved.
    assert not psutil.wait_procs([job], timeout=0.2)[0]
    process.kill()
    finish(process)
    psutil.wait_procs([job], timeout=5)
    assert not is_alive(job.pid)
    assert not Path("sweep/report/report.html").exists()
    status, shown, _ = finish(sweep())
    assert (status, "1 done, 4 reused" in shown) == (0, True)


@pytest.mark.slow
def test_a_sweep_that_is_killed_in_every_way_ends_like_an_unbroken_one():
    assert finish(sweep(*LONG, folder="unbroken"))[0] == 0
    for blow in ("job", "coordinator", "both", "interrupt"):
        process, before = sweep(*LONG), last_save()
        wait_for(lambda: last_save() > before and jobs_of(process), process)  # noqa: B023
        for victim in jobs_of(process) * (blow in ("job", "both")):
            victim.kill()
        if blow == "job":
            wait_for(lambda: last_save() > before + 8192, process)  # noqa: B023
        process.send_signal(signal.SIGINT if blow == "interrupt" else signal.SIGKILL)
        assert finish(process)[0] == (130 if blow == "interrupt" else -9)
    assert finish(sweep(*LONG))[0] == 0
    assert table("sweep") == table("unbroken")


def test_ray_listens_on_loopback_and_a_killed_worker_costs_only_a_retry():
    copy_of("sweep")
    process = sweep("engine=ray")
    wait_for(lambda: jobs_of(process), process)
    (job,) = jobs_of(process)
    family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    sockets = [x for member in family if member.is_running() for x in member.net_connections("tcp")]
    job.parent().kill()
    status, shown, told = finish(process)
    addresses = {ipaddress.ip_address(x.laddr.ip) for x in sockets if x.status == "LISTEN"}
    assert addresses
    assert all((getattr(x, "ipv4_mapped", None) or x).is_loopback for x in addresses), addresses
    assert status == 0, told
    assert "report was lost" in told
    assert "1 done, 4 reused" in shown


SLURM = """\
#!{python}
import os, pathlib, signal, subprocess, sys
name, state = pathlib.Path(sys.argv[0]).name, pathlib.Path(__file__).parent
def start(restarts):
    env = dict(os.environ, SLURM_JOB_ID="7", SLURM_RESTART_COUNT=restarts, SLURM_NODELIST="here")
    with open(state / "output", "a") as output:
        subprocess.Popen(["bash", state / "script"], env=env, stdout=output, stderr=output)
if name == "sbatch":
    assert not (state / "script").exists(), "it should have been adopted"
    (state / "script").write_text(pathlib.Path(sys.argv[1]).read_text())
    start("0")
    print("Submitted batch job 7")
elif name == "srun":
    (state / "pid").write_text(str(os.getpid()))
    command = sys.argv[sys.argv.index("-u") - 1 :]
    os.execv(command[0], command)
elif name == "squeue" and (state / "script").exists():
    print(7)
elif name == "scontrol":
    assert sys.argv[1:] == ["requeue", "7"]
    (state / "requeued").touch()
    start("1")
"""


def test_a_slurm_job_is_requeued_on_its_warning_and_adopted_by_the_next_coordinator():
    copy_of("sweep")
    (commands := Path("bin").absolute()).mkdir()
    for name in ("sbatch", "srun", "squeue", "scontrol", "scancel", "sacct"):
        (commands / name).write_text(SLURM.format(python=sys.executable))
        (commands / name).chmod(0o755)
    words = [
        "engine=slurm",
        "slurm.cpu_partition=short",
        "slurm.gpus=1",
        "slurm.options={account:gpulab,cpus-per-task:8,exclusive:false,gres:'gpu:1'}",
    ]
    env = {"PATH": f"{commands}{os.pathsep}{os.environ['PATH']}"}
    first = sweep(*words, env=env)
    wait_for(Path("sweep/ledger/report/log.txt").exists, first)
    first.kill()
    finish(first)
    os.kill(int((commands / "pid").read_text()), signal.SIGUSR2)
    status, _, told = finish(sweep(*words, env=env))
    assert status == 0, told
    assert (commands / "requeued").exists()
    assert len(table("sweep")) == 4
    script = (commands / "script").read_text()
    assert all(f"--{x}\n" in script for x in ("requeue", "partition=short", "account=gpulab"))
    assert re.findall(r"--cpus-per-task=(\d+)", script) == ["8"]
    assert not re.search("--(gpus|gres|exclusive)", script)  # The report is an io job.


def test_slurm_without_slurm_is_refused(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert tool_command("sweep", FIXTURES / "sweep.yaml", "engine=slurm", "run_dir=sweep") == 2
    assert not Path("sweep").exists()


def test_cores_and_chips_are_shared_out():
    assert local.shares(list(range(8)), 3) == [[0, 1], [2, 3], [4, 5]]
    assert local.shares([4, 6], 3) == [[4], [6], [4]]
    assert local.confining("gpu", ["2", "5"], ["5"], workers=2) == {"CUDA_VISIBLE_DEVICES": "5"}
    assert (
        local.confining("gpu", ["2"], ["2"], workers=2)["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
    )
    assert ray.variables_for({"CPU": 1})["CUDA_VISIBLE_DEVICES"] == ""
    assert ray.variables_for({"GPU": 0.5}) == {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    assert ray.variables_for({"GPU": 1}) == ray.variables_for({"TPU": 4}) == {}
    chips = [local.confining("tpu", list("0123"), [x], workers=4) for x in "0123"]
    assert [x["TPU_VISIBLE_CHIPS"] for x in chips] == list("0123")
    assert len({x["TPU_MESH_CONTROLLER_PORT"] for x in chips}) == 4


@pytest.mark.slow
def test_a_sweep_of_a_users_gymnasium_task_and_a_lone_seed():
    words = [
        "envs=[gymnasium/tests.tasks:Walk-v0]",
        "allow=tests.tasks",
        "overrides.actors.workers=0",
    ]
    for more, members in (([], 4), (["seeds=3", "grid.system.learning_rate=1e-3"], 1)):
        status, shown, told = finish(sweep(*words, *more, "json=true"))
        assert status == 0, told
        assert len(json.loads(shown)["selected"]) == 1
        assert [row["evaluation"] for row in table("sweep")] == ["fresh seed"] * members
