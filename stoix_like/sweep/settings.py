"""The keys of a sweep file. Each can also be given on the command line, which wins."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from stoix_like.config import presets
from stoix_like.config.schema import MAX_EPISODES, MAX_MEMBERS, MAX_SEED
from stoix_like.core.errors import UsageError, unknown
from stoix_like.core.settings import NAMED_GROUPS, free_keys, nest_keys, parse, setting
from stoix_like.storage import files, typed_yaml

MAX_JOBS = 30_000
MAX_WORKERS = 4096


@dataclass(frozen=True)
class Rule:
    """Settings for some of the systems and tasks. A later rule overrides an earlier one."""

    systems: tuple[str, ...] = setting((), "Those that it applies to. Default: all.")
    envs: tuple[str, ...] = setting((), "Likewise. `brax/*` is a whole suite.")
    overrides: dict[str, Any] = free_keys("More overrides.")
    grid: dict[str, Any] = free_keys("More of the grid.")
    skip: bool = setting(False, "Leave these out.")


@dataclass(frozen=True)
class FinalEvaluation:
    episodes: int = setting(100, "For each member, on a fresh seed.", least=1, most=MAX_EPISODES)
    greedy: bool = setting(True, "Take the policy's most likely action, or else sample it.")
    search: bool = setting(False, "Let a system that can search do so.")


@dataclass(frozen=True)
class Workers:
    """How many jobs of each class run at once."""

    accelerator: int | None = setting(
        None,
        "Training and evaluation. Default: one for each GPU, chip or else core; on Slurm 16.",
        least=1,
        most=MAX_WORKERS,
    )
    cpu: int = setting(2, "Diagnosis and selection.", least=1, most=MAX_WORKERS)
    io: int = setting(1, "The report.", least=1, most=MAX_WORKERS)


@dataclass(frozen=True)
class RayConfig:
    address: str | None = setting(None, "Of a cluster, or `auto`. Default: start a local Ray.")
    cpus: float = setting(1.0, "For each training job.", least=0)
    gpus: float | None = setting(None, "Likewise. Default: 1 if the cluster has any.", least=0)
    tpus: float | None = setting(None, "Chips, likewise.", least=0)


@dataclass(frozen=True)
class SlurmConfig:
    partition: str | None = setting(None, "For training jobs.")
    cpu_partition: str | None = setting(None, "For the others. Default: the same.")
    minutes: int = setting(240, "Time limit, at which a job saves and is requeued.", least=1)
    cpus: int = setting(2, "For each training job.", least=1)
    gpus: int = setting(0, "Likewise.", least=0)
    options: dict[str, Any] = free_keys("For sbatch: `slurm.options.account=lab`.")


@dataclass(frozen=True)
class SweepConfig:
    systems: tuple[str, ...] = setting((), "Names, or MODULE:CLASS for your own.")
    envs: tuple[str, ...] = setting((), "Tasks, as SUITE/NAME.")
    seeds: tuple[int, ...] = setting((0,), "Trained with all settings.", least=0, most=MAX_SEED)
    overrides: dict[str, Any] = free_keys("Keys of the training command, for every job.")
    grid: dict[str, Any] = free_keys("Such keys, each with a list of values to try.")
    rules: tuple[Rule, ...] = setting((), "Overrides and grids for some systems or tasks.")
    max_members: int = setting(
        256, "A larger population is split along its grid.", least=1, most=MAX_MEMBERS
    )
    evaluation: FinalEvaluation = FinalEvaluation()
    bounds: dict[str, Any] = free_keys("By task, the returns that the report takes as 0 and 1.")
    engine: Literal["local", "ray", "slurm"] = setting("local", "What runs the jobs.")
    workers: Workers = Workers()
    retries: int = setting(3, "Of a job that keeps being killed without progress.", least=0)
    ray: RayConfig = RayConfig()
    slurm: SlurmConfig = SlurmConfig()


@dataclass(frozen=True)
class Invocation:
    """What only the command line can say."""

    run_dir: str | None = setting(
        None, "The sweep's folder. The same command resumes it.", text=True
    )
    dry_run: bool = setting(False, "Print the plan, and write nothing.")
    allow: tuple[str, ...] = setting((), "Modules of yours that the file may have imported.")


# Below these, names are someone else's, and keep their letter case and their dots.
_FOREIGN = ("bounds", "slurm.options")


def read(text: str, typed: Mapping[str, Any]) -> SweepConfig:
    """`text` is a path, or the name of a sweep that is shipped."""
    path, shipped = files.path_of(text), presets.shipped_sweeps()
    if not path.exists():
        if "/" in text or "." in text:
            raise UsageError(f"{text} does not exist.")
        if text.lower() not in shipped:
            raise unknown("file or shipped sweep", text, sorted(shipped))
        path = files.path_of(str(shipped[text.lower()]))
    values = _flat(typed_yaml.read(path)) | _flat(typed)
    rules = values.get(("rules",), [])
    values[("rules",)] = [
        nest_keys(_flat(x)) for x in (rules if isinstance(rules, list) else [rules])
    ]
    config = parse(SweepConfig, nest_keys(values))
    for key in ("systems", "envs", "seeds"):
        if not getattr(config, key):
            raise UsageError(f"{text} names no {key}.")
    return config


def _flat(values: Any) -> dict[tuple[str, ...], Any]:
    """By path, however keys are dotted, nested or capitalised. An empty section says nothing."""
    if not isinstance(values, Mapping):
        raise UsageError(f"a rule has keys and values, and {values!r} does not.")
    flat: dict[tuple[str, ...], Any] = {}
    for path, value in _leaves(values, ()):
        if path in flat:
            raise UsageError(f"{'.'.join(path)} is given twice.")
        flat[path] = value
    for path in flat:
        for group in (path[:end] for end in range(1, len(path)) if path[:end] in flat):
            raise UsageError(f"{'.'.join(group)} is given both a value and keys.")
    return {path: x for path, x in flat.items() if x is not None or len(path) > 1}


def _leaves(values: Mapping, prefix: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in values.items():
        path, rest = prefix, str(key).strip()
        while rest:
            name, _, rest = (rest, "", "") if ".".join(path) in _FOREIGN else rest.partition(".")
            path += (name if "kwargs" in path or ".".join(path) in _FOREIGN else name.lower(),)
        if isinstance(value, Mapping):
            yield from _leaves(value, path)
        else:
            short = len(path) == 2 and path[0] in ("overrides", "grid") and path[1] in NAMED_GROUPS
            yield (*path, "name") if short else path or ("",), value
