"""An actor-critic's parameters: the copies of its weights, its duals and its statistics."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import optax
from jax import Array

from stoix_like.core.accelerator import Flat
from stoix_like.core.collectives import device_mean
from stoix_like.core.system import Mode, SystemConfig
from stoix_like.core.types import Observation, Tree
from stoix_like.networks.actor_critic import ActorNetwork
from stoix_like.networks.statistics import RunningStatistics
from stoix_like.rl.critics import Critic, ScalarCritic, Units
from stoix_like.rl.duals import Duals
from stoix_like.rl.reward_scale import RewardScale

SCALAR = ScalarCritic()
RECENT_STEPS = 1000  # Of each environment: the horizon of `rewarded_share`.


class Params(NamedTuple):
    """All that an actor-critic has learnt. Each `with_*` method returns a changed copy."""

    ac_params: Tree  # the online network's weights
    target_ac_params: Tree  # the target network's; None in a system without duals
    dual_params: Tree  # `Duals`, or None
    observation_stats: RunningStatistics | None
    value_stats: RunningStatistics | RewardScale | None  # what gives the critic's `units`
    ema_ac_params: Tree = None  # their moving average, if `system.ema_decay` is set
    has_terminated: Array | None = None  # [] 1 once any episode has, if the critic goes by that
    rewarded_share: Array | None = None  # [] of recent steps, if exploration goes by that

    @classmethod
    def initial(cls, weights: Tree, duals: Duals | None, stats: Tree, config: SystemConfig) -> Self:
        """The parameters at the start. The target and the average begin as `weights`."""
        stats = stats.with_tail() if stats and config.heavy_tails else stats
        return cls(
            ac_params=weights,
            target_ac_params=None if duals is None else weights,
            dual_params=duals,
            observation_stats=stats if config.normalise_observations else None,
            value_stats=RunningStatistics.initial() if config.normalise_values else None,
            ema_ac_params=None if config.ema_decay is None else weights,
            rewarded_share=None if config.hold_below is None else jnp.float32(config.hold_below),
        )

    @property
    def units(self) -> Units:
        """The `Units` that convert between the critic's outputs and returns."""
        return Units.of(self.value_stats)

    def acting(self, mode: Mode) -> Tree:
        """The weights to act with: outside training their moving average, if one is kept."""
        return self.ac_params if mode.training else self.ema_ac_params or self.ac_params

    def with_observations(self, obs: Observation) -> "Params":
        """Updates the observation statistics with a batch of raw observations [...]."""
        if (stats := self.observation_stats) is None:
            return self
        finite = stats.without_infinities(obs.agent_view)
        return self._replace(observation_stats=stats.updated(finite))

    def with_rewarded_share(self, rewards: Array) -> "Params":
        """Updates the share of steps that have a reward, with those of a rollout [T, B]."""
        if (share := self.rewarded_share) is None:
            return self
        rate = min(len(rewards) / RECENT_STEPS, 1)
        return self._replace(
            rewarded_share=share + rate * (device_mean((rewards != 0).mean()) - share)
        )

    def with_returns(
        self, returns: Array, rate: Array | float, critic: Critic = SCALAR, network: Any = None
    ) -> "Params":
        """Updates the value statistics, and rescales the critic so that its values stay (PopArt).

        Args:
            returns: [...] the critic's newest targets on this device.
            rate: [] the step size of the statistics.
            critic: How the critic's outputs stand for a value.
            network: The `ActorNetwork` that the weights belong to, if not the built-in one.
        """
        if not isinstance(self.value_stats, RunningStatistics):
            return self
        stats = self.value_stats.updated(returns, rate)
        new = Units.of(stats)
        # An untrained critic has no values to keep, and is better off starting at the mean.
        untrained = self.value_stats.batches == 0
        old = Units(*jnp.where(untrained, jnp.stack(new), jnp.stack(self.units)))
        rescale = functools.partial(critic.rescale_layer, old=old, new=new)
        params = self.map_weights(lambda x: (network or ActorNetwork).rescale_critic(x, rescale))
        return params._replace(value_stats=stats)

    def map_weights(self, function: Callable[[Tree], Tree]) -> "Params":
        """Applies `function` to each copy of the weights: online, target and average."""
        return self._replace(
            ac_params=function(self.ac_params),
            target_ac_params=self.target_ac_params and function(self.target_ac_params),
            ema_ac_params=self.ema_ac_params and function(self.ema_ac_params),
        )

    def with_target_moved(self, fraction: Array | float) -> "Params":
        """target + fraction (online - target): a `fraction` [] of 1 copies, and 0 does nothing."""
        return self._replace(target_ac_params=self._approached(self.target_ac_params, fraction))

    def with_average_moved(self, decay: float, steps: Array) -> "Params":
        """Updates the moving average, corrected for its bias after `steps` [] as in Adam."""
        fraction = (1 - decay) / (1 - decay**steps)
        return self._replace(ema_ac_params=self._approached(self.ema_ac_params, fraction))

    def _approached(self, copy: Tree, fraction: Array | float) -> Tree:
        flat = Flat(copy, matrices=False)
        return flat.call(optax.incremental_update, self.ac_params, copy, fraction)
