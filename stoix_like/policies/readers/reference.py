"""The policy in a bare checkpoint of the reference layout, whose settings must be inferred."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from etils.epath import Path

from stoix_like.config import catalogue, layers
from stoix_like.config.catalogue import Task
from stoix_like.config.schema import EnvConfig
from stoix_like.core.errors import UsageError
from stoix_like.core.types import Tree
from stoix_like.policies.readers import runs
from stoix_like.policies.request import Request
from stoix_like.policies.saved import SavedPolicy, fitted
from stoix_like.storage import checkpoints, files, inspection, trees

_PARAMS = ("learner_state", "params")


def read(
    path: Path, request: Request, make_task: Callable[[None], tuple[EnvConfig, Task]]
) -> SavedPolicy:
    """It is opened as the SPO agent that the layout is that of."""
    if steps := checkpoints.steps_in(path):
        path /= str(request.choose_step(path, steps, best=None) or steps[-1])
    folder = _learner_state(path)
    names = (files.absolute(folder).name, files.absolute(folder).parent.name)
    step = next((int(name) for name in names if name.isdecimal()), None)
    request.refuse_choice(path, step)
    found = trees.read_branch(folder, *_PARAMS)
    kind, (env, task) = catalogue.find_system("spo"), make_task(None)
    with files.failing_as(f"{folder} is not in the reference layout", UsageError):
        inferred = _inferred(found)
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
        notes.append(
            "Assumed that the critic's outputs are returns, which matters only to a search."
        )
    portable = runs.network_of(system, config, params)
    return SavedPolicy(system, params, portable, "spo", env, step, notes=tuple(notes))


def _learner_state(path: Path) -> Path:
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


def _inferred(params: Tree) -> dict[str, Any]:
    modules = params["ac_params"]["params"]
    torso = modules.get("shared_torso") or modules.get("actor_torso", {})
    network = {
        "shared": "actor_torso" not in modules,
        "torso": _widths(torso),
        "layer_norm": "LayerNorm_0" in torso,
        **{
            head: _widths(modules[head].get("hidden", {}))
            for head in ("action_head", "critic_head")
        },
    }
    system = {
        "normalise_observations": "observation_stats" in params,
        "normalise_values": "value_stats" in params,
    }
    return {"network": network, "system": system}


def _widths(module: Tree) -> list[int]:
    count = sum(name.startswith("Dense_") for name in module)
    return [module[f"Dense_{number}"]["kernel"].shape[-1] for number in range(count)]
