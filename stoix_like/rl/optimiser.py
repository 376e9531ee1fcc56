"""One gradient step on a network and its duals, averaged over the devices."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from stoix_like.core import accelerator
from stoix_like.core.accelerator import Flat
from stoix_like.core.collectives import AXIS, device_mean, is_eager
from stoix_like.core.system import SystemConfig
from stoix_like.core.types import Metrics, Tree
from stoix_like.networks.layers import with_unit_kernels
from stoix_like.rl.duals import DualConfig, Duals
from stoix_like.rl.params import Params
from stoix_like.rl.soap import SoapState, refreshed_since, scale_by_soap

MAX_DUAL_GRAD_NORM = 1.0
MAX_COUNT = 2**31 - 1  # Optax's count would stick here, and what is periodic never be due again.
Loss = Callable[[Tree, Duals], tuple[Array, Metrics]]


class OptStates(NamedTuple):
    """The states of the two optimisers, with Adam's mu and nu."""

    ac_opt_state: optax.OptState
    dual_opt_state: optax.OptState

    @property
    def gradient_steps(self) -> Array:
        """How many steps have been taken, as []."""
        return optax.tree.get(self.ac_opt_state, "count")


Update = Callable[["Optimiser", Params, OptStates, Tree], tuple[Params, OptStates, Metrics]]


def gradients(loss: Loss, params: Params) -> tuple[tuple[Tree, Duals], Metrics]:
    """The gradient of the mean of the devices' losses, for the network and for the duals.

    The runtime turns off shard_map's `check_vma`. With it on, `grad` would already have summed
    over the devices, and this mean would leave a gradient that is too large by their number.
    """
    grads, metrics = jax.grad(loss, (0, 1), has_aux=True)(params.ac_params, params.dual_params)
    if is_eager() or accelerator.on_accelerator() or jax.lax.axis_size(AXIS) == 1:
        return device_mean(grads), metrics
    vector, as_tree = ravel_pytree(grads)  # CPU devices would wait for each other at every leaf.
    return as_tree(device_mean(vector)), metrics


class Optimiser:
    """Clipped AdamW for the network and clipped Adam for the duals, each with its own state.

    It is built while tracing, so rates may be traced, and annealing needs no state of its own.
    """

    def __init__(self, config: SystemConfig, progress: Array | float = 0.0) -> None:
        """Reads the rates from `config`. `progress` [] is how far annealing has come, up to 1."""
        share = 1 - progress * (1 - config.anneal_to) if config.anneal else 1
        self._config, self._rate = config, config.learning_rate * share
        self._network = self._of_network(refresh=True)
        self._duals, self._ema_decay = optax.identity(), config.ema_decay
        if isinstance(config, DualConfig):
            self._duals = optax.chain(
                optax.clip_by_global_norm(MAX_DUAL_GRAD_NORM), optax.adam(config.dual_learning_rate)
            )

    def _of_network(self, refresh: bool) -> optax.GradientTransformation:
        config = self._config
        return optax.chain(
            _flat(optax.clip_by_global_norm(config.max_grad_norm)),
            optax.chain(  # AdamW's own parts, and so its own layout in a checkpoint.
                scale_by_soap(refresh) if config.preconditioner else _flat(optax.scale_by_adam()),
                _flat(optax.add_decayed_weights(config.weight_decay)),
                _flat(optax.scale_by_learning_rate(self._rate)),
            ),
        )

    def init(self, params: Params) -> OptStates:
        """The optimisers' states for these parameters, before the first step."""
        return OptStates(self._network.init(params.ac_params), self._duals.init(params.dual_params))

    def step(
        self, loss: Loss, params: Params, states: OptStates
    ) -> tuple[Params, OptStates, Metrics]:
        """Takes one gradient step, averaged over the devices, and updates the weights' average.

        Args:
            loss: From the weights and the duals to a scalar and a dictionary of metrics.
            params: The parameters before the step.
            states: The optimisers' states before the step.

        Returns:
            The new parameters, the new states, and the metrics with `train/grad_norm` added.
        """
        (grads, dual_grads), metrics = gradients(loss, params)
        flat = Flat(grads, matrices=False)
        change, state = self._network.update(grads, states.ac_opt_state, params.ac_params)
        dual_change, dual_state = self._duals.update(dual_grads, states.dual_opt_state)
        duals = optax.apply_updates(params.dual_params, dual_change)
        params = params._replace(
            ac_params=with_unit_kernels(flat.call(optax.apply_updates, params.ac_params, change)),
            dual_params=duals and duals.floored(),
        )
        count = optax.tree.get(state, "count")
        state = optax.tree.set(state, count=jnp.where(count == MAX_COUNT, count // 2, count))
        states = OptStates(state, dual_state)
        if self._ema_decay is not None:
            params = params.with_average_moved(self._ema_decay, states.gradient_steps)
        norm = optax.tree.norm(Flat(grads).pack(grads))
        return params, states, {**metrics, "train/grad_norm": norm}

    def phase(
        self, update: Update, params: Params, states: OptStates, inputs: Tree
    ) -> tuple[Params, OptStates, Metrics]:
        """Calls `update` for each of `inputs` [gradient steps], and stacks its metrics.

        On an accelerator SOAP's bases change only afterwards, so that the loop has no branch.
        """
        flats, inner = (Flat(params.ac_params, False), Flat(params.ac_params)), copy.copy(self)
        deferred = self._config.preconditioner and accelerator.on_accelerator()
        inner._network = self._of_network(refresh=not deferred)  # noqa: SLF001

        def turn(carry: Tree, now: Tree) -> tuple[Tree, Metrics]:
            params, states = map(Flat.unpack, flats, carry)
            *carry, metrics = update(inner, params, states, now)
            return list(map(Flat.pack, flats, carry)), metrics

        start = list(map(Flat.pack, flats, (params, states)))
        end, metrics = accelerator.scan(accelerator.UPDATES, turn, start, inputs)
        params, states = map(Flat.unpack, flats, end)
        if deferred:
            steps = len(jax.tree.leaves(inputs)[0])
            states = jax.tree.map(
                lambda x: refreshed_since(steps, x) if isinstance(x, SoapState) else x,
                states,
                is_leaf=lambda x: isinstance(x, SoapState),
            )
        return params, states, metrics


def _flat(part: optax.GradientTransformation) -> optax.GradientTransformation:
    def update(grads: Tree, state: Tree, weights: Tree = None) -> tuple[Tree, Tree]:
        return Flat(grads).call(part.update, grads, state, weights)

    return optax.GradientTransformation(part.init, update)
