"""Training and loading policies from Python."""

import dataclasses
import json
import os
import pathlib
import signal
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import flax.linen as nn
import jax

from stoix_like.config import catalogue, layers
from stoix_like.config.schema import RunConfig
from stoix_like.core import user_code
from stoix_like.core.errors import UsageError
from stoix_like.core.settings import NAMED_GROUPS, flatten_keys, nest_keys, parse
from stoix_like.core.system import NetworkConfig, System, SystemConfig
from stoix_like.platform import hosts, patches
from stoix_like.platform.signals import Interrupted
from stoix_like.policies.policy import Policy
from stoix_like.policies.readers import opening, states
from stoix_like.policies.readers.settings import saved_settings
from stoix_like.policies.request import Request
from stoix_like.storage import files, metrics
from stoix_like.storage.run_directory import RunDirectory

if TYPE_CHECKING:
    from stoix_like.experiment.callbacks.user import Callback

MAX_EAGER_BYTES = 2**23  # Of metrics.jsonl.


@dataclass(frozen=True)
class Run:
    """A finished run, as `train` returns it."""

    run_dir: os.PathLike[str]  # Where it lives.
    step: int  # The step that it ended at.
    metrics: list[dict[str, Any]] = dataclasses.field(repr=False)  # The lines of metrics.jsonl.
    policy: Policy  # That of the last checkpoint. In a population it is member 0's.

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """The `metrics` of a long run are read only when they are first used."""
            if name != "metrics":
                raise AttributeError(f"'Run' object has no attribute {name!r}")
            vars(self)[name] = metrics.read_lines(RunDirectory.at(self.run_dir).metrics)
            return vars(self)[name]


def train(
    algorithm: str | type[System] | None = None,
    /,
    *,
    torso: nn.Module | None = None,
    callbacks: "Sequence[Callback]" = (),
    **settings: Any,
) -> Run:
    """Starts or resumes a run, as `python -m systems.NAME` does, and returns it when it is done.

    It leaves JAX's settings and the signal handlers as it found them.

    Args:
        algorithm: "mpo", "vmpo", "spo", "ppo", or a `System` class of your own.
        torso: A Flax module to use in the place of the MLP. It takes a batch of observations.
        callbacks: Objects with any of the methods of `Callback`.
        settings: The keys of the command line. A group is a dictionary, `system={"gamma": 0.9}`,
            or its keys are dotted, `**{"system.gamma": 0.9}`. `env` is "SUITE/NAME", a gymnax or
            Brax environment, or a function that makes a Gymnasium one.

    Raises:
        UsageError: For a mistake in the arguments, before anything is written.
        RunError: If the run fails.
        KeyboardInterrupt: After Ctrl-C, once the run has been saved.
    """
    from stoix_like.experiment import run
    from stoix_like.experiment.callbacks import user

    callbacks = user.checked(callbacks or ())
    if algorithm is None and isinstance(settings.get("system"), str | type):
        algorithm = settings.pop("system")
    system = catalogue.find_system(algorithm) if isinstance(algorithm, str) else algorithm
    if not (isinstance(system, type) and issubclass(system, System)):
        raise UsageError(f"train takes a system's name or class first, not {algorithm!r}.")
    if settings.get("compile_for"):
        raise UsageError(
            "compile_for makes no run. Use it as python -m systems.NAME compile_for=..."
        )
    overrides = _as_overrides(
        system, settings | ({} if torso is None else {"network.torso": torso})
    )
    try:
        directory = run.train(system, overrides, callbacks=callbacks)
    except Interrupted as stop:
        kind = KeyboardInterrupt if stop.number == signal.SIGINT else SystemExit
        raise kind(128 + stop.number) from None
    module = (saved_settings(directory).values or {})["network"][
        "module"
    ] or ""  # It has just been run.
    allow = [x for x in [module.partition(":")[0]] if x]
    policy = load_policy(directory.path, member=0, allow=allow)
    where = directory.path if files.is_remote(directory.path) else pathlib.Path(directory.path)
    result = Run(where, policy.step or 0, [], policy)
    if directory.metrics.stat().length > MAX_EAGER_BYTES:
        del vars(result)["metrics"]
    else:
        result.metrics.extend(metrics.iter_lines(directory.metrics))
    for on_end in user.listeners(callbacks, "on_end") if hosts.is_leader() else ():
        on_end(result)
    return result


def load_policy(
    path: str | os.PathLike[str],
    *,
    checkpoint: str | int = "last",
    member: int | None = None,
    allow: str | Sequence[str] = (),
    ema: bool = True,
    env: str | None = None,
    activation: str | None = None,
    torso: nn.Module | None = None,
) -> Policy:
    """Opens the policy in a run directory, a checkpoint or an export.

    Args:
        path: A local path, or one that starts with gs://.
        checkpoint: Which of a run's checkpoints: "last", "best" or a step.
        member: Which member of a population, counted from 0.
        allow: The modules that hold the run's own system or torso. No other is imported.
        ema: Whether to use the moving average of the weights, if the run kept one.
        env: The task, for a checkpoint that does not record its settings.
        activation: The nonlinearity of such a checkpoint's network, if it is not "relu".
        torso: The module that it was trained with, if that module's fields could not be saved.
    """
    if torso is not None:
        _torso_settings(torso)
    asked: dict[str, Any] = {"checkpoint": checkpoint, "member": member, "ema": ema}
    asked |= {"allow": allow if isinstance(allow, str) else list(allow)}
    asked |= {"env": {"name": env} if env else {}}
    asked |= {"network": {"activation": activation} if activation else {}}
    with patches.for_a_run():
        saved = opening.open_policy(path, parse(Request, asked))
        policy = Policy(saved)
    for note in saved.notes:
        warnings.warn(note, stacklevel=2)
    return policy


def load_state(
    path: str | os.PathLike[str],
    *,
    checkpoint: str | int = "last",
    member: int | None = None,
    device: Any = None,
) -> dict[str, Any]:
    """Reads a checkpoint's whole learner state, whichever devices wrote it.

    It imports none of the run's own code.

    Args:
        path: A run directory or one of its checkpoints.
        checkpoint: Which of a run's checkpoints: "last", "best" or a step.
        member: Which member of a population. Without it, each array starts with an axis of members.
        device: A JAX device or sharding to put the arrays on. Without it they are NumPy's.

    Returns:
        Nested dictionaries and lists under `params`, `opt_states` with Adam's `mu` and `nu`,
        `buffer_state`, `key`, `env_state` and `timestep`, as far as the run has them.
    """
    request = parse(Request, {"checkpoint": checkpoint, "member": member})
    with patches.for_a_run():
        state, notes = states.read(opening.existing_path(path), request)
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return state if device is None else jax.device_put(state, device)


def _as_overrides(system: type[System], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Nested plain values, as the command line gives them."""
    groups = SystemConfig | NetworkConfig
    given = {k: dataclasses.asdict(x) if isinstance(x, groups) else x for k, x in settings.items()}
    overrides: dict[str, Any] = {}
    for key, value in flatten_keys(given):
        if isinstance(value, nn.Module) and key in ("network", "network.torso"):
            overrides |= flatten_keys(_torso_settings(value), "network.")
        elif isinstance(value, Mapping):  # An empty group.
            continue
        elif key in ("env", "env.name") and not isinstance(value, str):
            overrides["env.name"] = f"python/{_name_of_task(value)}"
        elif key == "env.randomise" and callable(value):
            overrides[key] = _name_of_task(value)
        else:
            layers.refuse_unknown_keys(nest_keys({key: None}), RunConfig(system=system.Config()))
            overrides[f"{key}.name" if key in NAMED_GROUPS else key] = _plain(key, value)
    return nest_keys(overrides)


def _plain(key: str, value: Any) -> Any:
    def converted(odd: Any) -> Any:
        return os.fspath(odd) if isinstance(odd, os.PathLike) else odd.tolist()

    try:
        return json.loads(json.dumps(value, default=converted))
    except AttributeError:
        raise UsageError(
            f"{key}={value!r} cannot be saved in config.yaml: it is not plain data."
        ) from None


def _name_of_task(task: Any) -> str:
    """Registers a task or a randomiser under the name of its class or function."""
    maker = task[0] if isinstance(task, tuple) and task else getattr(task, "func", task)
    maker = maker if hasattr(maker, "__qualname__") else type(maker)
    return user_code.register(user_code.qualified(maker), task)


def _torso_settings(module: nn.Module) -> dict[str, Any]:
    """The settings that name a torso: its class and its fields, or else the object itself."""
    fields = [x for x in dataclasses.fields(module) if x.name not in ("parent", "name")]
    given = {x.name: value for x in fields if (value := getattr(module, x.name)) is not x.default}
    try:
        return {"module": user_code.name_of(type(module)), "kwargs": json.loads(json.dumps(given))}
    except TypeError:
        return {"module": user_code.register(user_code.qualified(type(module)) + "()", module)}
