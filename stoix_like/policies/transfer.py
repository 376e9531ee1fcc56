"""`init_from`: a new run takes its network, weights and statistics from a trained policy."""

from typing import Any

from stoix_like.config.schema import RunConfig
from stoix_like.core.errors import UsageError
from stoix_like.core.types import Tree
from stoix_like.platform import placement
from stoix_like.policies.saved import SavedPolicy
from stoix_like.rl.actor_critic import ActorCritic
from stoix_like.rl.params import Params
from stoix_like.storage import trees


def check_source(source: SavedPolicy, config: RunConfig, system: Any, shapes: Tree) -> str:
    """Refuses a run that the source's policy does not fit, or returns a notice of what is taken.

    `shapes` are those of the parameters of one member of the new run, which trains `system`.
    """
    network, name = source.require_network("init_from"), f"init_from={config.init_from}"
    if not isinstance(system, ActorCritic):
        raise UsageError(f"{name} needs a system that is a stoix_like.ActorCritic.")
    if network.config.activation != config.network.activation and not network.config.module:
        raise UsageError(f"{name} has network.activation={network.config.activation}.")
    if (network.observation_stats is None) != (shapes.observation_stats is None):
        had = str(network.observation_stats is not None).lower()
        raise UsageError(f"{name} has system.normalise_observations={had}.")
    policy, _ = system.network_class.split_weights(shapes.ac_params)
    ours, theirs = _shapes(policy), _shapes(network.weights)
    for path in sorted({*ours, *theirs}):
        if ours.get(path) != theirs.get(path):
            raise UsageError(
                f"{name} has {path} of shape {theirs.get(path)}, where this run has"
                f" {ours.get(path)}. Leave out the network's keys: they are taken from it."
            )
    taken = "policy and critic" if _critic_fits(source, system, shapes) else "policy"
    step = "" if source.step is None else f" at step {source.step:,}"
    return f"The {taken} of {config.init_from}{step} will be the start."


def initial_params(source: SavedPolicy, system: Any, fresh: Params, shapes: Params) -> Params:
    """The `fresh` parameters with the source's policy and statistics, and its critic if it fits.

    The dual variables, the optimisers and the replay start afresh. `shapes` are those of a single
    member's parameters, and every member of a population gets the same weights.
    """
    network = source.require_network("init_from")
    critic, stats = _critic_fits(source, system, shapes), network.observation_stats
    _, untrained = system.network_class.split_weights(fresh.ac_params)
    of_critic = network.critic_weights if critic else untrained
    weights = {"params": network.weights["params"] | of_critic["params"]}
    if stats and shapes.observation_stats:
        stats = stats.like(shapes.observation_stats)
    params = fresh.map_weights(lambda _: weights)._replace(
        observation_stats=stats,
        value_stats=network.value_stats if critic else fresh.value_stats,
    )
    return placement.place_like(fresh, params)


def _critic_fits(source: SavedPolicy, system: ActorCritic, ours: Params) -> bool:
    """Whether the source has a critic with the new run's system, settings and shapes."""
    network, config = source.require_network("init_from"), system.config
    if not network.critic_weights or source.system != config.name:
        return False
    _, critic = system.network_class.split_weights(ours.ac_params)
    same = all(getattr(config, key, None) == x for key, x in network.critic_settings.items())
    return same and _shapes(network.critic_weights) == _shapes(critic)


def _shapes(weights: Tree) -> dict[str, tuple[int, ...]]:
    return {path: x.shape for path, x in trees.by_path(weights["params"]).items()}
