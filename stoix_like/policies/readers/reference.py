"""Reads a checkpoint in the reference layout that comes without its run's settings.

That layout is an SPO learner state, with its weights under `learner_state/params/ac_params`. The
network's settings are inferred from the names and shapes of the arrays.
"""

from typing import Any

import jax
import numpy as np
from etils.epath import Path

from stoix_like.config import catalogue, layers
from stoix_like.core.errors import UsageError
from stoix_like.core.types import Tree
from stoix_like.policies.readers import runs
from stoix_like.policies.request import Request
from stoix_like.policies.saved import MakeTask, SavedPolicy, fitted
from stoix_like.storage import files, inspection, progress, trees

_PARAMS = ("learner_state", "params")


def read(path: Path, request: Request, make_task: MakeTask) -> SavedPolicy:
    """Opens the checkpoint as an SPO agent, with notes of what was inferred or assumed."""
    if steps := progress.steps_in(path):
        path /= str(request.choose_step(path, steps, best=None) or steps[-1])
    folder = _learner_state(path)
    names = (files.absolute(folder).name, files.absolute(folder).parent.name)
    step = next((int(name) for name in names if name.isdecimal()), None)
    request.refuse_choice(path, step)
    found = trees.read_branch(folder, *_PARAMS)
    kind, (env, task) = catalogue.find_system("spo"), make_task(None)
    with files.reraise_as(f"{folder} is not in the reference layout", UsageError):
        inferred = _inferred_settings(found)
    overrides = {"network": request.network, "system": request.search_settings(kind)}
    config = layers.parse_run(kind, inferred, overrides)
    system = kind(config.system, config.network, task.spec, config.num_envs)
    wanted = jax.eval_shape(system.init, np.zeros(2, np.uint32)).params
    unused = ("target_ac_params", "ema_ac_params")
    found = {name: x for name, x in found.items() if name in wanted._fields and name not in unused}
    params = fitted(found, wanted._replace(target_ac_params=None), folder, task.spec)

    network = config.network
    notes = [
        f"{path} has no settings. Its arrays give a torso of {' x '.join(map(str, network.torso))}"
        f"{' with LayerNorm' * network.layer_norm}, and observations that are"
        f" {'normalised' if params.observation_stats else 'not normalised'}."
    ]
    if "activation" not in request.network:
        notes.append("Assumed network.activation=relu (ReLU): give that key if it was another.")
    if not params.value_stats:
        assumed = "Assumed that the critic's outputs are returns"
        notes.append(f"{assumed}, which matters only to a search.")
    portable = runs.network_of(system, config, params)
    return SavedPolicy(system, params, portable, "spo", env, step, notes=tuple(notes))


def _learner_state(path: Path) -> Path:
    """Finds the folder under `path` that holds the learner state's arrays."""
    for tree in inspection.find_trees(path):
        if any(keys[:3] == (*_PARAMS, "ac_params") for keys in trees.entries(tree)):
            folder = tree if tree.is_dir() else tree.parent
            if not any(x.is_dir() or x.suffix == ".ocdbt" for x in files.children(folder)):
                raise UsageError(
                    f"{folder} has the list of a checkpoint's arrays, but not the arrays."
                    " `stoix-like inspect` shows the list."
                )
            return folder
    raise UsageError(
        f"{path} has no learner_state/params/ac_params, nor is it Stoix's with its metadata/."
        " `stoix-like inspect` shows what it has."
    )


def _inferred_settings(params: Tree) -> dict[str, Any]:
    """The settings that can be told from the parameters' names and shapes."""
    modules = params["ac_params"]["params"]
    torso = modules.get("shared_torso") or modules.get("actor_torso", {})
    network = {
        "shared": "actor_torso" not in modules,
        "torso": _widths(torso),
        "layer_norm": "LayerNorm_0" in torso,
        "action_head": _widths(modules["action_head"].get("hidden", {})),
        "critic_head": _widths(modules["critic_head"].get("hidden", {})),
    }
    system = {
        "normalise_observations": "observation_stats" in params,
        "normalise_values": "value_stats" in params,
    }
    return {"network": network, "system": system}


def _widths(module: Tree) -> list[int]:
    count = sum(name.startswith("Dense_") for name in module)
    return [module[f"Dense_{number}"]["kernel"].shape[-1] for number in range(count)]
