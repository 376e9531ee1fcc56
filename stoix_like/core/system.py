"""What an algorithm must provide, and the settings that all algorithms share."""

import copy
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Literal, Self, TypeVar

import numpy as np
from jax import Array

from stoix_like.core.environment import EnvSpec
from stoix_like.core.recordings import Lesson, Windows
from stoix_like.core.records import Agent, Key, Metrics, Observation, Rollout, Tree
from stoix_like.core.settings import float_settings, group, setting
from stoix_like.core.simulator import World


@dataclass(frozen=True)
class SystemConfig:
    """Fields declared as `float` are traced: changing one needs no new compilation."""

    name: str = setting("", "The system. Set by the command.")
    gamma: float = setting(0.99, "Discount per step.", least=0, most=1)
    learning_rate: float = setting(1e-3, "AdamW step size of the network.", least=0)
    anneal: bool = setting(False, "Lower the learning rate linearly to 0 over `anneal_steps`.")
    weight_decay: float = setting(0.0, "AdamW weight decay of the network.", least=0)
    max_grad_norm: float = setting(1.0, "The network's gradient is clipped to this norm.", above=0)
    rollout_length: int = setting(8, "Steps per environment between learning phases.", least=1)
    normalise_observations: bool = setting(True, "Standardise observations by running statistics.")
    normalise_values: bool = setting(True, "Standardise the critic's targets (PopArt).")
    value_rate: float = setting(3e-3, "How fast value statistics forget.", above=0, most=1)
    critic_weight: float = setting(1.0, "Weight of the critic's loss.", least=0)
    ema_decay: float | None = setting(
        None,
        "Evaluate and export a moving average of the weights, with this decay per gradient step.",
        least=0,
        most=0.999999,
    )

    def least_sizes(self, num_envs: int) -> dict[str, int]:
        """By name, the smallest values of the sizes that must grow with `num_envs`."""
        return {}


@dataclass(frozen=True)
class NetworkConfig:
    name: str = setting("shared", "A named set of the settings below: `network=NAME`.")
    shared: bool = setting(True, "One torso for both heads, or one for each.")
    torso: tuple[int, ...] = setting((64, 64), "Widths of the torso's layers.", least=1)
    action_head: tuple[int, ...] = setting((), "Hidden widths of the policy head.", least=1)
    critic_head: tuple[int, ...] = setting((64, 64), "Hidden widths of the critic head.", least=1)
    activation: Literal["relu", "silu", "elu", "gelu", "tanh"] = setting("relu", "Nonlinearity.")
    layer_norm: bool = setting(False, "LayerNorm before every activation.")
    compute_dtype: Literal["float32", "bfloat16"] = setting(
        "float32", "Of the hidden layers' arithmetic. Weights, outputs and losses stay float32."
    )
    channels: tuple[int, ...] = setting((16, 32, 32), "Of the convolutions of an image.", least=1)
    memory: Literal["gru", "lstm"] | None = setting(None, "A recurrent layer after the torso.")
    memory_size: int = setting(64, "Width of that layer.", least=1)
    module: str | None = setting(None, "A Flax module in the torso's place, as MODULE:CLASS.")
    kwargs: dict[str, Any] = group("For that module's constructor: `network.kwargs.X=`.")
    initial_scale: float = setting(0.7, "Starting deviation of a Gaussian policy.", above=0)
    min_scale: float = setting(0.1, "Added to that deviation, so exploration never ends.", above=0)


@dataclass(frozen=True)
class Mode:
    """How a system is asked to act."""

    training: bool = False
    greedy: bool = False
    search: bool = False  # In an evaluation. In training, a system that can search always does.


class Player(ABC):
    """Whatever can act: a system, or a policy that has left its system behind."""

    spec: EnvSpec
    searches: ClassVar[bool] = False  # Whether `act` looks ahead in its `world`.

    @abstractmethod
    def act(
        self, params: Tree, obs: Observation, key: Key, mode: Mode, world: World | None
    ) -> tuple[Array, Tree]:
        """For one environment: an action (indices, or a vector in [-1, 1]) and what to record.

        `world` is None where the task has no pure simulator.
        """

    def blank_memory(self) -> Tree:
        """Zeros: the `memory` of an episode's first observation. None if there is no memory."""
        return None

    def recall(self, params: Tree, obs: Observation, mode: Mode) -> Tree:
        """For one environment: the `memory` of the observation that follows `obs`."""
        return None

    @property
    def floats(self) -> dict[str, np.float32]:
        """The settings that reach a compiled program as arguments."""
        return {}

    def with_floats(self, floats: Mapping[str, Array]) -> Self:
        """This player with those settings replaced by traced values."""
        return self


C = TypeVar("C", bound=SystemConfig)


class System(Player, Generic[C]):
    """An algorithm as pure functions. The runtime adds the environment and device axes."""

    Config: ClassVar[type[SystemConfig]]

    def __init__(self, config: C, network: NetworkConfig, spec: EnvSpec, num_envs: int) -> None:
        """Raises `UsageError` for settings that do not go together. Makes no arrays."""
        self.config, self.spec, self.num_envs = config, spec, num_envs

    @abstractmethod
    def init(self, key: Key) -> Agent:
        """The agent before any experience, with a buffer for all `num_envs` environments."""

    def remember(self, agent: Agent, rollout: Rollout) -> Agent:
        """Takes in this device's share of a rollout. Runs before `learn`, and during warm-up."""
        return agent

    @abstractmethod
    def learn(
        self, agent: Agent, rollout: Rollout, key: Key, progress: Array
    ) -> tuple[Agent, Metrics]:
        """One learning phase on one device, which must leave `params` the same on all of them.

        `key` differs between devices. `progress` runs from 0 to 1 over the annealing schedule.
        A metric is a scalar, or a vector with an entry for each gradient step.
        """

    def lesson(self, fraction: float) -> Lesson | None:
        """What it wants of a dataset that fills `fraction` of its batches, if it can use one."""
        return None

    def study(
        self, agent: Agent, recorded: Windows, key: Key, progress: Array
    ) -> tuple[Agent, Metrics]:
        """In the place of `learn` where there is a dataset. Offline, `agent` has no buffer."""
        raise NotImplementedError

    @property
    def warmup_rollouts(self) -> int:
        """How many rollouts are only remembered, before the first that is learnt from."""
        return 0

    @property
    def floats(self) -> dict[str, np.float32]:
        return {name: np.float32(x) for name, x in float_settings(self.config).items()}

    def with_floats(self, floats: Mapping[str, Array]) -> Self:
        system = copy.copy(self)
        system.config = dataclasses.replace(self.config, **floats)  # type: ignore[arg-type]
        return system
