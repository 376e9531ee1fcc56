"""Runs one training process from launch to exit, and records what it cost."""

import concurrent.futures
import functools
import json
import math
import os
import platform
import queue
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import venv
from collections.abc import Callable, Iterable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks/results"
THRESHOLDS = {
    "gymnax/cartpole": 475,
    "gymnax/acrobot": -100,
    "gymnax/pendulum": -200,
    "brax/inverted_pendulum": 950,
    "brax/hopper": 1000,
    "brax/ant": 5000,
    "gymnasium/LunarLander-v3": 200,
    "gymnasium/LunarLanderContinuous-v3": 200,
    "playground/CartpoleBalance": 900,
    "probe/recall": 1,
}
SYSTEMS = ["mpo", "vmpo", "spo", "ppo"]
CLASSIC = list(THRESHOLDS)[:3]
EPISODES = "eval.episodes=128"  # As many as the evaluations of Rejax and Stoix have.
SEEDS = [0, 1, 2, 3, 4]  # The presets were tuned on seeds from 100 up.
TIME_LIMIT = 600
REJAX = ["rejax==0.1.3", "gymnax==0.0.9"]
SHARED = ("jax", "jaxlib", "ml-dtypes", "flax", "optax")  # A peer gets our versions of these.
FINAL = ("episodes=100", "seed=1000", "json=true")  # Episodes that no run has seen.

T = TypeVar("T")


def peer_python(name: str, packages: Sequence[str], shared: Sequence[str] = SHARED) -> str:
    """The interpreter of `.venv-NAME`, which gets `packages`, and our versions of `shared`."""
    folder = ROOT / f".venv-{name}"
    python = str(folder / "bin/python")
    if not (folder / "bin/pip").exists():
        venv.create(folder, with_pip=True)
    if device() != "cpu":
        installed = (package.name for package in metadata.distributions())
        shared = [*shared, *(x for x in installed if re.match("jax.cuda|nvidia|libtpu", x))]
    same = [f"{x}=={metadata.version(x)}" for x in shared]
    subprocess.run([python, "-m", "pip", "install", "--quiet", *packages, *same], check=True)
    return python


def rejax_python() -> str:
    return peer_python("rejax", REJAX, (*SHARED, "brax", "mujoco", "mujoco-mjx"))


def one_on_each_core(jobs: Iterable[Callable[[], T]]) -> list[T]:
    """The processes that a job starts are pinned to its core, where the system allows."""
    if sys.platform != "linux":
        return [job() for job in jobs]
    free: queue.SimpleQueue[int] = queue.SimpleQueue()
    for core in os.sched_getaffinity(0):
        free.put(core)
    with concurrent.futures.ThreadPoolExecutor(
        free.qsize(), initializer=lambda: os.sched_setaffinity(0, {free.get()})
    ) as pool:
        return list(pool.map(lambda job: job(), jobs))


@functools.cache
def device() -> str:
    """JAX's, asked for in another process so that this one holds no accelerator."""
    code = "from stoix_like.platform import cpu as p; p.skip_absent_tpu()"
    command = [sys.executable, "-c", f"{code}; print(p.jax.devices()[0].device_kind)"]
    return subprocess.check_output(command, cwd=ROOT, text=True).strip()


def environment(cache: str) -> dict[str, str]:
    """Peers too keep their bytecode, and every program that takes a moment to compile."""
    env = {name: x for name, x in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    return env | {
        "JAX_COMPILATION_CACHE_DIR": cache,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.1",
    }


def timed(
    command: Sequence[str], cache: str, patience: float = TIME_LIMIT
) -> tuple[str, dict[str, float]]:
    """The standard output of `command`, its seconds and its peak memory."""
    env, began = environment(cache), time.monotonic()
    process = subprocess.Popen(command, cwd=ROOT, env=env, stdout=subprocess.PIPE, text=True)
    limit = threading.Timer(patience, process.terminate)
    limit.start()
    printed = process.stdout.read() if process.stdout else ""
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.monotonic() - began
    limit.cancel()
    if status and seconds < patience:
        raise SystemExit(f"{' '.join(command)} failed.")
    megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return printed, {"seconds": round(seconds, 2), "peak_memory_mb": round(megabytes)}


def train(
    system: str, run: str, cache: str, *settings: str, patience: float = TIME_LIMIT
) -> tuple[list[dict], dict[str, float]]:
    """The metric lines of `python -m systems.SYSTEM`, and what the process cost."""
    command = [sys.executable, "-m", f"systems.{system}", *settings, f"run_dir={run}"]
    _, cost = timed(command, cache, patience)
    return list(map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())), cost


def final_return(run: str, cache: str, *settings: str) -> float:
    """The mean of the last checkpoint."""
    printed, _ = timed(
        [sys.executable, "-m", "stoix_like", "evaluate", run, *FINAL, *settings], cache
    )
    return round(json.loads(printed)["mean_return"], 2)


def evaluations(lines: list[dict]) -> list[list[float]]:
    """The step, the seconds and the return of each."""
    scored = (line for line in lines if "eval/return" in line)
    return [[x["step"], x["wall_s"], round(x["eval/return"], 2)] for x in scored]


def to_threshold(system: str, env: str, seed: int, cache: str, *settings: str) -> dict[str, Any]:
    """Trains until the task's threshold is reached and the process has saved and exited."""
    words = [f"env={env}", f"seed={seed}", f"stop_at_return={THRESHOLDS[env]}", *settings]
    with tempfile.TemporaryDirectory() as run:
        lines, cost = train(system, run, cache, *words)
    last = [line for line in lines if "eval/return" in line][-1]
    score = last["eval/return"]
    return {"reached": score >= THRESHOLDS[env], "step": last["step"], "return": score, **cost}


def home(folder: Path, name: Iterable[object]) -> Path:
    return folder / "-".join(map(str, name)).replace("/", "-").replace(" ", "_")


def kept(folder: Path, name: Iterable[object], measured: Callable[[str], Any]) -> dict[str, Any]:
    """What `measured(run_dir)` gives, remembered in `folder`. If it was cut short it starts again,
    so that its time is that of one launch."""
    run_dir = home(folder, name)
    if not (result := run_dir / "result.json").exists():
        shutil.rmtree(run_dir, ignore_errors=True)
        run_dir.mkdir(parents=True)
        result.write_text(json.dumps(measured(str(run_dir))))
    return json.loads(result.read_text())


def matching(runs: list[dict[str, Any]], **facts: Any) -> list[dict[str, Any]]:
    return [run for run in runs if all(run[name] == x for name, x in facts.items())]


def median_seconds(runs: list[dict[str, Any]]) -> float:
    """A miss counts as endless."""
    return statistics.median(run["seconds"] if run["reached"] else math.inf for run in runs)


def first_crossing(steps: list[int], returns: list[float], goal: float) -> float:
    return next((step for step, x in zip(steps, returns, strict=True) if x >= goal), math.inf)


def save(name: str, runs: list[dict[str, Any]], **facts: Any) -> None:
    cpuinfo = Path("/proc/cpuinfo")
    models = cpuinfo.read_text().split("model name\t: ")[1:] if cpuinfo.exists() else []
    results = {
        "processor": models[0].partition("\n")[0] if models else platform.processor(),
        "cores": len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count(),
        "device": device(),
        "python": platform.python_version(),
        "jax": metadata.version("jax"),
        **facts,
    }
    folder = RESULTS if device() == "cpu" else RESULTS / "accelerator"
    folder.mkdir(parents=True, exist_ok=True)
    rows = ",\n".join(f"  {json.dumps(run)}" for run in runs)
    head = json.dumps(results, indent=1).removesuffix("\n}")
    (folder / f"{name}.json").write_text(f'{head},\n "runs": [\n{rows}\n ]\n}}\n')


def load(name: str) -> list[dict[str, Any]]:
    return json.loads((RESULTS / f"{name}.json").read_text())["runs"]


def show(*rows: Iterable[object]) -> None:
    """As a Markdown table. The first row is its head."""
    head, *body = ([str(cell) for cell in row] for row in rows)
    for cells in (head, ["---"] * len(head), *body):
        print(f"| {' | '.join(cells)} |", flush=True)
