"""A trained policy in one form, whichever kind of folder it was found in."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from etils.epath import Path
from jax import Array

from stoix_like.config.schema import EnvConfig, EvalConfig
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


class PolicyOnlyParams(NamedTuple):
    weights: Tree
    normaliser: Normaliser | None


class PolicyOnlyPlayer(Player):
    """A policy's network, without the system that trained it."""

    def __init__(self, network: NetworkConfig, spec: EnvSpec) -> None:
        self.spec, self.network = spec, ActorNetwork(network, spec)

    def policy(self, params: PolicyOnlyParams, obs: Observation) -> Distribution:
        return self.network.bind(params.weights)(self._input(params, obs))[0]

    def act(
        self,
        params: PolicyOnlyParams,
        obs: Observation,
        key: Key,
        mode: Mode,
        world: WorldModel | None,
    ) -> tuple[Array, Tree]:
        policy = self.policy(params, obs)
        return policy.squash(select_action(policy, key, mode)), None

    def blank_memory(self) -> Tree:
        return self.network.blank_memory()

    def recall(self, params: PolicyOnlyParams, obs: Observation, mode: Mode) -> Tree:
        return self.network.recall(params.weights, self._input(params, obs))

    def _input(self, params: PolicyOnlyParams, obs: Observation) -> Observation:
        return obs if params.normaliser is None else params.normaliser(obs)


@dataclass(frozen=True)
class Network:
    """All that an export holds, and all that `init_from` takes."""

    config: NetworkConfig
    weights: Tree  # With the critic's, where it is known what they mean.
    normaliser: Normaliser | None = None
    observation_stats: RunningStatistics | None = None  # What a run would go on from.
    value_stats: RunningStatistics | None = None
    critic_settings: dict[str, Any] = field(default_factory=dict)  # What that critic depends on.

    def bare(self, spec: EnvSpec) -> tuple[PolicyOnlyPlayer, PolicyOnlyParams]:
        player = PolicyOnlyPlayer(self.config, spec)
        return player, PolicyOnlyParams(
            player.network.policy_weights(self.weights), self.normaliser
        )


@dataclass(frozen=True)
class SavedPolicy:
    player: Player
    params: Tree
    network: Network | None  # None for a system that has parameters of its own kind.
    system: str
    env: EnvConfig
    step: int | None = None
    averaged: bool = False  # Whether the weights are a moving average.
    seed: int = 0
    evaluation: EvalConfig = EvalConfig()
    notes: tuple[str, ...] = ()  # What was assumed or passed over, which the user must be told.

    def inherited_settings(self, system: str) -> dict[str, Any]:
        """Those under which the weights mean what they did. Another system keeps its own critic."""
        network = self.require_network("init_from")
        settings = dataclasses.asdict(network.config)
        of_system = {"normalise_observations": network.observation_stats is not None}
        if self.system == system and network.critic_settings:
            return {"network": settings, "system": of_system | network.critic_settings}
        del settings["critic_head"]
        return {"network": settings, "system": of_system}

    def require_network(self, purpose: str) -> Network:
        if self.network is None:
            raise UsageError(
                f"{purpose} needs a stoix_like.ActorCritic, and {self.system} is not one."
            )
        return self.network


def stats_behind(normaliser: Normaliser, batches: float) -> RunningStatistics:
    return RunningStatistics._make(
        (np.array(batches, np.float32), normaliser.mean, np.square(normaliser.std))
    )


def weight_shapes(network: ActorNetwork) -> Tree:
    return jax.eval_shape(network.initial_weights, np.zeros(2, np.uint32))


def one_copy(array: np.ndarray, rank: int) -> np.ndarray:
    """Without the leading axes that `pmap` and `vmap` leave on replicated parameters."""
    return array[(0,) * (array.ndim - rank)]


def fitted(found: Tree, wanted: Tree, where: Path, spec: EnvSpec) -> Tree:
    """Someone else's arrays in the form of `wanted`, or a refusal that names both shapes."""
    arrays, shapes = trees.by_path(found), trees.by_path(wanted)
    for path in sorted(set(shapes) ^ set(arrays)):
        fault = f"lacks {path}" if path in shapes else f"has {path}, which no known layer explains"
        raise UsageError(f"{where} {fault}.")
    leaves = {path: one_copy(arrays[path], x.ndim).astype(x.dtype) for path, x in shapes.items()}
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
