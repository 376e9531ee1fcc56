"""`init_from`: a new run takes its network, weights and statistics from a trained policy."""

import dataclasses
from typing import Any

import jax

from stoix_like.config.schema import RunConfig
from stoix_like.core.errors import UsageError
from stoix_like.core.records import Tree
from stoix_like.policies.saved import SavedPolicy
from stoix_like.rl.learner import Params
from stoix_like.runtime import placement
from stoix_like.storage import layout


def inherited_settings(source: SavedPolicy, system: str) -> dict[str, Any]:
    """Those under which the weights mean what they did. Another system keeps its own critic."""
    network = source.require_network("init_from")
    settings = dataclasses.asdict(network.config)
    of_system = {"normalise_observations": network.observation_stats is not None}
    if source.system == system and network.critic_settings:
        return {"network": settings, "system": of_system | network.critic_settings}
    del settings["critic_head"]
    return {"network": settings, "system": of_system}


def check(source: SavedPolicy, config: RunConfig, shapes: Tree) -> str:
    """Refuses a run that the source's policy does not fit, and otherwise says what is taken."""
    network, name = source.require_network("init_from"), f"init_from={config.init_from}"
    if not isinstance(shapes, Params):
        raise UsageError(f"{name} needs a system that is a stoix_like.ActorCritic.")
    if network.config.activation != config.network.activation and not network.config.module:
        raise UsageError(f"{name} has network.activation={network.config.activation}.")
    if (network.observation_stats is None) != (shapes.observation_stats is None):
        had = str(network.observation_stats is not None).lower()
        raise UsageError(f"{name} has system.normalise_observations={had}.")
    ours, theirs = (_shapes(x, critic=False) for x in (shapes.ac_params, network.weights))
    for path in sorted({*ours, *theirs}):
        if ours.get(path) != theirs.get(path):
            raise UsageError(
                f"{name} has {path} of shape {theirs.get(path)}, where this run has"
                f" {ours.get(path)}. Leave out the network's keys: they are taken from it."
            )
    taken = "policy and critic" if _critic_fits(source, config, shapes) else "policy"
    step = "" if source.step is None else f" at step {source.step:,}"
    return f"The {taken} of {config.init_from}{step} will be the start."


def adopted(source: SavedPolicy, config: RunConfig, fresh: Params, shapes: Params) -> Params:
    """The duals, like the optimisers and the replay, stay as they are at any start.

    `shapes` are a single member's. Every member of a population gets the same weights.
    """
    network = source.require_network("init_from")
    critic = _critic_fits(source, config, shapes)
    modules = {
        name: module
        if name.startswith("critic_") and not critic
        else network.weights["params"][name]
        for name, module in jax.device_get(fresh.ac_params["params"]).items()
    }
    copies = [name for name, x in fresh._asdict().items() if name.endswith("ac_params") and x]
    params = fresh._replace(
        **dict.fromkeys(copies, {"params": modules}),  # noqa: RUF024  Each is copied below.
        observation_stats=network.observation_stats,
        value_stats=network.value_stats if critic else fresh.value_stats,
    )
    return placement.in_place_of(fresh, params)


def _critic_fits(source: SavedPolicy, config: RunConfig, ours: Params) -> bool:
    network = source.require_network("init_from")
    settings = network.critic_settings
    return (
        source.system == config.system.name
        and all(getattr(config.system, key, None) == value for key, value in settings.items())
        and _shapes(network.weights, critic=True) == _shapes(ours.ac_params, critic=True)
    )


def _shapes(weights: Tree, critic: bool) -> dict[str, tuple[int, ...]]:
    leaves = layout.by_path(weights["params"]).items()
    return {path: x.shape for path, x in leaves if path.startswith("critic_") == critic}
