"""What every search takes and gives: `search(root, recurrent_fn, key) -> SearchOutput`, as in mctx.

A search starts from one state and sees the world only through `recurrent_fn`. The simulator
supplies that function here, and a learnt model could as well. N is the number of states that the
search expands at once, such as its particles.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
from jax import Array

from stoix_like.core.simulator import Simulator
from stoix_like.core.types import Key, Observation, Tree
from stoix_like.networks.distributions import Distribution


class Root(NamedTuple):
    """The state that a search starts from."""

    prior: Distribution  # the policy at this state
    value: Array  # [] its value, as a return
    embedding: Tree  # whatever `recurrent_fn` needs to go on from it


class RecurrentFnOutput(NamedTuple):
    """What follows an action in each of N states."""

    reward: Array  # [N]
    last: Array  # [N] whether the episode ended, by termination or truncation
    prior: Distribution  # the policy at the N next states
    value: Array  # [N] their values, as returns; 0 after a termination


class SearchOutput(NamedTuple):
    """The improved policy at the root, as weighted samples of its actions."""

    actions: Array  # [N] or [N, D], before squashing
    weights: Array  # [N] summing to 1
    # [N] estimated advantages of samples from the prior, in returns, to tune the temperature by.
    # They are not in the order of `actions`.
    advantages: Array


# (keys [N], actions [N] or [N, D] as they are played, embeddings [N]) -> (output, next embeddings)
RecurrentFn = Callable[[Key, Array, Tree], tuple[RecurrentFnOutput, Tree]]
PredictionFn = Callable[[Observation], tuple[Distribution, Array]]  # The policy and the value.
SearchFn = Callable[[Root, RecurrentFn, Key], SearchOutput]


def simulator_recurrent_fn(simulator: Simulator, prediction_fn: PredictionFn) -> RecurrentFn:
    """The `recurrent_fn` of the real simulator, whose embeddings are the simulator's states.

    Args:
        simulator: One instance of the task.
        prediction_fn: From observations [N] to the policy there and the values [N], as returns.
    """

    def recurrent_fn(keys: Key, actions: Array, states: Tree) -> tuple[RecurrentFnOutput, Tree]:
        """Steps each of the states [N] with its own key and action."""
        states, timestep = jax.vmap(simulator.step)(states, actions, keys)
        prior, value = prediction_fn(timestep.observation)
        value = jax.numpy.where(timestep.terminated, 0, value)
        return RecurrentFnOutput(timestep.reward, timestep.last, prior, value), states

    return recurrent_fn
