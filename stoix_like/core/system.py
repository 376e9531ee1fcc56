"""What an algorithm must provide, and the settings that all algorithms share."""

import copy
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Generic, Literal, Self, TypeVar

import numpy as np
from jax import Array

from stoix_like.core.environment import EnvSpec, HostTask
from stoix_like.core.errors import UsageError
from stoix_like.core.recordings import SequenceBatch, SequenceSpec
from stoix_like.core.settings import float_settings, free_keys, setting
from stoix_like.core.simulator import Simulator, WorldModel
from stoix_like.core.types import Agent, Key, Metrics, Observation, Rollout, Tree


@dataclass(frozen=True)
class SystemConfig:
    """The settings that every system has. A system's own config is a subclass of this one.

    Fields declared as `float` reach the compiled program as arguments, so they are traced values
    inside `act` and `learn`, and changing one needs no new compilation.
    """

    name: str = setting("", "The system, which the command decides.", sweep_key="systems")
    gamma: float = setting(0.99, "Discount per step.", least=0, most=1)
    learning_rate: float = setting(1e-3, "AdamW step size of the network.", least=0)
    anneal: bool = setting(False, "Lower the learning rate linearly over `anneal_steps`.")
    weight_decay: float = setting(0.0, "AdamW weight decay of the network.", least=0)
    max_grad_norm: float = setting(1.0, "The network's gradient is clipped to this norm.", above=0)
    rollout_length: int = setting(8, "Steps per environment between learning phases.", least=1)
    normalise_observations: bool = setting(True, "Standardise observations by running statistics.")
    normalise_values: bool = setting(
        True, "Standardise the critic's targets (PopArt).", defines_critic=True
    )
    value_rate: float = setting(
        3e-3, "Step size of the statistics of the critic's targets.", above=0, most=1
    )
    critic_weight: float = setting(1.0, "Weight of the critic's loss.", least=0)
    ema_decay: float | None = setting(
        None,
        "Evaluate and export a moving average of the weights, with this decay per gradient step.",
        least=0,
        most=0.999999,
    )
    _: KW_ONLY
    anneal_to: float = setting(
        0.0, "The share of the learning rate that annealing ends at.", least=0, most=1
    )
    anneal_gamma: bool = setting(
        False, "Raise `gamma` over `anneal_steps` to 1 - 5 / the time limit, but not past 0.995."
    )
    preconditioner: Literal["soap"] | None = setting(
        None, "Run Adam in the eigenbasis of each kernel's gradients, which learns in fewer steps."
    )
    heavy_tails: bool = setting(
        False, "In standardising observations, do not magnify those that seldom change."
    )
    noise_hold: int = setting(
        1,
        "Acting keeps its random draws for up to this many steps in training.",
        least=1,
        most=4096,
    )
    hold_below: float | None = setting(
        None,
        "Use `noise_hold` only while a smaller share than this of recent steps has any reward.",
        above=0,
        most=1,
    )

    def least_sizes(self, num_envs: int) -> dict[str, int]:
        """By name, the smallest valid values of the sizes that must grow with `num_envs`."""
        return {}


@dataclass(frozen=True)
class NetworkConfig:
    """The `network.*` settings: the torso, the heads and the memory of an actor-critic."""

    name: str = setting(
        "shared", "A named set of the settings below: `network=NAME`.", defines_method=False
    )
    shared: bool = setting(True, "Whether the policy and the critic share one torso.")
    torso: tuple[int, ...] = setting((64, 64), "Widths of the torso's layers.", least=1)
    action_head: tuple[int, ...] = setting((), "Hidden widths of the policy head.", least=1)
    critic_head: tuple[int, ...] = setting((64, 64), "Hidden widths of the critic head.", least=1)
    activation: Literal["relu", "silu", "elu", "gelu", "tanh"] = setting(
        "relu", "The nonlinearity of the hidden layers."
    )
    layer_norm: bool = setting(False, "LayerNorm before every activation.")
    compute_dtype: Literal["float32", "bfloat16"] = setting(
        "float32", "The hidden layers compute in it. Weights, outputs and losses stay float32."
    )
    channels: tuple[int, ...] = setting(
        (16, 32, 32), "Channels of each convolution, for images.", least=1
    )
    memory: Literal["gru", "lstm"] | None = setting(None, "A recurrent layer after the torso.")
    memory_size: int = setting(64, "Width of the recurrent layer.", least=1)
    module: str | None = setting(None, "Your own Flax module as the torso, named as MODULE:CLASS.")
    kwargs: dict[str, Any] = free_keys(
        "Arguments of that module's constructor: `network.kwargs.X=`."
    )
    initial_scale: float = setting(0.7, "Initial standard deviation of a Gaussian policy.", above=0)
    min_scale: float = setting(
        0.1, "Added to the standard deviation, so that exploration never ends.", above=0
    )
    _: KW_ONLY
    unit_norm: bool = setting(
        False, "Keep each hidden unit's weights at length 1, with RMSNorm in place of LayerNorm."
    )
    q_heads: int = setting(1, "Critic heads of a system that learns Q.", least=1, most=10)
    encoder: Literal["halving", "grid", "nature", "impala"] = setting(
        "halving", "The convolutions for images. All but `halving` also take boards and grids."
    )
    embedding: int | None = setting(
        None, "Learn a vector of this size for each category, in place of a one-hot.", least=1
    )
    residual_blocks: int = setting(
        0, "Residual blocks after the torso's layers, as wide as the last.", least=0, most=100
    )


@dataclass(frozen=True)
class Mode:
    """How a system is asked to act."""

    training: bool = False  # Whether it collects experience, and so may explore.
    greedy: bool = False  # Whether it takes its most likely action.
    search: bool = False  # Whether it searches in an evaluation. In training it always does.


class Player(ABC):
    """Anything that can act in a task: a system, or an exported policy."""

    spec: EnvSpec
    searches: ClassVar[bool] = False  # Whether it can act by a search as well as by its network.

    @abstractmethod
    def act(
        self, params: Tree, obs: Observation, key: Key, mode: Mode, world: WorldModel | None
    ) -> tuple[Array, Tree]:
        """Chooses an action in one environment.

        Args:
            params: The agent's parameters.
            obs: One observation, without a batch axis.
            key: A random key.
            mode: Whether to explore, to be greedy or to search.
            world: The simulator and its state, for a search. None if the task is not in JAX.

        Returns:
            The action, as indices from 0 or as a vector [D] in [-1, 1], and a tree of arrays that
            `learn` will find in `rollout.extras`.
        """

    def blank_memory(self) -> Tree:
        """The recurrent state at the start of an episode, which is zeros. None without memory."""
        return None

    def recall(self, params: Tree, obs: Observation, mode: Mode) -> Tree:
        """The recurrent state after `obs` in one environment: the next observation's `memory`."""
        return None

    @property
    def traced_settings(self) -> dict[str, np.float32]:
        """The float settings, which reach a compiled program as arguments."""
        return {}

    def with_traced_settings(self, floats: Mapping[str, Array]) -> Self:
        """A copy of this player in which those settings are traced values."""
        return self


C = TypeVar("C", bound=SystemConfig)
_RENAMED = {"lesson": "sequence_spec", "study": "learn_with_dataset"}  # Since release 0.1.0.


class System(Player, Generic[C]):
    """An algorithm, written as pure functions. The runtime adds the environment and device axes.

    A subclass sets `Config` to its config class, and defines `init`, `act` and `learn`.
    """

    Config: ClassVar[type[SystemConfig]]

    def __init_subclass__(cls, **options: Any) -> None:
        """Lets a subclass override, and call, a renamed method under either of its names."""
        super().__init_subclass__(**options)
        for old, new in _RENAMED.items():
            own = next(vars(x) for x in cls.__mro__ if old in vars(x) or new in vars(x))
            if (old in own) != (new in own):
                setattr(cls, new if old in own else old, own.get(old) or own[new])

    @classmethod
    def needs_simulator(cls) -> bool:
        """Whether `act` steps its `world`, which only a task written in JAX can provide."""
        return cls.searches

    @classmethod
    def require_task(cls, task: Simulator | HostTask, advice: str) -> None:
        """Refuses a task that this system cannot play, with `advice` on what to do instead."""
        if cls.needs_simulator() and isinstance(task, HostTask):
            raise UsageError(
                f"{cls.Config.name or cls.__name__} searches through copies of a pure JAX"
                f" simulator, and {task.spec.id} is not one. {advice}"
            )

    def __init__(self, config: C, network: NetworkConfig, spec: EnvSpec, num_envs: int) -> None:
        """Keeps the settings, and raises `UsageError` if they conflict. It must make no arrays.

        Args:
            config: An instance of `Config`.
            network: The `network.*` settings.
            spec: The task's spaces.
            num_envs: How many environments there are, over all devices.
        """
        self.config, self.spec, self.num_envs = config, spec, num_envs

    @abstractmethod
    def init(self, key: Key) -> Agent:
        """Makes the agent before any experience, with a buffer for all `num_envs` environments."""

    def holds_noise(self, params: Tree) -> Array | bool:
        """Whether `config.noise_hold` applies to acting with these parameters, as []."""
        return True

    def remember(self, agent: Agent, rollout: Rollout) -> Agent:
        """Stores this device's rollout [T, B]. It runs before `learn`, and alone during warm-up."""
        return agent

    @abstractmethod
    def learn(
        self, agent: Agent, rollout: Rollout, key: Key, progress: Array
    ) -> tuple[Agent, Metrics]:
        """Runs one learning phase on one device. It must leave `params` equal on all devices.

        Args:
            agent: The parameters, the optimisers' states and this device's part of the buffer.
            rollout: This device's newest steps, [T, B].
            key: A random key, which differs between devices.
            progress: [] rises from 0 to 1 over the annealing schedule.

        Returns:
            The updated agent, and metrics by name: each [] or [gradient steps].
        """

    def sequence_spec(self, fraction: float) -> SequenceSpec | None:
        """The sequences to draw from a dataset that fills `fraction` of each batch.

        It is None for a system that cannot learn from a dataset.
        """
        return None

    def learn_with_dataset(
        self, agent: Agent, recorded: SequenceBatch, key: Key, progress: Array
    ) -> tuple[Agent, Metrics]:
        """Takes the place of `learn` in a run with a dataset. Offline, `agent` has no buffer."""
        raise NotImplementedError

    lesson, study = sequence_spec, learn_with_dataset

    @property
    def warmup_rollouts(self) -> int:
        """How many rollouts are only stored, before learning starts."""
        return 0

    @property
    def traced_settings(self) -> dict[str, np.float32]:
        """The config's float settings, which reach a compiled program as arguments."""
        return {name: np.float32(x) for name, x in float_settings(self.config).items()}

    def with_traced_settings(self, floats: Mapping[str, Array]) -> Self:
        """A copy of this system in whose config those settings are traced values."""
        system = copy.copy(self)
        system.config = dataclasses.replace(self.config, **floats)  # type: ignore[arg-type]
        return system
