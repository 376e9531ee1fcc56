"""Three ways to restart the environments whose episodes have ended.

A CPU computes only the resets that it needs. An accelerator would have to ask the host at every
step whether there are any. So it computes all of them if they are cheap, and otherwise takes them
from spares that it makes once a rollout.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from stoix_like.core.accelerator import on_accelerator, operations
from stoix_like.core.simulator import Simulator
from stoix_like.core.types import Key, Tree

QUEUE_THRESHOLD = 64  # With fewer environments, resetting all is cheaper than picking some out.
RESET_FRACTION = 8  # With that many or more, one in this many is reset at a time.
CHEAP_OPERATIONS = 250  # CartPole's reset has 28, Breakout's 94, and that of Brax's hopper 3,351.
FEWEST_SPARES = 1024  # An accelerator makes this many in the time that it takes to make one.
_APART = 2**31  # Folded in, so that no spare's key is one that splitting the rollout's gives.

AnyOf = Callable[[Array], Array]  # Reduces flags [B] to whether any of them is set.
# Given which have ended [B], and the states, observations and keys [B]: those three after resets.
Restart = Callable[[Array, Tree], Tree]


def best(simulator: Simulator, any_of: AnyOf, spares: Tree, used: Tree) -> Restart:
    """The way that suits the device. `used` [] counts the `spares` that this rollout has taken."""
    if spares:
        return functools.partial(_from_spares, spares, used)
    return _every_step(simulator) if on_accelerator() else on_demand(simulator, any_of)


def spares_for(simulator: Simulator, key: Key, length: int, num_envs: int) -> Tree:
    """First states and observations for a rollout of this size, or None if it needs none."""
    if not on_accelerator():
        return None
    if operations(jax.make_jaxpr(simulator.reset)(key).jaxpr) <= CHEAP_OPERATIONS:
        return None
    count = min(length * num_envs, max(num_envs, FEWEST_SPARES))
    return _fresh(simulator, jax.random.split(jax.random.fold_in(key, _APART), count))[:2]


def on_demand(simulator: Simulator, any_of: AnyOf = jnp.any) -> Restart:
    """Resets only on the steps that end an episode. A population passes `PopulationAxis.any`.

    Most steps end few episodes or none. So in a large batch the ended environments wait in a queue,
    and only the head of the queue is reset at a time. For a task that says that it has a
    `costly_reset`, that is a single environment.
    """
    costly = getattr(simulator.env, "costly_reset", False)

    def restart(ended: Array, carry: Tree) -> Tree:
        if (count := len(ended)) < QUEUE_THRESHOLD and not costly:
            reset_all = functools.partial(_every_step(simulator), ended)
            return jax.lax.cond(any_of(ended), reset_all, lambda same: same, carry)

        def reset_head(queue: Tree) -> Tree:
            waiting, carry = queue
            (head,) = jnp.nonzero(
                waiting, size=1 if costly else count // RESET_FRACTION, fill_value=count
            )
            new = (False, _fresh(simulator, carry[2][head]))
            return jax.tree.map(lambda old, x: old.at[head].set(x, mode="drop"), queue, new)

        return jax.lax.while_loop(lambda queue: any_of(queue[0]), reset_head, (ended, carry))[1]

    return restart


def _every_step(simulator: Simulator) -> Restart:
    return lambda ended, carry: select(ended, _fresh(simulator, carry[2]), carry)


def _from_spares(spares: Tree, used: Array, ended: Array, carry: Tree) -> Tree:
    """Hands the spares out in turn. One is used twice only if the rollout has taken them all."""
    turn = used + jnp.cumsum(ended) - 1
    taken = jax.tree.map(lambda x: x[turn % len(x)], spares)
    return select(ended, (*taken, split_each(carry[2])[0]), carry)


def _fresh(simulator: Simulator, keys: Key) -> Tree:
    keys, noise = split_each(keys)
    state, first = jax.vmap(simulator.reset)(noise)
    return state, first.observation, keys


def select(mask: Array, chosen: Tree, other: Tree) -> Tree:
    """`jnp.where` along the first axis of every leaf."""
    return jax.tree.map(lambda a, b: jax.vmap(jnp.where)(mask, a, b), chosen, other)


def split_each(keys: Key) -> tuple[Key, Key]:
    """Two new keys [B] for each of `keys` [B]."""
    pairs = jax.vmap(jax.random.split)(keys)
    return pairs[:, 0], pairs[:, 1]
