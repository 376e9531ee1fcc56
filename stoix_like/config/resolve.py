"""From what the user typed to the whole configuration of a run.

Later sources win: the dataclasses' defaults, the presets (or, on a resume, the run's own
config.yaml), the network of `init_from`, the named network, and what was typed.
"""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import jax

from stoix_like.config import catalogue, population, presets
from stoix_like.config.presets import Layer
from stoix_like.config.schema import DatasetConfig, EnvConfig, RunConfig
from stoix_like.core import user_code
from stoix_like.core.errors import UsageError, unknown
from stoix_like.core.names import same_task
from stoix_like.core.settings import NAMED, dotted, parse, replaced, walk
from stoix_like.core.system import System

# These change neither the learner state nor the experiment, so a resume may change them.
ADJUSTABLE = (
    *("total_steps", "run_dir", "stop_at_return", "allow", "compile_for"),
    *("eval.", "checkpoint.", "log.", "actors.", "cluster.", "dataset.download"),
)
# Scores with and without search could not be ranked together, and the lag is part of the state.
FIXED = ("eval.search", "actors.lag")


def name_of(system: type[System]) -> str:
    return system.Config.name or system.__name__.lower()


def parse_run(system: type[System], *layers: Layer) -> RunConfig:
    """The defaults overridden by `layers`, checked."""
    values = _merged(*map(_long_form, layers))
    of_system = values.get("system", {})
    name = name_of(system)
    if (typed := str(of_system.get("name", name))) != name:
        if typed not in catalogue.SYSTEMS:
            raise unknown("system", typed, catalogue.SYSTEMS)
        raise UsageError(f"this command runs {name}. For {typed}: python -m systems.{typed}")
    refuse_unknown_keys(values, RunConfig(system=system.Config()))
    of_system = parse(system.Config, {**of_system, "name": name}, "system.")
    config = parse(RunConfig, {**values, "system": of_system})
    if config.eval.search and not system.searches:
        raise UsageError(f"eval.search=true needs a system that searches, and {name} does not.")
    return population.checked(config)


def resolve(
    system: type[System], typed: Layer, saved: Layer | None = None, inherited: Layer | None = None
) -> RunConfig:
    """The configuration of a new run, or of the one whose config.yaml holds `saved`."""
    typed = _long_form(typed)
    refuse_unknown_keys(typed, RunConfig(system=system.Config()))
    choices = {
        key: typed[key]
        for key in ("env", "network", "dataset", "preset", "compile_for")
        if key in typed
    }
    chosen = parse_run(system, choices)
    named = (
        [presets.network_layer(chosen.network.name)] if "name" in typed.get("network", {}) else []
    )
    if saved is not None:
        # A run that stopped at its return must be able to go on when the key is left out.
        config = parse_run(system, saved, {"stop_at_return": None}, *named, typed)
        config = _resumed(config, parse_run(system, saved))
        names = [
            "" if "name" in typed.get("env", {}) else catalogue.code_of(config.env.name),
            "" if "module" in typed.get("network", {}) else config.network.module,
        ]
        user_code.require_allowed(names, config.allow, config.run_dir)
        return config
    catalogue.check_suite(chosen.env.name)
    on_cpu = not (chosen.preset or chosen.compile_for) and jax.default_backend() == "cpu"
    preset = chosen.preset or ("cpu" if on_cpu else "accelerator")
    own = [inherited or {}, *named, typed]
    recurrent = parse_run(system, *({"network": x.get("network", {})} for x in own)).network.memory
    if chosen.dataset != DatasetConfig() and not chosen.dataset.name:
        raise UsageError("dataset.* has no effect without dataset=ID.")
    cases = {"memory": recurrent, "offline": chosen.dataset.offline}
    sections = [preset, *filter(cases.get, cases)]
    tuned = presets.tuned_layers(name_of(system), chosen.env.name, *sections)
    config = parse_run(system, *tuned, *own, {"preset": preset})
    config = dataclasses.replace(config, init_from=_portable(config.init_from))
    config = replaced(config, "dataset.name", _portable(config.dataset.name))
    return dataclasses.replace(config, anneal_steps=config.anneal_steps or config.total_steps)


def preset_env(name: str) -> EnvConfig:
    """A task as every system's presets would set it up."""
    catalogue.check_suite(name)
    values = _merged(*presets.tuned_layers("", name)).get("env", {})
    return parse(EnvConfig, {**values, "name": name}, "env.")


def _resumed(config: RunConfig, saved: RunConfig) -> RunConfig:
    if same_task(config.env.name, saved.env.name):
        config = replaced(config, "env.name", saved.env.name)
    if _last_part(config.init_from) == _last_part(saved.init_from):  # It may have moved since.
        config = replaced(config, "init_from", saved.init_from)
    if config.dataset.name and saved.dataset.name:  # Its checksum tells whether it is the same.
        saved = replaced(saved, "dataset.name", name := _portable(config.dataset.name))
        config = replaced(config, "dataset.name", name)
    changes = [
        f"{key}={new} (it has {old})"
        for (key, new, _), (_, old, _) in zip(walk(config), walk(saved), strict=True)
        if new != old and (key in FIXED or not key.startswith(ADJUSTABLE))
    ]
    if changes:
        raise UsageError(
            f"the run in {config.run_dir} cannot resume with {', '.join(changes)}."
            " Leave that out, or choose another run_dir."
        )
    return config


def _portable(path: str | None) -> str | None:
    return os.path.relpath(path) if path and os.path.isabs(path) else path


def _last_part(path: str | None) -> str | None:
    return path and os.path.basename(os.path.normpath(path))


def refuse_unknown_keys(values: Layer, defaults: RunConfig) -> None:
    """Offers the nearest key in any group: `gamma` is not at the top, but `system.gamma` exists."""
    known = [key for key, _, _ in walk(defaults)]
    groups = {key.partition(".")[0] for key in known}
    unchecked = tuple(f"{key}." for key, _, declared in walk(defaults) if declared.get("open"))
    for key, _ in dotted(values):
        if key not in known and key not in groups and not key.startswith(unchecked):
            elsewhere = [k for k in known if k.rpartition(".")[2] == key.rpartition(".")[2]]
            raise unknown("key", key, [*known, *NAMED], nearest=elsewhere)


def _long_form(layer: Layer) -> Layer:
    """`env: X` is short for `env: {name: X}`, and likewise for the others."""
    short = [k for k in NAMED if not isinstance(layer.get(k, {}), Mapping)]
    return {**layer, **{key: {"name": layer[key]} for key in short}}


def _merged(*layers: Layer) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            both = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
            result[key] = _merged(result[key], value) if both else value
    return result
