"""A trained policy in one form, whichever kind of folder it was found in."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from etils.epath import Path
from jax import Array

from stoix_like.config.catalogue import Task
from stoix_like.config.schema import EnvConfig, EvalConfig
from stoix_like.core.encoding import actor_features
from stoix_like.core.environment import EnvSpec
from stoix_like.core.errors import UsageError
from stoix_like.core.simulator import WorldModel
from stoix_like.core.system import Mode, NetworkConfig, Player
from stoix_like.core.types import Key, Observation, Tree
from stoix_like.networks.actor_critic import ActorNetwork
from stoix_like.networks.distributions import Distribution
from stoix_like.networks.statistics import Normaliser, RunningStatistics
from stoix_like.rl.actor_critic import select_action
from stoix_like.storage import trees

MakeTask = Callable[[EnvConfig | None], tuple[EnvConfig, Task]]  # See `opening.task_maker`.


class PolicyOnlyParams(NamedTuple):
    """The parameters of a `PolicyOnlyPlayer`: the policy's weights and its input's normaliser."""

    weights: Tree
    normaliser: Normaliser | None


class PolicyOnlyPlayer(Player):
    """A policy's network, without the system that trained it."""

    def __init__(self, network: NetworkConfig, spec: EnvSpec) -> None:
        self.spec, self.network = spec, ActorNetwork(network, spec)

    def policy(
        self, params: PolicyOnlyParams, obs: Observation, mode: object = None
    ) -> Distribution:
        """The distribution over actions for an observation that is not yet normalised."""
        return self.network.bind(params.weights)(self._input(params, obs))[0]

    def act(
        self, params: Tree, obs: Observation, key: Key, mode: Mode, world: WorldModel | None
    ) -> tuple[Array, Tree]:
        """Chooses an action for one observation with `PolicyOnlyParams`. It never searches."""
        policy = self.policy(params, obs)
        return policy.squash(select_action(policy, key, mode)), None

    def blank_memory(self) -> Tree:
        """The recurrent state at the start of an episode. None without memory."""
        return self.network.blank_memory()

    def recall(self, params: PolicyOnlyParams, obs: Observation, mode: Mode) -> Tree:
        """The recurrent state after `obs`."""
        return self.network.recall(params.weights, self._input(params, obs))

    def _input(self, params: PolicyOnlyParams, obs: Observation) -> Observation:
        return obs if params.normaliser is None else params.normaliser(obs)


@dataclass(frozen=True)
class SavedNetwork:
    """A trained network and its statistics: what an export or `init_from` is made from."""

    config: NetworkConfig
    weights: Tree  # The policy's.
    normaliser: Normaliser | None = None
    observation_stats: RunningStatistics | None = None  # For a new run to continue from.
    value_stats: Tree = None  # As in `Params`.
    critic_weights: Tree = None  # If the meaning of the critic's outputs is known.
    critic_settings: dict[str, Any] = field(default_factory=dict)  # What defines the critic.

    def policy_only(self, spec: EnvSpec) -> tuple[PolicyOnlyPlayer, PolicyOnlyParams]:
        """A player and its parameters, which act with the policy and leave out the critic."""
        return PolicyOnlyPlayer(self.config, spec), PolicyOnlyParams(self.weights, self.normaliser)


@dataclass(frozen=True)
class SavedPolicy:
    """A player and its parameters, with what is known about the run that trained them."""

    player: Player
    params: Tree
    network: SavedNetwork | None  # None for a system that has parameters of its own kind.
    system: str
    env: EnvConfig
    step: int | None = None
    averaged: bool = False  # Whether the weights are a moving average.
    seed: int = 0
    evaluation: EvalConfig = EvalConfig()
    notes: tuple[str, ...] = ()  # What was assumed or passed over, which the user must be told.

    def inherited_settings(self, system: str) -> dict[str, Any]:
        """The settings that a new run of `system` needs for the weights to keep their meaning.

        The critic's settings are included only if the same system trained this policy.
        """
        network = self.require_network("init_from")
        settings = dataclasses.asdict(network.config)
        of_system = {"normalise_observations": network.observation_stats is not None}
        if self.system == system and network.critic_settings:
            return {"network": settings, "system": of_system | network.critic_settings}
        del settings["critic_head"], settings["q_heads"]
        return {"network": settings, "system": of_system}

    def require_network(self, purpose: str) -> SavedNetwork:
        """The network, or else an error saying that `purpose` needs one."""
        if self.network is None:
            need = f"{purpose} needs a stoix_like.ActorCritic"
            raise UsageError(f"{need}, and {self.system} is not one.")
        return self.network


def of_actor(normaliser: Normaliser | None, spec: EnvSpec) -> Normaliser | None:
    """The normaliser for `spec.of_actor`, which lacks the features that only the critic sees."""
    if normaliser is None or not spec.critic_only:
        return normaliser
    seen = actor_features(spec)
    return normaliser._replace(mean=normaliser.mean[seen], std=normaliser.std[seen])


def statistics_of(normaliser: Normaliser, batches: float) -> RunningStatistics:
    """The running statistics that give this normaliser, as if they had seen `batches` batches."""
    count = np.array(batches, np.float32)
    return RunningStatistics._make((count, normaliser.mean, np.square(normaliser.std), None))


def weight_shapes(network: ActorNetwork) -> Tree:
    """The shapes and dtypes of a network's weights, without making them."""
    return jax.eval_shape(network.initial_weights, np.zeros(2, np.uint32))


def fitted(found: Tree, wanted: Tree, where: Path, spec: EnvSpec) -> Tree:
    """Arranges a foreign checkpoint's arrays like `wanted`, or raises an error naming the misfits.

    Extra leading axes, which `pmap` and `vmap` leave on replicated parameters, are dropped.
    """
    arrays, shapes = trees.by_path(found), trees.by_path(wanted)
    for path in sorted(set(shapes) ^ set(arrays)):
        fault = f"lacks {path}" if path in shapes else f"has {path}, which no known layer explains"
        raise UsageError(f"{where} {fault}.")
    copies = {path: arrays[path][(0,) * (arrays[path].ndim - x.ndim)] for path, x in shapes.items()}
    leaves = {path: copies[path].astype(x.dtype) for path, x in shapes.items()}
    misfits = [
        f"{'/'.join(path.split('/')[-3:])} of shape {leaves[path].shape}, not {like.shape}"
        for path, like in shapes.items()
        if leaves[path].shape != like.shape and not path.endswith("bias")
    ]
    if any(leaves[path].shape != like.shape for path, like in shapes.items()):
        raise UsageError(
            f"env={spec.id} has {spec.signature}, which {where} does not fit."
            f" It has {', and '.join(misfits) or 'biases that do not match its kernels'}."
        )
    return jax.tree.unflatten(jax.tree.structure(wanted), leaves.values())
