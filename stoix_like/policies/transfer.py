"""`init_from`: a new run takes its network, weights and statistics from a trained policy."""

import jax

from stoix_like.config.schema import RunConfig
from stoix_like.core.errors import UsageError
from stoix_like.core.types import Tree
from stoix_like.networks.actor_critic import ActorNetwork
from stoix_like.platform import placement
from stoix_like.policies.saved import SavedPolicy
from stoix_like.rl.params import Params
from stoix_like.storage import trees


def check_source(source: SavedPolicy, config: RunConfig, shapes: Tree) -> str:
    """Refuses a run that the source's policy does not fit, or returns a notice of what is taken.

    `shapes` are those of the parameters of one of the new run's members.
    """
    network, name = source.require_network("init_from"), f"init_from={config.init_from}"
    if not isinstance(shapes, Params):
        raise UsageError(f"{name} needs a system that is a stoix_like.ActorCritic.")
    if network.config.activation != config.network.activation and not network.config.module:
        raise UsageError(f"{name} has network.activation={network.config.activation}.")
    if (network.observation_stats is None) != (shapes.observation_stats is None):
        had = str(network.observation_stats is not None).lower()
        raise UsageError(f"{name} has system.normalise_observations={had}.")
    own = ActorNetwork(config.network, source.player.spec)
    ours = _shapes(own.policy_weights(shapes.ac_params))
    theirs = _shapes(network.policy_only(source.player.spec)[1].weights)
    for path in sorted({*ours, *theirs}):
        if ours.get(path) != theirs.get(path):
            raise UsageError(
                f"{name} has {path} of shape {theirs.get(path)}, where this run has"
                f" {ours.get(path)}. Leave out the network's keys: they are taken from it."
            )
    taken = "policy and critic" if _critic_fits(source, config, shapes) else "policy"
    step = "" if source.step is None else f" at step {source.step:,}"
    return f"The {taken} of {config.init_from}{step} will be the start."


def initial_params(source: SavedPolicy, config: RunConfig, fresh: Params, shapes: Params) -> Params:
    """The `fresh` parameters with the source's policy and statistics, and its critic if it fits.

    The dual variables, the optimisers and the replay start afresh. `shapes` are those of a single
    member's parameters, and every member of a population gets the same weights.
    """
    network = source.require_network("init_from")
    critic = _critic_fits(source, config, shapes)
    own, weights = ActorNetwork(config.network, source.player.spec), network.weights
    of_critic = own.critic_weights(weights if critic else jax.device_get(fresh.ac_params))
    weights = {"params": own.policy_weights(weights)["params"] | of_critic["params"]}
    params = fresh.map_weights(lambda _: weights)._replace(
        observation_stats=network.observation_stats,
        value_stats=network.value_stats if critic else fresh.value_stats,
    )
    return placement.place_like(fresh, params)


def _critic_fits(source: SavedPolicy, config: RunConfig, ours: Params) -> bool:
    """Whether the source's critic has the new run's system, settings and shapes."""
    network = source.require_network("init_from")
    settings = network.critic_settings
    critic = ActorNetwork(config.network, source.player.spec).critic_weights
    return (
        source.system == config.system.name
        and all(getattr(config.system, key, None) == value for key, value in settings.items())
        and _shapes(critic(network.weights)) == _shapes(critic(ours.ac_params))
    )


def _shapes(weights: Tree) -> dict[str, tuple[int, ...]]:
    return {path: x.shape for path, x in trees.by_path(weights["params"]).items()}
