"""What a player's networks say about one observation: its probabilities and its values.

Each question takes a player, its parameters, the observation, and an `encoded` action or None.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from stoix_like.core import spaces
from stoix_like.core.actions import NEAR_ONE, decode_action, encode_action
from stoix_like.core.errors import UsageError
from stoix_like.core.system import Mode
from stoix_like.core.types import Observation, Tree
from stoix_like.networks.distributions import Categorical, Hybrid
from stoix_like.rl.actor_critic import ActorCritic
from stoix_like.rl.q_critic import QCritic


def encoded(space: spaces.Actions, action: Tree, batch: tuple[int, ...]) -> np.ndarray:
    """A task's actions, one for each of the batch, as they are before a policy's `squash`."""
    for path, part in spaces.parts(space):
        if (shape := np.shape(spaces.pick(action, path))) != (*batch, *part.shape):
            raise UsageError(f"the action has shape {shape}, not {(*batch, *part.shape)}.")
    ours, sizes = encode_action(space, action), spaces.choice_sizes(space)
    rows = ours.reshape(len(ours), -1)
    indices, amounts = rows[:, : len(sizes)], rows[:, len(sizes) :]
    if ((indices < 0) | (indices >= np.array(sizes))).any():
        raise UsageError(f"the action is not among the task's {spaces.in_words(space)} actions.")
    amounts[:] = np.arctanh(np.clip(amounts, -NEAR_ONE, NEAR_ONE))
    return rows.reshape((*batch, *ours.shape[1:]))


def probabilities(player: Any, params: Tree, obs: Observation, action: None) -> Array:
    """The chance of each option of each choice, in a row."""
    if not (sizes := spaces.choice_sizes(player.spec.actions)):
        raise UsageError("continuous actions have no probabilities. Ask log_prob for a density.")
    policy = _distribution(player, params, obs)
    if isinstance(policy, Categorical):
        return jnp.exp(policy.log_probs)
    each = (policy.choices if isinstance(policy, Hybrid) else policy).each
    return jnp.exp(jnp.concatenate([each.log_probs[i, :size] for i, size in enumerate(sizes)]))


def log_prob(player: Any, params: Tree, obs: Observation, action: Array) -> Array:
    """log pi(action), less the log of the slopes of `squash` and of the map to the task's units."""
    space, policy = player.spec.actions, _distribution(player, params, obs)
    boxes = [(path, part) for path, part in spaces.parts(space) if isinstance(part, spaces.Box)]
    if not boxes:
        return policy.log_prob(action)
    if any(not np.issubdtype(part.dtype, np.floating) for _, part in boxes):
        raise UsageError("a Box of whole numbers is played by rounding, and so has no density.")

    def played(u: Array) -> Array:
        own = decode_action(space, policy.squash(u))
        return jnp.concatenate([spaces.pick(own, path).ravel() for path, _ in boxes])

    slopes = jax.jvp(played, (action,), (jnp.ones_like(action),))[1]
    return policy.log_prob(action) - jnp.log(jnp.where(slopes == 0, 1, slopes)).sum()


def value(player: Any, params: Tree, obs: Observation, action: None) -> Array:
    """V, as a return."""
    return _with_critic(player).state_value(params, obs)


def q_values(player: Any, params: Tree, obs: Observation, action: Array | None) -> Array:
    """Q of the action, or of every discrete one, as returns."""
    if not isinstance(_with_critic(player), QCritic):
        raise UsageError(f"{type(player).__name__} learns no Q-values. Ask for value.")
    if action is None:
        if not isinstance(space := player.spec.actions, spaces.Discrete):
            raise UsageError(f"{spaces.in_words(space)} actions cannot be listed: give an action.")
        action = jnp.arange(space.size)
    return player.action_value(params, obs, action)


def _distribution(player: Any, params: Tree, obs: Observation) -> Any:
    if not hasattr(player, "policy"):
        raise UsageError(f"{type(player).__name__} is not a stoix_like.ActorCritic.")
    return player.policy(params, obs, Mode())


def _with_critic(player: Any) -> ActorCritic:
    if not isinstance(player, ActorCritic):
        raise UsageError(
            "values need the run or checkpoint of an actor-critic. An export has none."
        )
    return player
