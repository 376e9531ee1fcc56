"""Gumbel MuZero's tree search (Danihelka et al. 2022), from mctx, for one discrete choice."""

import jax
import jax.numpy as jnp
from jax import Array

from stoix_like.core.types import Key, Tree
from stoix_like.networks.distributions import Categorical
from stoix_like.search.base import RecurrentFn, Root, SearchConfig, SearchOutput, heaviest


def gumbel_policy(
    root: Root, recurrent_fn: RecurrentFn, key: Key, *, config: SearchConfig, greedy: bool = False
) -> SearchOutput:
    """Runs as many simulations as the particles would take steps, with mctx's own defaults.

    Each edge of the tree is simulated once, so in a stochastic task it stands for one outcome.

    Args:
        root: The one state to search from.
        recurrent_fn: Steps N states at once. Here N is 1.
        key: A random key.
        config: `num_particles * search_depth` is the budget.
        greedy: Whether the first actions are the likeliest ones, and not drawn ones.
    """
    import mctx

    def expand(_: None, key: Key, action: Array, node: Tree) -> tuple[Tree, Tree]:
        after, embedding = recurrent_fn(key[None], action, node[0])
        assert isinstance(after.prior, Categorical)
        alive = node[1] & ~after.last
        # At a time limit the value that is left is paid at once, as nothing follows in the tree.
        reward = after.reward + jnp.where(after.last, config.search_gamma * after.value, 0)
        output = mctx.RecurrentFnOutput(
            reward=jnp.where(node[1], reward, 0),
            discount=jnp.where(alive, config.search_gamma, 0),
            prior_logits=jnp.where(alive[:, None], after.prior.log_probs, 0),
            value=jnp.where(alive, after.value, 0),
        )
        return output, (embedding, alive)

    assert isinstance(root.prior, Categorical)
    prior, value, node = jax.tree.map(
        lambda x: jnp.asarray(x)[None], (root.prior, root.value, (root.embedding, True))
    )
    found = mctx.gumbel_muzero_policy(
        None,
        key,
        mctx.RootFnOutput(prior_logits=prior.log_probs, value=value, embedding=node),
        expand,
        num_simulations=config.num_particles * config.search_depth,
        invalid_actions=~prior.legal,
        gumbel_scale=0.0 if greedy else 1.0,
    )
    weights, summary = found.action_weights[0], found.search_tree.summary()
    values = jnp.where(summary.visit_counts > 0, summary.qvalues, summary.value)[0]
    advantages = values[root.prior.stratified_sample(key, config.num_particles)] - root.value
    improved = heaviest(jnp.arange(len(weights)), weights)
    return SearchOutput(*improved, advantages, weights @ values, found.action[0])
