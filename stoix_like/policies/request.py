"""The settings with which a user chooses a saved policy, and says how it is to be played."""

from dataclasses import dataclass
from typing import Any, Literal

from etils.epath import Path

from stoix_like.config.schema import MAX_EPISODES, MAX_SEED, Precision
from stoix_like.core.errors import UsageError, unknown
from stoix_like.core.settings import free_keys, setting, settings_with
from stoix_like.core.system import System


@dataclass(frozen=True)
class OtherEnv:
    """The `env.*` settings, which change the task that a policy plays."""

    name: str = setting("", "Another task with the same spaces. Default: the policy's own.")
    kwargs: dict[str, Any] = free_keys("Arguments of the task's constructor: `env.kwargs.X=`.")
    precision: Precision | None = setting(None, "The simulator's precision. Default: as trained.")
    max_instances: int | None = setting(
        None, "The most instances that may be open at once. Default: as trained.", least=1
    )
    metrics: dict[str, Any] = free_keys("More of the task's own metrics: `env.metrics.NAME=sum`.")
    success: Literal["last", "any"] | None = setting(
        None, "The steps on which a success counts. Default: as trained."
    )
    schedule: dict[str, Any] = free_keys("A value for `env.schedule.X=`. Default: its last.")
    randomise: str | None = setting(
        None, "`true`, `false` or MODULE:FUNCTION. Default: as in the run's evaluations."
    )


@dataclass(frozen=True)
class Request:
    """Which policy to open from a path: its checkpoint, its member and its weights."""

    checkpoint: str | None = setting(None, "`last` (the default), `best` or a step.", text=True)
    member: int | None = setting(None, "A population's member, from 0. Default: 0.", least=0)
    ema: bool = setting(True, "Use the moving average of the weights, where the run kept one.")
    allow: tuple[str, ...] = setting((), "Your modules that opening the policy may import.")
    env: OtherEnv = OtherEnv()
    network: dict[str, Any] = free_keys("Settings a checkpoint lacks: `network.activation=`.")

    def search_settings(self, system: type[System]) -> dict[str, Any]:
        """The `system.*` settings to override. Only a `PlayRequest` has any."""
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
        """The index that `member=` names, among `count` members."""
        if (self.member or 0) >= count:
            has = f"members 0 to {count - 1}" if count > 1 else "one agent"
            raise UsageError(f"{path} has {has}, so member={self.member} cannot apply.")
        return self.member or 0

    def refuse_choice(self, path: Path, step: int | None) -> None:
        """Refuses a `checkpoint=` that names another step, where `path` is a single checkpoint."""
        if self.checkpoint and self.checkpoint.lower() not in ("last", str(step)):
            asked = f"checkpoint={self.checkpoint}"
            raise UsageError(f"{path} is one checkpoint, so {asked} cannot apply.")

    def refuse_network(self, path: Path) -> None:
        """Refuses `network.*` settings, where `path` records its own network."""
        for key in self.network:
            raise UsageError(f"network.{key} cannot apply, as {path} records its own network.")


@dataclass(frozen=True)
class StartRequest(Request):
    """The request with which `init_from` opens the policy that a new run starts from."""

    def refuse_network(self, path: Path) -> None:
        """Accepts `network.*`, which here describes the new run too."""


@dataclass(frozen=True)
class PlayRequest(Request):
    """The settings that `stoix-like evaluate` and `stoix-like record` share."""

    episodes: int | None = setting(
        None, "Episodes to play. Default: as in the run's evaluations.", least=1, most=MAX_EPISODES
    )
    seed: int | None = setting(
        None, "Default: the run's seed, which repeats its evaluations.", least=0, most=MAX_SEED
    )
    greedy: bool = setting(True, "Take the policy's most likely action, or else sample it.")
    search: bool = setting(False, "Score the searching agent instead of its bare network (SPO).")
    system: dict[str, Any] = free_keys("Search settings: `system.num_particles=64`.")
    max_steps: int | None = setting(
        None, "The most steps in an episode. Default: the run's `eval.max_steps`.", least=1
    )

    def search_settings(self, system: type[System]) -> dict[str, Any]:
        """The `system.*` settings that were given. Each must belong to a search that is in use."""
        if (self.search or self.system) and not system.searches:
            asked = "search=true" if self.search else f"system.{next(iter(self.system))}"
            name = system.Config.name or system.__name__
            raise UsageError(f"{asked} needs a system that searches, and {name} does not.")
        for key in self.system:
            name = f"system.{key}"
            if key not in (known := settings_with(system.Config(), "acting")):
                raise unknown("search setting", name, (f"system.{x}" for x in known))
            if not self.search:
                raise UsageError(f"{name} has no effect on the bare network. Add search=true.")
        return self.system


@dataclass(frozen=True)
class EvaluateRequest(PlayRequest):
    """The settings of `stoix-like evaluate`."""

    checkpoint: str | None = setting(
        None, "`last` (the default), `best`, a step, or `all`.", text=True
    )
    member: int | Literal["all"] | None = setting(  # type: ignore[assignment]
        None, "A population's member, from 0, or `all`. Default: 0.", least=0
    )
    video: str | None = setting(
        None, "A .gif, .mp4 or .html file to film the first episode into.", text=True
    )
    overwrite: bool = setting(False, "Replace a file at `video` that no evaluation wrote.")
