"""What a user can say about which policy to open, and how."""

from dataclasses import dataclass
from typing import Any

from etils.epath import Path

from stoix_like.config.schema import MAX_EPISODES, MAX_SEED, Precision
from stoix_like.core.errors import UsageError, unknown
from stoix_like.core.settings import free_keys, setting, settings_with
from stoix_like.core.system import System


@dataclass(frozen=True)
class OtherEnv:
    name: str = setting("", "Another task with the same spaces. Default: the policy's own.")
    kwargs: dict[str, Any] = free_keys("For the suite's constructor: `env.kwargs.X=`.")
    precision: Precision | None = setting(None, "Of the simulator. Default: as in training.")


@dataclass(frozen=True)
class Request:
    checkpoint: str | None = setting(None, "`last` (the default), `best` or a step.", text=True)
    member: int | None = setting(None, "Of a population, counted from 0. Default: 0.", least=0)
    ema: bool = setting(True, "Use the moving average of the weights, where the run kept one.")
    allow: tuple[str, ...] = setting((), "Modules of yours that the policy may have imported.")
    env: OtherEnv = OtherEnv()
    network: dict[str, Any] = free_keys("For a checkpoint without settings: `network.activation=`.")

    def search_settings(self, system: type[System]) -> dict[str, Any]:
        return {}

    def choose_step(self, path: Path, steps: list[int], best: int | None) -> int | None:
        """The step that `checkpoint=` names, or None for the newest that can be read."""
        choice = (self.checkpoint or "last").lower().replace("_", "")
        if not steps:
            raise UsageError(f"{path} has no checkpoint yet.")
        if choice == "best" and best is None:
            raise UsageError(f"no checkpoint in {path} was evaluated, so none is the best.")
        by_name = {**{str(step): step for step in steps}, "last": None, "best": best}
        if choice not in by_name:
            known = ", ".join(by_name)
            raise UsageError(f"{path} has no checkpoint={self.checkpoint}. It has: {known}.")
        return by_name[choice]

    def choose_member(self, path: Path, count: int) -> int:
        if (self.member or 0) >= count:
            has = f"members 0 to {count - 1}" if count > 1 else "one agent"
            raise UsageError(f"{path} has {has}, so member={self.member} cannot apply.")
        return self.member or 0

    def refuse_choice(self, path: Path, step: int | None) -> None:
        if self.checkpoint and self.checkpoint.lower() not in ("last", str(step)):
            raise UsageError(
                f"{path} is one checkpoint, so checkpoint={self.checkpoint} cannot apply."
            )

    def refuse_network(self, path: Path) -> None:
        for key in self.network:
            raise UsageError(f"network.{key} cannot apply, as {path} records its own network.")


@dataclass(frozen=True)
class StartRequest(Request):
    """For `init_from`, where `network` describes the new run too."""

    def refuse_network(self, path: Path) -> None:
        return None


@dataclass(frozen=True)
class PlayRequest(Request):
    episodes: int | None = setting(
        None, "How many. Default: as in the run's own evaluations.", least=1, most=MAX_EPISODES
    )
    seed: int | None = setting(
        None, "Default: the run's, which repeats its own episodes.", least=0, most=MAX_SEED
    )
    greedy: bool = setting(True, "Take the policy's most likely action, or else sample it.")
    search: bool = setting(False, "Score the searching agent instead of its bare network (SPO).")
    system: dict[str, Any] = free_keys("Search settings: `system.num_particles=64`.")
    max_steps: int | None = setting(
        None, "Cap on an episode's length, as `eval.max_steps`.", least=1
    )

    def search_settings(self, system: type[System]) -> dict[str, Any]:
        """Those that were typed, checked."""
        if (self.search or self.system) and not system.searches:
            asked = "search=true" if self.search else f"system.{next(iter(self.system))}"
            name = system.Config.name or system.__name__
            raise UsageError(f"{asked} needs a system that searches, and {name} does not.")
        for key in self.system:
            if key not in (known := settings_with(system.Config(), "acting")):
                raise unknown("search setting", f"system.{key}", (f"system.{x}" for x in known))
            if not self.search:
                raise UsageError(
                    f"system.{key} has no effect on the bare network. Add search=true."
                )
        return self.system


@dataclass(frozen=True)
class EvaluateRequest(PlayRequest):
    video: str | None = setting(
        None, "Film the first episode into a .gif, .mp4 or .html file.", text=True
    )
