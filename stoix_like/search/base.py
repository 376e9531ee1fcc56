"""What every search takes and gives: `search(root, recurrent_fn, key) -> SearchOutput`, as in mctx.

A search starts from one state and sees the world only through `recurrent_fn`. The simulator
supplies that function here, and a learnt model could as well. N is the number of states that the
search expands at once, such as its particles.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Literal, NamedTuple

import jax
from jax import Array

from stoix_like.core.settings import setting
from stoix_like.core.simulator import Simulator
from stoix_like.core.system import SystemConfig
from stoix_like.core.types import Key, Observation, Tree
from stoix_like.networks.distributions import Distribution

MAX_WEIGHTED = 64  # Of the actions that a search can list, only so many keep a weight.


@dataclass(frozen=True)
class SearchConfig(SystemConfig):
    """The settings of the searches."""

    num_particles: int = setting(
        16, "Particles, or simulated futures, in each search.", least=2, most=65_536, acting=True
    )
    search_depth: int = setting(4, "Steps that a particle takes.", least=1, most=1000, acting=True)
    search_gamma: float = setting(1.0, "Discount within a search.", least=0, most=1, acting=True)
    resampling: Literal["periodic", "ess"] = setting(
        "periodic", "`smc` resamples on a schedule, or when few particles have weight.", acting=True
    )
    resample_period: int = setting(4, "Steps between `periodic` resamplings.", least=1, acting=True)
    ess_threshold: float = setting(
        0.5, "`ess` resamples below this effective share.", least=0, most=1, acting=True
    )
    _: KW_ONLY
    search: Literal["smc", "halving", "gumbel"] = setting(
        "smc", "The paper's particle search, one that estimates values, or mctx's.", acting=True
    )
    scenarios: int = setting(
        1, "Draws of the task's luck that `halving` averages over.", least=1, acting=True
    )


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

    actions: Array  # [K] or [K, D], before squashing
    weights: Array  # [K] summing to 1
    # [N] estimated advantages of samples from the prior, in returns, to tune the temperature by.
    # They are not in the order of `actions`.
    advantages: Array
    value: Array | None = None  # [] of the root under the improved policy, if it was estimated
    choice: Array | None = None  # The action to play, if it is not to be taken by the weights.


# (keys [N], actions [N] or [N, D] as they are played, embeddings [N]) -> (output, next embeddings)
RecurrentFn = Callable[[Key, Array, Tree], tuple[RecurrentFnOutput, Tree]]
PredictionFn = Callable[[Observation], tuple[Distribution, Array]]  # The policy and the value.
SearchFn = Callable[[Root, RecurrentFn, Key], SearchOutput]


def heaviest(actions: Array, weights: Array) -> tuple[Array, Array]:
    """At most `MAX_WEIGHTED` of these actions [K, ...], with weights that sum to 1 again."""
    if len(weights) <= MAX_WEIGHTED:
        return actions, weights
    weights, kept = jax.lax.top_k(weights, MAX_WEIGHTED)
    return actions[kept], weights / weights.sum()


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
