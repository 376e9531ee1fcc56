"""The settings of a run, apart from those of its system and its network."""

import dataclasses
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Generic, Literal, TypeVar

from stoix_like.core.errors import UsageError
from stoix_like.core.settings import free_keys, nest_keys, section, setting, settings_with
from stoix_like.core.system import NetworkConfig, SystemConfig
from stoix_like.platform.cluster import ClusterConfig

MAX_STEPS = 10**15
MAX_SEED = 2**32 - 1
MAX_EPISODES = 100_000
MAX_MEMBERS = 4096

Precision = Literal["highest", "high", "default"]


@dataclass(frozen=True)
class EnvConfig:
    """The `env.*` settings: which task, and how it is made."""

    name: str = setting("", "The task, typed as `env=SUITE/NAME`.", sweep_key="envs")
    kwargs: dict[str, Any] = free_keys("Arguments of the task's constructor: `env.kwargs.X=`.")
    precision: Precision = setting(
        "highest", "The simulator's matrix precision. Lower ones can ruin physics on a GPU or TPU."
    )
    _: KW_ONLY
    critic_only: tuple[str, ...] | None = setting(
        None, "Keys of a Dict observation that only the critic sees. Default: `privileged_state`."
    )
    max_instances: int | None = setting(
        None,
        "The most instances of a host task that may be open at once, as with one licence or robot.",
        least=1,
        adjustable=True,
        defines_method=False,
    )
    metrics: dict[str, Any] = free_keys(
        "Log an entry of the task's `info` for each episode: `env.metrics.NAME=last`, or `mean`,"
        " `sum` or `max`.",
        defines_method=False,
    )
    reward_clip: float | None = setting(
        None, "Learn from rewards clipped to this size. Returns are logged unclipped.", above=0
    )
    success: Literal["last", "any"] | None = setting(
        None, "Count a success reported on an episode's `last` step (the default), or on `any`."
    )
    schedule: dict[str, Any] = free_keys(
        "A curriculum, read when an episode starts: `env.schedule.X=[[STEP,VALUE],...]`."
    )
    randomise: str | None = setting(
        None, "Draw each episode's physics: `true` for Playground's way, or MODULE:FUNCTION."
    )

    @property
    def randomiser(self) -> str | None:
        """`randomise` in one spelling: "true", a function's name, or None."""
        given = self.randomise or "false"
        return {"true": "true", "false": None}.get(given.lower(), given)

    @property
    def code(self) -> list[str]:
        """The names of the task and of its randomiser. One with a colon is the user's code."""
        return [self.name.partition("/")[2], self.randomiser or ""]

    def with_kwargs(self, kwargs: Mapping[str, Any]) -> "EnvConfig":
        """With other arguments. One that has a schedule becomes that schedule's constant value."""
        fixed = {name: x for name, x in kwargs.items() if self.schedule.get(name) is not None}
        others = {name: x for name, x in kwargs.items() if name not in fixed}
        return dataclasses.replace(
            self, kwargs=self.kwargs | others, schedule=self.schedule | fixed
        )


@dataclass(frozen=True)
class EvalConfig:
    """The `eval.*` settings: when and how the policy is scored during training."""

    every_steps: int = setting(
        10_000,
        "Steps between evaluations; 0 for only the last.",
        least=0,
        most=MAX_STEPS,
        compiled=False,
    )
    episodes: int = setting(32, "Episodes in an evaluation.", least=1, most=MAX_EPISODES)
    greedy: bool = setting(
        True, "Take the policy's most likely action, or else sample it.", defines_method=True
    )
    # Scores with and without search could not be ranked together, so a resume cannot change it.
    search: bool = setting(
        False,
        "Score the searching agent instead of its bare network (SPO).",
        adjustable=False,
        defines_method=True,
    )
    max_steps: int | None = setting(
        None,
        "Cap on an episode's length. Default: the time limit, or else 10,000.",
        least=1,
        defines_method=True,
    )
    _: KW_ONLY
    env_kwargs: dict[str, Any] = free_keys(
        "What evaluations have in place of `env.kwargs.X`: `eval.env_kwargs.X=`.",
        adjustable=False,
        defines_method=True,
    )
    randomise: bool = setting(
        True, "Apply `env.randomise` in evaluations too.", adjustable=False, defines_method=True
    )

    def env_of(self, env: EnvConfig) -> EnvConfig:
        """The settings of the task that evaluations play, in a run that trains on `env`."""
        env = env.with_kwargs(self.env_kwargs)
        return env if self.randomise else dataclasses.replace(env, randomise=None)


@dataclass(frozen=True)
class CheckpointConfig:
    """The `checkpoint.*` settings: when the learner state is saved, and what is kept."""

    every_steps: int = setting(
        0, "Steps between saves; 0 for no such saves.", least=0, most=MAX_STEPS
    )
    every_seconds: float = setting(120.0, "Seconds between saves; 0 for no such saves.", least=0)
    keep_last: int = setting(2, "How many of the newest checkpoints are kept.", least=1)
    keep_best: int = setting(1, "How many with the best evaluation returns are kept.", least=0)
    replay: bool = setting(True, "Save the replay too. Without it a resume is not exact.")
    refill_steps: int = setting(
        0, "Without a saved replay, steps that a resume collects before it learns.", least=0
    )
    _: KW_ONLY
    replay_in_best: bool = setting(
        True, "Save the replay also in a checkpoint that is made only for its evaluation."
    )


@dataclass(frozen=True)
class LogConfig:
    """The `log.*` settings: where the metrics go, beside metrics.jsonl."""

    every_steps: int = setting(
        0, "Steps between training lines, besides one at each evaluation.", least=0, most=MAX_STEPS
    )
    console: bool = setting(True, "Show the set-up, the progress and the summary.")
    tensorboard: bool = setting(False, "Also write metrics to `tensorboard/` in the run directory.")
    wandb: bool = setting(False, "Also send metrics to Weights & Biases.")
    wandb_project: str = setting("stoix-like", "The Weights & Biases project.", text=True)
    _: KW_ONLY
    wandb_entity: str | None = setting(None, "Its team. Default: your own account.", text=True)
    wandb_name: str | None = setting(
        None, "The run's name there. Default: its folder's.", text=True
    )
    wandb_group: str | None = setting(None, "The run's group there.", text=True)
    wandb_tags: tuple[str, ...] = setting((), "The run's tags there.")
    profile: int = setting(
        0,
        "Write a profiler's trace of this many iterations to `profile/`, once learning has begun.",
        least=0,
        most=100,
        saved=False,
    )


@dataclass(frozen=True)
class DatasetConfig:
    """The `dataset.*` settings, for learning from recorded episodes."""

    name: str | None = setting(
        None, "A Minari id or folder to learn from, typed as `dataset=ID`.", text=True
    )
    offline: bool = setting(False, "Learn from the dataset alone. Steps are then gradient steps.")
    fraction: float = setting(
        0.5, "The dataset's share of every batch, unless offline.", above=0, most=1
    )
    statistics: Literal["moments", "quantiles", "running"] = setting(
        "moments",
        "Standardise observations by the dataset's moments, by its quantiles, or by the run's own.",
    )
    memory_mb: int = setting(
        256, "The most of the dataset that a process holds in memory.", least=1
    )
    download: bool = setting(
        False, "Download the dataset if it is missing.", adjustable=True, defines_method=False
    )

    def __post_init__(self) -> None:
        if self.offline and self.statistics == "running":
            raise UsageError("dataset.statistics=running needs interaction: it cannot be offline.")


@dataclass(frozen=True)
class ActorsConfig:
    """The `actors.*` settings, for tasks that are not written in JAX."""

    threads: int = setting(
        1, "Actor threads, which share `num_envs` among them.", least=1, most=256
    )
    lag: int = setting(
        1,
        "Learning phases by which actors trail the learner.",
        least=0,
        most=16,
        adjustable=False,
        defines_method=True,
    )
    workers: int | None = setting(
        None, "Processes that step environments; 0 for none. Default: by task.", least=0, most=1024
    )
    timeout: float = setting(60.0, "Seconds after which one reset or step counts as hung.", above=0)
    devices: tuple[int, ...] = setting(
        (), "Numbers of the devices that act. The learner has the others.", least=0
    )
    on_cpu: bool = setting(False, "Act on the host's CPU, and leave accelerators to the learner.")


C = TypeVar("C", bound=SystemConfig)
_SEED: dict[str, Any] = {"compiled": False, "defines_method": False, "sweep_key": "seeds"}
_HOST_ONLY: dict[str, Any] = {"compiled": False, "adjustable": True}  # Read by the outer loop.


@dataclass(frozen=True, kw_only=True)
class RunConfig(Generic[C]):
    """Every setting of a run."""

    seed: int = setting(0, "Decides everything that is random.", least=0, most=MAX_SEED, **_SEED)
    num_seeds: int = setting(
        1, "Train this many seeds, from `seed` up, together.", least=1, most=MAX_MEMBERS, **_SEED
    )
    seeds: tuple[int, ...] = setting(
        (), "A list of seeds, instead of `seed` and `num_seeds`.", least=0, most=MAX_SEED, **_SEED
    )
    grid: dict[str, Any] = free_keys(
        "Float settings to try with every seed: `grid.system.X=[A,B]`.",
        **_SEED | {"sweep_key": "grid"},
    )
    total_steps: int = setting(
        200_000,
        "Environment steps for each seed, over all devices and hosts.",
        least=1,
        most=MAX_STEPS,
        **_HOST_ONLY,
    )
    num_envs: int = setting(16, "Environments, over all devices.", least=1, split=True)
    preset: Literal["cpu", "accelerator", "large", "quick"] | None = setting(
        None,
        "Which presets to start from. Default: `cpu` or `accelerator`, by the hardware.",
        defines_method=False,
    )
    run_dir: str | None = setting(
        None,
        "Where the run lives, and resumes from. Default: a new folder under `runs/`.",
        **_HOST_ONLY,
        saved=False,
        per_process=True,
        text=True,
        sweep_key="run_dir=",
    )
    init_from: str | None = setting(
        None, "A run, checkpoint or export whose network a new run starts from.", text=True
    )
    allow: tuple[str, ...] = setting(
        (),
        "Modules of yours that may be imported if the saved run names them.",
        adjustable=True,
        saved=False,
        sweep_key="allow=",
    )
    stop_at_return: float | None = setting(
        None, "Stop at the first evaluation that reaches this return.", **_HOST_ONLY
    )
    max_seconds: float | None = setting(
        None, "Evaluate, save and finish after this long, over all launches.", above=0, **_HOST_ONLY
    )
    anneal_steps: int | None = setting(
        None,
        "Steps over which the learning rate is annealed. Default: the first `total_steps`.",
        least=1,
        most=MAX_STEPS,
        **_HOST_ONLY,
    )
    deterministic: bool = setting(
        False,
        "On a GPU, use only kernels that give the same bits every time, as other devices do.",
        adjustable=True,
        defines_method=False,
    )
    compile_effort: Literal["full", "low", "least"] = setting(
        "full",
        "On a CPU, less effort makes a run start sooner and then step more slowly.",
        adjustable=True,
        defines_method=False,
    )
    overlap_kernels: bool = setting(
        False,
        "On a single GPU, run independent kernels at once. It is faster, and needs more memory.",
        adjustable=True,
        defines_method=False,
    )
    compile_for: str | None = setting(
        None,
        "Compile for GPUs or TPUs, such as `h100:8` or `v5e:2x4`, report the needs, and stop.",
        adjustable=True,
        saved=False,
        sweep_key="the training command",
    )
    env: EnvConfig = EnvConfig()
    system: C
    network: NetworkConfig = NetworkConfig()
    dataset: DatasetConfig = DatasetConfig()
    actors: ActorsConfig = section(ActorsConfig(), adjustable=True, defines_method=False)
    eval: EvalConfig = section(EvalConfig(), adjustable=True, defines_method=False)
    checkpoint: CheckpointConfig = section(CheckpointConfig(), **_HOST_ONLY, defines_method=False)
    log: LogConfig = section(LogConfig(), **_HOST_ONLY, defines_method=False)
    cluster: ClusterConfig = section(
        ClusterConfig(), adjustable=True, saved=False, per_process=True, sweep_key="engine"
    )

    @property
    def step_unit(self) -> str:
        """What `total_steps` counts."""
        return "gradient steps" if self.dataset.offline else "environment steps"

    def as_saved(self) -> dict[str, Any]:
        """The contents of config.yaml, which say neither where the run is nor whom it trusts."""
        return nest_keys(settings_with(self, "saved"))
