"""A trained policy in one form, whichever kind of folder it was found in."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from etils.epath import Path
from jax import Array

from stoix_like.config.schema import EnvConfig, EvalConfig
from stoix_like.core.environment import EnvSpec
from stoix_like.core.errors import UsageError
from stoix_like.core.records import Key, Observation, Tree
from stoix_like.core.simulator import World
from stoix_like.core.system import Mode, NetworkConfig, Player
from stoix_like.networks.actor_critic import Actor, without_critic
from stoix_like.networks.distributions import Distribution
from stoix_like.networks.statistics import Moments, Normaliser
from stoix_like.rl.actor_critic import choose
from stoix_like.storage import layout


class BareParams(NamedTuple):
    weights: Tree
    normaliser: Normaliser | None


class BarePlayer(Player):
    """A policy's network, without the system that trained it."""

    def __init__(self, network: NetworkConfig, spec: EnvSpec) -> None:
        self.spec, self.network = spec, Actor(network, spec)

    def policy(self, params: BareParams, obs: Observation) -> Distribution:
        return self.network.bind(params.weights)(self._input(params, obs))[0]

    def act(
        self, params: BareParams, obs: Observation, key: Key, mode: Mode, world: World | None
    ) -> tuple[Array, Tree]:
        policy = self.policy(params, obs)
        return policy.squash(choose(policy, key, mode)), None

    def blank_memory(self) -> Tree:
        return self.network.blank_memory()

    def recall(self, params: BareParams, obs: Observation, mode: Mode) -> Tree:
        return self.network.recall(params.weights, self._input(params, obs))

    def _input(self, params: BareParams, obs: Observation) -> Observation:
        return obs if params.normaliser is None else params.normaliser(obs)


@dataclass(frozen=True)
class Network:
    """All that an export holds, and all that `init_from` takes."""

    config: NetworkConfig
    weights: Tree  # With the critic's, where it is known what they mean.
    normaliser: Normaliser | None = None
    observation_stats: Moments | None = None  # What a run would go on from.
    value_stats: Moments | None = None
    critic_settings: dict[str, Any] = field(default_factory=dict)  # What that critic depends on.

    def bare(self, spec: EnvSpec) -> tuple[BarePlayer, BareParams]:
        params = BareParams(without_critic(self.weights), self.normaliser)
        return BarePlayer(self.config, spec), params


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

    def require_network(self, purpose: str) -> Network:
        if self.network is None:
            raise UsageError(
                f"{purpose} needs a stoix_like.ActorCritic, and {self.system} is not one."
            )
        return self.network


def stats_behind(normaliser: Normaliser, batches: float) -> Moments:
    return Moments._make(
        (np.array(batches, np.float32), normaliser.mean, np.square(normaliser.std))
    )


def weight_shapes(network: Actor) -> Tree:
    return jax.eval_shape(network.initial_weights, np.zeros(2, np.uint32))


def one_copy(array: np.ndarray, rank: int) -> np.ndarray:
    """Without the leading axes that `pmap` and `vmap` leave on replicated parameters."""
    return array[(0,) * (array.ndim - rank)]


def fitted(found: Tree, wanted: Tree, where: Path, spec: EnvSpec) -> Tree:
    """Someone else's arrays in the form of `wanted`, or a refusal that names both shapes."""
    arrays, shapes = layout.by_path(found), layout.by_path(wanted)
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
