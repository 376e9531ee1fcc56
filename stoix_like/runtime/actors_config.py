"""The settings of Sebulba's actors."""

from dataclasses import dataclass

from stoix_like.core.settings import setting


@dataclass(frozen=True)
class ActorsConfig:
    threads: int = setting(1, "Actors, which share `num_envs` among them.", least=1, most=256)
    lag: int = setting(
        1, "Versions by which their parameters trail the learner's.", least=0, most=16
    )
    workers: int | None = setting(
        None,
        "Processes that step the environments; 0 for none. Default: by the task.",
        least=0,
        most=1024,
    )
    timeout: float = setting(60.0, "Seconds after which an environment counts as hung.", above=0)
    devices: tuple[int, ...] = setting(
        (), "Numbers of the devices that act. The learner has the others.", least=0
    )
    on_cpu: bool = setting(False, "Act on the host's CPU, and leave accelerators to the learner.")
