"""Reads the feed-forward discrete actor in a checkpoint that Stoix wrote."""

from typing import Any

import jax
import numpy as np
from etils.epath import Path

from stoix_like.config.schema import EnvConfig
from stoix_like.core.encoding import view_shape
from stoix_like.core.environment import EnvSpec
from stoix_like.core.errors import UsageError
from stoix_like.core.system import NetworkConfig
from stoix_like.core.types import Tree
from stoix_like.networks.actor_critic import ActorNetwork
from stoix_like.networks.statistics import Normaliser
from stoix_like.networks.stoix import class_name
from stoix_like.policies import saved
from stoix_like.policies.request import Request
from stoix_like.policies.saved import MakeTask, SavedNetwork, SavedPolicy
from stoix_like.storage import files, progress, trees

_CONFIGS = ("metadata/_ROOT_METADATA", "metadata/metadata")  # Orbax's versions differ.
_ACTORS = (("actor_params", "online"), ("actor_params",), ("online",))  # Systems differ.
_HEADS = ("CategoricalHead", "DiscreteQNetworkHead")
_INPUTS = ("None", "ArrayInput", "ObservationInput", "FeatureInput")
_SUITES = ("gymnax", "gymnasium")
_SETTLED_BATCHES = (
    1000  # How many batches its statistics count for, in a run that starts from them.
)


def root_of(path: Path) -> Path | None:
    """Stoix's folder of checkpoints, if `path` is that folder, a step in it or a step's item."""
    parents = [x for x in files.absolute(path).parents[:2] if x.name]
    for root in (path, *parents):
        if "checkpointer_version" in _config(root):
            return root
    return None


def read(root: Path, path: Path, request: Request, make_task: MakeTask) -> SavedPolicy:
    """Opens the actor at `path`, which is the folder `root` or lies inside it."""
    request.refuse_network(path)
    step, config = _step(root, path, request), _config(root)
    with files.reraise_as(f"{root} has no Stoix configuration with an actor", UsageError):
        actor, system = config["network"]["actor_network"], str(config["system"]["system_name"])
        _refuse_unknown(actor, config["env"], root)
        suite, name = config["env"]["env_name"], config["env"]["scenario"]["name"]
        trained = EnvConfig(f"{suite}/{name}", dict(config["env"].get("kwargs") or {}))
    env, task = make_task(trained if suite in _SUITES else None)

    folder = root / str(step) / "default"
    settings = NetworkConfig(module="stoix", kwargs={"torso": actor["pre_torso"]})
    with files.reraise_as(f"{root} describes a network that does not fit {env.name}", UsageError):
        wanted = saved.weight_shapes(ActorNetwork(settings, task.spec))
    weights = saved.fitted(_actor_weights(folder), wanted, folder, task.spec)
    normalises = config["system"].get("normalize_observations")
    normaliser = _normaliser(folder, task.spec) if normalises else None
    stats = normaliser and saved.statistics_of(normaliser, _SETTLED_BATCHES)
    network = SavedNetwork(settings, weights, normaliser, stats)
    notes = ["With greedy=false, its action values are taken for logits."]
    notes *= class_name(actor["action_head"]) != "CategoricalHead"
    player, params = network.policy_only(task.spec)
    return SavedPolicy(player, params, network, system, env, step, notes=tuple(notes))


def _config(root: Path) -> dict[str, Any]:
    for file in (root / name for name in _CONFIGS):
        if file.exists():
            document = files.read_document(file)
            return document.get("custom_metadata") or document.get("custom") or document
    return {}


def _step(root: Path, path: Path, request: Request) -> int:
    """The step that `path` lies in, or else the one that the request chooses."""
    if inner := files.absolute(path).parts[len(files.absolute(root).parts) :]:
        if not inner[0].isdecimal():
            raise UsageError(f"{path} is not a checkpoint. Its steps are in {root}.")
        request.refuse_choice(path, int(inner[0]))
        return int(inner[0])
    steps = progress.steps_in(root)
    scores = {step: root / str(step) / "metrics/metrics" for step in steps}
    returns = {
        step: files.read_document(file).get("episode_return", -np.inf)
        for step, file in scores.items()
        if file.exists()
    }
    best = max(returns, key=lambda step: (returns[step], step), default=None)
    return request.choose_step(root, steps, best) or steps[-1]


def _refuse_unknown(actor: dict[str, Any], env: dict[str, Any], root: Path) -> None:
    """Refuses an actor or an environment wrapper that cannot be rebuilt here."""
    head, layer = (class_name(actor.get(key, {})) for key in ("action_head", "input_layer"))
    wrapper = class_name(env.get("wrapper") or {})
    faults = {
        "a recurrent network": "rnn_layer" in actor or "post_torso" in actor,
        f"a {head}": head not in _HEADS,
        f"a {layer}": layer not in _INPUTS,
        f"the wrapper {wrapper}": wrapper not in ("None", "FlattenObservationWrapper"),
    }
    for fault in (fault for fault, found in faults.items() if found):
        raise UsageError(
            f"{root} has {fault}. Of Stoix's checkpoints, feed-forward discrete actors can be read."
        )


def _actor_weights(folder: Path) -> Tree:
    for keys in _ACTORS:
        if modules := trees.read_branch(folder, "learner_state", "params", *keys, "params"):
            torso = {"module": modules.pop("torso", {})}
            return {"params": {**modules, "shared_torso": torso}}
    raise UsageError(f"{folder} has no actor's parameters under learner_state/params.")


def _normaliser(folder: Path, spec: EnvSpec) -> Normaliser:
    found = trees.read_branch(folder, "learner_state", "running_statistics") or {}
    shape = view_shape(spec)
    found = {name: found[name] for name in ("mean", "std") if name in found}
    wanted = dict.fromkeys(("mean", "std"), jax.ShapeDtypeStruct((np.prod(shape),), np.float32))
    flat = {name: x.reshape(-1) if x.shape == shape else x for name, x in found.items()}
    stats = saved.fitted(flat, wanted, folder / "running_statistics", spec)
    return Normaliser(stats["mean"].reshape(shape), stats["std"].reshape(shape), np.inf)
