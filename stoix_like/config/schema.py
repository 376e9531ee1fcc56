"""The settings of a run, apart from those of its system and its network."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from stoix_like.core.errors import UsageError
from stoix_like.core.settings import group, setting
from stoix_like.core.system import NetworkConfig, SystemConfig
from stoix_like.runtime.actors_config import ActorsConfig
from stoix_like.runtime.cluster import ClusterConfig

MAX_STEPS = 10**15
MAX_SEED = 2**32 - 1
MAX_EPISODES = 100_000
MAX_MEMBERS = 4096

Precision = Literal["highest", "high", "default"]


@dataclass(frozen=True)
class EnvConfig:
    name: str = setting("", "The task, typed as `env=SUITE/NAME`.")
    kwargs: dict[str, Any] = group("For the suite's constructor: `env.kwargs.X=`.")
    precision: Precision = setting(
        "highest",
        "Of the simulator's matrix products. Lower ones can ruin physics on a GPU or TPU.",
    )


@dataclass(frozen=True)
class EvalConfig:
    every_steps: int = setting(
        10_000, "Steps between evaluations; 0 for only the last.", least=0, most=MAX_STEPS
    )
    episodes: int = setting(32, "Episodes in an evaluation.", least=1, most=MAX_EPISODES)
    greedy: bool = setting(True, "Take the policy's most likely action, or else sample it.")
    search: bool = setting(False, "Score the searching agent instead of its bare network (SPO).")
    max_steps: int | None = setting(
        None, "Cap on an episode's length. Default: the time limit, or else 10,000.", least=1
    )


@dataclass(frozen=True)
class CheckpointConfig:
    every_steps: int = setting(
        0, "Steps between saves; 0 for no such saves.", least=0, most=MAX_STEPS
    )
    every_seconds: float = setting(120.0, "Seconds between saves; 0 for no such saves.", least=0)
    keep_last: int = setting(2, "How many of the newest checkpoints are kept.", least=1)
    keep_best: int = setting(1, "How many with the best evaluation returns are kept.", least=0)
    replay: bool = setting(True, "Save the replay too. Without it a resume is not exact.")
    refill_steps: int = setting(
        0, "Without it: steps collected before learning goes on, if above the warm-up.", least=0
    )


@dataclass(frozen=True)
class LogConfig:
    every_steps: int = setting(
        0, "Steps between training lines, besides one at each evaluation.", least=0, most=MAX_STEPS
    )
    console: bool = setting(True, "Show the set-up, the progress and the summary.")
    tensorboard: bool = setting(False, "Also write metrics to `tensorboard/` in the run directory.")
    wandb: bool = setting(False, "Also send metrics to Weights & Biases.")
    wandb_project: str = setting("stoix-like", "The Weights & Biases project.")


@dataclass(frozen=True)
class DatasetConfig:
    name: str | None = setting(None, "A Minari id or folder to learn from, typed as `dataset=ID`.")
    offline: bool = setting(False, "Learn from it alone. Steps are then gradient steps.")
    fraction: float = setting(0.5, "Otherwise, its share of every batch.", above=0, most=1)
    statistics: Literal["moments", "quantiles", "running"] = setting(
        "moments",
        "Of observations: its mean and deviation, its 1% and 99% quantiles, or the run's own.",
    )
    memory_mb: int = setting(256, "The most of it that a process holds at once.", least=1)
    download: bool = setting(False, "Fetch it from Minari's remote if it is not here.")

    def __post_init__(self) -> None:
        if self.offline and self.statistics == "running":
            raise UsageError("dataset.statistics=running needs interaction: it cannot be offline.")


C = TypeVar("C", bound=SystemConfig)


@dataclass(frozen=True, kw_only=True)
class RunConfig(Generic[C]):
    seed: int = setting(0, "Decides everything that is random.", least=0, most=MAX_SEED)
    num_seeds: int = setting(
        1, "Train this many seeds, from `seed` up, in one program.", least=1, most=MAX_MEMBERS
    )
    seeds: tuple[int, ...] = setting(
        (), "Or else these seeds, in the place of those two keys.", least=0, most=MAX_SEED
    )
    grid: dict[str, Any] = group("Float settings to try with every seed: `grid.system.X=[A,B]`.")
    total_steps: int = setting(
        200_000,
        "Environment steps for each seed, over all devices and hosts.",
        least=1,
        most=MAX_STEPS,
    )
    num_envs: int = setting(16, "Environments, over all devices.", least=1, split=True)
    preset: Literal["cpu", "accelerator"] | None = setting(
        None, "Which sizes to start from. Default: by the back end."
    )
    run_dir: str | None = setting(
        None, "Where the run lives, and resumes from. Default: a new folder under `runs/`."
    )
    init_from: str | None = setting(
        None, "A run, checkpoint or export whose network and weights a new run starts from."
    )
    allow: tuple[str, ...] = setting((), "Modules that saved settings may have imported.")
    stop_at_return: float | None = setting(None, "Stop at the first evaluation that reaches this.")
    anneal_steps: int | None = setting(
        None,
        "Length of annealing. Default: `total_steps` at first launch.",
        least=1,
        most=MAX_STEPS,
    )
    compile_for: str | None = setting(
        None, "Compile for a TPU slice such as `v5e:2x4`, report what it needs, and stop."
    )
    env: EnvConfig = EnvConfig()
    system: C
    network: NetworkConfig = NetworkConfig()
    dataset: DatasetConfig = DatasetConfig()
    actors: ActorsConfig = ActorsConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    log: LogConfig = LogConfig()
    cluster: ClusterConfig = ClusterConfig()

    @property
    def step_unit(self) -> str:
        return "gradient steps" if self.dataset.offline else "environment steps"

    def as_saved(self) -> dict[str, Any]:
        """Without where the run happens to be, and without whom its owner trusts."""
        left_out = ("run_dir", "allow", "cluster", "compile_for")
        return {key: x for key, x in dataclasses.asdict(self).items() if key not in left_out}
