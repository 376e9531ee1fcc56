"""The settings of a sweep, and how they are read from its YAML file.

Every key of the file can also be given on the command line, which takes precedence.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from stoix_like.config import presets
from stoix_like.config.schema import MAX_EPISODES, MAX_MEMBERS, MAX_SEED
from stoix_like.core.errors import UsageError, unknown
from stoix_like.core.settings import NAMED_GROUPS, free_keys, nest_keys, parse, setting
from stoix_like.report import names
from stoix_like.storage import files, user_yaml

MAX_JOBS = 30_000
MAX_WORKERS = 4096
_VERBATIM = ("bounds", "names", "slurm.options")  # Keys under these keep their case and their dots.
_USERS_KEYS = {"kwargs", "env_kwargs", "metrics", "schedule"}  # Keys under these keep their case.


@dataclass(frozen=True)
class Rule:
    """Settings for some of the systems and tasks. A later rule overrides an earlier one."""

    systems: tuple[str, ...] = setting((), "The systems that the rule covers. Default: all.")
    envs: tuple[str, ...] = setting((), "The tasks, or `brax/*` for a suite. Default: all.")
    overrides: dict[str, Any] = free_keys("Overrides for these systems and tasks.")
    grid: dict[str, Any] = free_keys("Grid keys for these systems and tasks.")
    skip: bool = setting(False, "Do not run these systems on these tasks.")
    variants: tuple[str, ...] = setting((), "Cover only these variants, and override them.")


@dataclass(frozen=True)
class Variant:
    """A system with settings of its own, which has a column to itself in the report."""

    system: str = setting("", "The system by name, or as MODULE:CLASS for your own.")
    overrides: dict[str, Any] = free_keys("Overrides for this variant, which win over the rules.")
    grid: dict[str, Any] = free_keys("Grid keys for this variant.")


@dataclass(frozen=True)
class FinalEvaluation:
    """How each member is scored after training, on a seed that training did not use."""

    episodes: int = setting(
        100, "Episodes for each member, on a fresh seed.", least=1, most=MAX_EPISODES
    )
    greedy: bool = setting(True, "Take the policy's most likely action, or else sample it.")
    search: bool = setting(False, "Act by search, if the system has one.")


@dataclass(frozen=True)
class Workers:
    """How many jobs of each resource class run at once."""

    accelerator: int | None = setting(
        None,
        "Training and evaluation jobs at once. Default: one per GPU, TPU or core; on Slurm 16.",
        least=1,
        most=MAX_WORKERS,
    )
    cpu: int = setting(2, "Diagnosis and selection jobs at once.", least=1, most=MAX_WORKERS)
    io: int = setting(1, "Report jobs at once.", least=1, most=MAX_WORKERS)


@dataclass(frozen=True)
class RayConfig:
    """The `ray.*` settings, for `engine=ray`."""

    address: str | None = setting(None, "A cluster's address, or `auto`. Default: a local Ray.")
    cpus: float = setting(1.0, "CPUs for each training job.", least=0)
    gpus: float | None = setting(None, "GPUs per training job. Default: 1 if Ray has any.", least=0)
    tpus: float | None = setting(None, "TPUs per training job. Default: 1 if Ray has any.", least=0)


@dataclass(frozen=True)
class SlurmConfig:
    """The `slurm.*` settings, for `engine=slurm`."""

    partition: str | None = setting(None, "The partition for training and evaluation jobs.")
    cpu_partition: str | None = setting(None, "The partition for other jobs. Default: the same.")
    minutes: int = setting(240, "Time limit, at which a job saves and is requeued.", least=1)
    cpus: int = setting(2, "CPUs for each training job.", least=1)
    gpus: int = setting(0, "GPUs for each training job.", least=0)
    options: dict[str, Any] = free_keys("Options for sbatch, as in `slurm.options.account=lab`.")


@dataclass(frozen=True)
class SweepConfig:
    """Everything that a sweep file can say: what to train, how to score it and where to run it."""

    systems: tuple[str, ...] = setting((), "The systems by name, or as MODULE:CLASS for your own.")
    envs: tuple[str, ...] = setting((), "Tasks, as SUITE/NAME.")
    seeds: tuple[int, ...] = setting((0,), "Seeds for each grid point.", least=0, most=MAX_SEED)
    overrides: dict[str, Any] = free_keys("Keys of the training command, for every job.")
    grid: dict[str, Any] = free_keys("Keys of the training command, each with values to try.")
    rules: tuple[Rule, ...] = setting((), "Overrides and grids for some systems or tasks.")
    max_members: int = setting(
        256, "A larger population is split along its grid.", least=1, most=MAX_MEMBERS
    )
    evaluation: FinalEvaluation = FinalEvaluation()
    bounds: dict[str, Any] = free_keys("By task, the returns that the report takes as 0 and 1.")
    engine: Literal["local", "ray", "slurm"] = setting("local", "Where the jobs run.")
    workers: Workers = Workers()
    retries: int = setting(3, "Retries of a job that is killed without making progress.", least=0)
    ray: RayConfig = RayConfig()
    slurm: SlurmConfig = SlurmConfig()
    variants: dict[str, Any] = free_keys(
        "By name, a `system` with its own `overrides` and `grid`. Each is a column of the report."
    )
    baselines: str | None = setting(
        None,
        "A CSV file of others' scores, with the columns method, env, seed and score.",
        text=True,
    )
    names: dict[str, Any] = free_keys("By task or system, the name that the report shows.")
    changed_code: Literal["warn", "retrain"] = setting(
        "warn", "What to do with a run whose code of yours has changed since it ran."
    )


@dataclass(frozen=True)
class Invocation:
    """The settings that can be given only on the command line."""

    run_dir: str | None = setting(None, "The sweep's folder. Use it again to resume.", text=True)
    dry_run: bool = setting(False, "Print the plan, and write nothing.")
    allow: tuple[str, ...] = setting((), "Your own modules that the sweep file may import.")


def read(text: str, overrides: Mapping[str, Any]) -> SweepConfig:
    """Reads the file or the shipped sweep that `text` names, and applies `overrides` to it."""
    path, shipped = files.path_of(text), presets.shipped_sweeps()
    if not path.exists():
        if "/" in text or "." in text:
            raise UsageError(f"{text} does not exist.")
        if text.lower() not in shipped:
            raise unknown("file or shipped sweep", text, sorted(shipped))
        path = files.path_of(str(shipped[text.lower()]))
    values = _flat(user_yaml.read(path))
    if isinstance(name := values.get(("baselines",)), str) and (path.parent / name).is_file():
        values[("baselines",)] = str(path.parent / name)
    values |= _flat(overrides)
    rules = values.get(("rules",), [])
    rules = rules if isinstance(rules, list) else [rules]
    values[("rules",)] = [nest_keys(_flat(rule)) for rule in rules]
    config = parse(SweepConfig, nest_keys(values))
    if not (config.systems or config.variants):
        raise UsageError(f"{text} names no systems and no variants.")
    for key in ("envs", "seeds"):
        if not getattr(config, key):
            raise UsageError(f"{text} names no {key}.")
    return config


def variants_of(config: SweepConfig) -> dict[str, Variant]:
    """The sweep's variants by name, checked."""
    variants = {}
    for name, given in config.variants.items():
        if not (isinstance(given, Mapping) and given.get("system")):
            raise UsageError(f"the variant {name} needs a system, as in {name}: {{system: mpo}}")
        filled = {key: value for key, value in given.items() if value is not None}
        variants[name] = parse(Variant, filled, f"variants.{name}.")
    return variants


def _flat(values: Any) -> dict[tuple[str, ...], Any]:
    """The values by key path, however keys are dotted, nested or capitalised.

    Empty sections are left out, and a key that is given twice is refused.
    """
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
    """Yields each value with its normalised path. `grid.network` means `grid.network.name`."""
    for key, value in values.items():
        path, rest = prefix, str(key).strip()
        if prefix == ("variants",):
            path, rest = (*prefix, names.tidied(key, "a variant's name")), ""
        while rest:
            verbatim = ".".join(path) in _VERBATIM
            name, _, rest = (rest, "", "") if verbatim else rest.partition(".")
            is_users = verbatim or path == ("variants",) or _USERS_KEYS & set(_within(path))
            path += (name if is_users else name.lower(),)
        is_empty_variant = not value and path[:-1] == ("variants",)
        if isinstance(value, Mapping) and not is_empty_variant:
            yield from _leaves(value, path)
        else:
            own = _within(path)
            short = len(own) == 2 and own[0] in ("overrides", "grid") and own[1] in NAMED_GROUPS
            yield (*path, "name") if short else path or ("",), value


def _within(path: tuple[str, ...]) -> tuple[str, ...]:
    """A key's path within its variant, if it is in one."""
    return path[2:] if path[:1] == ("variants",) else path
