"""An agent's parameters, and the steps that change them."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array

from stoix_like.core.collectives import device_mean
from stoix_like.core.encoding import view_shape
from stoix_like.core.environment import EnvSpec
from stoix_like.core.records import Metrics, Observation, Tree
from stoix_like.core.system import Mode, SystemConfig
from stoix_like.networks.statistics import Moments
from stoix_like.rl.critics import Critic, ScalarCritic, Units, in_new_units
from stoix_like.rl.duals import DualConfig, Duals

MAX_DUAL_GRAD_NORM = 1.0
SCALAR = ScalarCritic()


class Params(NamedTuple):
    """A system without duals has no target either."""

    ac_params: Tree
    target_ac_params: Tree
    dual_params: Tree  # `Duals`, or None
    observation_stats: Moments | None
    value_stats: Moments | None
    ema_ac_params: Tree = None

    @classmethod
    def initial(
        cls, weights: Tree, duals: Duals | None, config: SystemConfig, spec: EnvSpec
    ) -> Self:
        normalising = config.normalise_observations and 0 not in view_shape(spec)
        return cls(
            ac_params=weights,
            target_ac_params=None if duals is None else weights,
            dual_params=duals,
            observation_stats=Moments.initial(view_shape(spec)) if normalising else None,
            value_stats=Moments.initial() if config.normalise_values else None,
            ema_ac_params=None if config.ema_decay is None else weights,
        )

    @property
    def units(self) -> Units:
        return Units.of(self.value_stats)

    def acting(self, mode: Mode) -> Tree:
        """The weights to act with: outside training their moving average, where one is kept."""
        return self.ac_params if mode.training else self.ema_ac_params or self.ac_params

    def with_observations(self, obs: Observation) -> "Params":
        """Brings the observation statistics up to date."""
        if self.observation_stats is None:
            return self
        return self._replace(observation_stats=self.observation_stats.updated(obs.agent_view))

    def with_returns(
        self, returns: Array, rate: Array | float, critic: Critic = SCALAR
    ) -> "Params":
        """Brings the critic's units up to date, keeping the values of all its copies."""
        if self.value_stats is None:
            return self
        stats = self.value_stats.updated(returns, rate)
        new = Units.of(stats)
        # An untrained critic has no values to keep, and is better off starting at the mean.
        untrained = self.value_stats.batches == 0
        old = Units(*jnp.where(untrained, jnp.stack(new), jnp.stack(self.units)))
        copies = {name: x for name, x in self._asdict().items() if name.endswith("ac_params") and x}
        converted = {name: in_new_units(x, critic, old, new) for name, x in copies.items()}
        return self._replace(**converted, value_stats=stats)

    def with_target_moved(self, fraction: Array | float) -> "Params":
        """Moves the target towards the online network: by 1 it is a copy, by 0 it stays."""
        target = optax.incremental_update(self.ac_params, self.target_ac_params, fraction)
        return self._replace(target_ac_params=target)

    def with_average_moved(self, decay: float, steps: Array) -> "Params":
        """The average is over the `steps` so far, so the initial weights have no part in it."""
        fraction = (1 - decay) / (1 - decay**steps)
        average = optax.incremental_update(self.ac_params, self.ema_ac_params, fraction)
        return self._replace(ema_ac_params=average)


class OptStates(NamedTuple):
    ac_opt_state: optax.OptState
    dual_opt_state: optax.OptState

    @property
    def gradient_steps(self) -> Array:
        return optax.tree.get(self.ac_opt_state, "count")


Loss = Callable[[Tree, Duals], tuple[Array, Metrics]]


def gradients(loss: Loss, params: Params) -> tuple[tuple[Tree, Duals], Metrics]:
    """The gradient of the mean of the devices' losses, for the network and for the duals.

    The runtime turns off shard_map's `check_vma`. With it on, `grad` would already have summed
    over the devices, and this mean would leave a gradient that is too large by their number.
    """
    grads, metrics = jax.grad(loss, (0, 1), has_aux=True)(params.ac_params, params.dual_params)
    return device_mean(grads), metrics


class Optimiser:
    """Clipped AdamW for the network and clipped Adam for the duals, each with its own state.

    It is built while tracing, so rates may be traced, and annealing needs no state of its own.
    """

    def __init__(self, config: SystemConfig, progress: Array | float = 0.0) -> None:
        rate = config.learning_rate * (1 - progress if config.anneal else 1)
        self._network = optax.chain(
            optax.clip_by_global_norm(config.max_grad_norm),
            optax.adamw(rate, weight_decay=config.weight_decay),
        )
        self._duals, self._ema_decay = optax.identity(), config.ema_decay
        if isinstance(config, DualConfig):
            self._duals = optax.chain(
                optax.clip_by_global_norm(MAX_DUAL_GRAD_NORM), optax.adam(config.dual_learning_rate)
            )

    def init(self, params: Params) -> OptStates:
        return OptStates(self._network.init(params.ac_params), self._duals.init(params.dual_params))

    def step(
        self, loss: Loss, params: Params, states: OptStates
    ) -> tuple[Params, OptStates, Metrics]:
        (grads, dual_grads), metrics = gradients(loss, params)
        change, state = self._network.update(grads, states.ac_opt_state, params.ac_params)
        dual_change, dual_state = self._duals.update(dual_grads, states.dual_opt_state)
        duals = optax.apply_updates(params.dual_params, dual_change)
        params = params._replace(
            ac_params=optax.apply_updates(params.ac_params, change),
            dual_params=duals and duals.floored(),
        )
        states = OptStates(state, dual_state)
        if self._ema_decay is not None:
            params = params.with_average_moved(self._ema_decay, states.gradient_steps)
        return params, states, {**metrics, "train/grad_norm": optax.tree.norm(grads)}
