"""Actor-learner reinforcement learning in JAX, for the MPO family.

Public are the names in `__all__`, each system's class and config, and the documented commands,
keys and files. Everything else is internal.
"""

from __future__ import annotations

import importlib
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from stoix_like.api import Run, load_policy, load_state, train
    from stoix_like.core.environment import Environment, EnvSpec, Outcome
    from stoix_like.core.errors import RunError, UsageError
    from stoix_like.core.settings import setting
    from stoix_like.core.spaces import Box, Discrete, Image, MultiDiscrete, Numbers
    from stoix_like.core.system import Mode, NetworkConfig, System, SystemConfig
    from stoix_like.core.types import Agent, Observation, Rollout
    from stoix_like.experiment.callbacks.user import Callback
    from stoix_like.policies.policy import Policy
    from stoix_like.rl.actor_critic import ActorCritic
    from stoix_like.rl.optimiser import Optimiser
    from stoix_like.rl.params import Params
    from stoix_like.rl.returns import lambda_returns

__version__ = "0.1.0"
__all__ = [
    "ActorCritic",
    "Agent",
    "Box",
    "Callback",
    "Discrete",
    "EnvSpec",
    "Environment",
    "Image",
    "Mode",
    "MultiDiscrete",
    "NetworkConfig",
    "Numbers",
    "Observation",
    "Optimiser",
    "Outcome",
    "Params",
    "Policy",
    "Rollout",
    "Run",
    "RunError",
    "System",
    "SystemConfig",
    "UsageError",
    "__version__",
    "lambda_returns",
    "load_policy",
    "load_state",
    "main",
    "setting",
    "train",
]

_IMPORTED_AT_NS = time.time_ns()  # A file that changes later may not be the one that was loaded.

# A wheel has `envs` and `configs` inside this package. In a checkout they lie beside it.
_here = Path(__file__).parent
if not (_here / "envs").is_dir():
    __path__.append(str(_here.parent))

_HOMES = {
    "api": "Run load_policy load_state train",
    "experiment.callbacks.user": "Callback",
    "core.environment": "Environment EnvSpec Outcome",
    "core.errors": "RunError UsageError",
    "core.types": "Agent Observation Rollout",
    "core.settings": "setting",
    "core.spaces": "Box Discrete Image MultiDiscrete Numbers",
    "core.system": "Mode NetworkConfig System SystemConfig",
    "policies.policy": "Policy",
    "rl.actor_critic": "ActorCritic",
    "rl.optimiser": "Optimiser",
    "rl.params": "Params",
    "rl.returns": "lambda_returns",
}


def __getattr__(name: str) -> Any:
    """Each name is imported when it is first used, so that `--help` and workers start quickly."""
    for home, names in _HOMES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def main(system: type[System]) -> NoReturn:
    """Gives a `System` class the training command: trains it with `sys.argv`, and exits."""
    from stoix_like.cli import train

    train.main(system)
