"""Merges layers of settings into the configuration of a run.

Later layers win: the dataclasses' defaults, the presets (or, on a resume, the run's own
config.yaml), the network of `init_from`, the named network, and the user's overrides.
"""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax

from stoix_like.config import catalogue, population, presets
from stoix_like.config.presets import Layer
from stoix_like.config.schema import DatasetConfig, EnvConfig, RunConfig
from stoix_like.core import user_code
from stoix_like.core.environment import HostTask
from stoix_like.core.errors import UsageError, unknown
from stoix_like.core.settings import (
    NAMED_GROUPS,
    flatten_keys,
    iter_settings,
    parse,
    replaced,
    settings_with,
)
from stoix_like.core.spaces import choice_sizes, continuous_size
from stoix_like.core.suite import same_task
from stoix_like.core.system import System
from stoix_like.platform import cpu


def name_of(system: type[System]) -> str:
    """The name under which a system has its presets and its runs."""
    return system.Config.name or system.__name__.lower()


def parse_run(system: type[System], *layers: Layer) -> RunConfig:
    """Merges `layers` over the defaults, and checks every key and value."""
    values = _merged(*map(_long_form, layers))
    of_system = values.get("system", {})
    name = name_of(system)
    if (asked := str(of_system.get("name", name))) != name:
        if asked not in catalogue.SYSTEMS:
            raise unknown("system", asked, catalogue.SYSTEMS)
        raise UsageError(f"this command runs {name}. For {asked}: python -m systems.{asked}")
    refuse_unknown_keys(values, RunConfig(system=system.Config()))
    of_system = parse(system.Config, {**of_system, "name": name}, "system.")
    config = parse(RunConfig, {**values, "system": of_system})
    if config.eval.search and not system.searches:
        raise UsageError(f"eval.search=true needs a system that searches, and {name} does not.")
    return population.checked(config)


def parse_given(system: type[System], overrides: Layer, saved: Layer | None = None) -> RunConfig:
    """What the user and a saved run say, without the system's own settings and without presets.

    That is enough to choose the presets. It refuses an unknown key or suite, and a saved name
    that would import a module which the user has not allowed.
    """
    overrides = _long_form(overrides)
    refuse_unknown_keys(overrides, RunConfig(system=system.Config()))
    values = _merged(saved or {}, overrides)
    given = parse_run(system, {**values, "system": values.get("system", {}).get("name", {})})
    catalogue.suite_of(given.env.name)
    names = [
        "" if "name" in overrides.get("env", {}) else catalogue.code_of(given.env.name),
        "" if "randomise" in overrides.get("env", {}) else given.env.randomiser,
        "" if "module" in overrides.get("network", {}) else given.network.module,
    ]
    user_code.require_allowed(names, given.allow, given.run_dir)
    return given


def resolve_settings(
    system: type[System],
    overrides: Layer,
    saved: Layer | None = None,
    source: Layer | None = None,
    make_task: Callable[[EnvConfig], catalogue.Task] = catalogue.make_task,
) -> RunConfig:
    """Every setting of a run.

    Args:
        system: The algorithm.
        overrides: What the user gave.
        saved: The run's config.yaml, if it is being resumed. It takes the place of the presets.
        source: The settings that the weights of `init_from` depend on.
        make_task: Called if a preset depends on the task's actions, which its name does not tell.
    """
    given, overrides = parse_given(system, overrides, saved), _long_form(overrides)
    chooses_network = "name" in overrides.get("network", {})
    named = [presets.network_layer(given.network.name)] if chooses_network else []
    if saved is not None:
        # A run that stopped at its return must be able to go on when the key is left out.
        config = parse_run(system, saved, {"stop_at_return": None}, *named, overrides)
        return _resumed(config, parse_run(system, saved))

    if given.dataset != DatasetConfig() and not given.dataset.name:
        raise UsageError("dataset.* has no effect without dataset=ID.")
    preset = given.preset or ("accelerator" if _is_accelerated(given) else "cpu")
    own = [source or {}, *named, overrides]
    tuned = _tuned(name_of(system), given, preset, _merged(*own), make_task)
    config = parse_run(system, *tuned, *own, {"preset": preset})
    if (most := config.env.max_instances) and "num_envs" not in overrides:
        config = dataclasses.replace(config, num_envs=min(config.num_envs, most))
    config = dataclasses.replace(config, init_from=_portable(config.init_from))
    config = replaced(config, "dataset.name", _portable(config.dataset.name))
    return dataclasses.replace(config, anneal_steps=config.anneal_steps or config.total_steps)


def _tuned(
    system: str, given: RunConfig, preset: str, own: Layer, make_task: Callable
) -> list[Layer]:
    """The presets that apply to a new run, in which the user's `own` settings pick sections."""
    env = given.env.name

    @functools.cache
    def task() -> catalogue.Task:
        kwargs = preset_env(env).kwargs | given.env.kwargs  # So it is made only once.
        return make_task(dataclasses.replace(given.env, kwargs=kwargs))

    def dimensions() -> int:
        return 0 if choice_sizes(actions := task().spec.actions) else continuous_size(actions)

    def layers(*sections: str) -> list[Layer]:
        return list(presets.tuned_layers(system, env, *sections, dimensions=dimensions))

    if (has_own_sizes := preset in ("large", "quick")) and layers(preset) == layers():
        raise UsageError(
            f"{system} has no preset={preset} for {env}. MPO has, for continuous tasks"
            " other than the classic ones."
        )
    cases = {"memory": own.get("network", {}).get("memory"), "offline": given.dataset.offline}
    sections = [*filter(cases.get, cases), *_typed(own)]
    but_sizes = presets.tuned_layers("", env, "accelerator")
    is_own_task = env.lower().startswith("python/")
    if preset == "accelerator" and is_own_task and isinstance(task(), HostTask):
        return [*but_sizes, *layers(*sections)]  # Its sizes are for a task that is written in JAX.
    if has_own_sizes and _is_accelerated(given):
        return [*but_sizes, *layers(preset, *sections)]
    return layers(preset, *sections)


def _typed(own: Layer) -> list[str]:
    """The sections that the user's keys pick. A key in a grid counts as given."""
    names = {f"{key}={x}".lower() for key, value in flatten_keys(own) for x in (value, "*")}
    if axes := {name.removeprefix("grid.") for name in names if name.startswith("grid.")}:
        names |= {*axes, "grid=*"}
    return sorted(names)


def _is_accelerated(given: RunConfig) -> bool:
    """Starts JAX only if it must, since a CPU's cores can be shared out only before that."""
    return bool(given.compile_for) or (
        not cpu.is_only_platform() and jax.default_backend() != "cpu"
    )


def preset_env(name: str) -> EnvConfig:
    """The settings of a task, as the presets that all systems share would give them."""
    catalogue.suite_of(name)
    values = _merged(*presets.tuned_layers("", name)).get("env", {})
    return parse(EnvConfig, {**values, "name": name}, "env.")


def _resumed(config: RunConfig, saved: RunConfig) -> RunConfig:
    """Refuses changes to what a run has been trained with. Other spellings are no change."""
    if same_task(config.env.name, saved.env.name):
        config = replaced(config, "env.name", saved.env.name)
    if _last_part(config.init_from) == _last_part(saved.init_from):  # It may have moved since.
        config = replaced(config, "init_from", saved.init_from)
    if config.dataset.name and saved.dataset.name:  # Its checksum tells whether it is the same.
        saved = replaced(saved, "dataset.name", name := _portable(config.dataset.name))
        config = replaced(config, "dataset.name", name)
    new, old = (settings_with(x, "adjustable", False) for x in (config, saved))
    changes = [f"{key}={new[key]} (it has {old[key]})" for key in new if new[key] != old[key]]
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
    """Refuses an unknown key, and offers the nearest in any group: `system.gamma` for `gamma`."""
    known = [key for key, _, _ in iter_settings(defaults)]
    groups = {key.partition(".")[0] for key in known}
    unchecked = tuple(f"{key}." for key in settings_with(defaults, "free_keys"))
    for key, _ in flatten_keys(values):
        if key not in known and key not in groups and not key.startswith(unchecked):
            elsewhere = [k for k in known if k.rpartition(".")[2] == key.rpartition(".")[2]]
            raise unknown("key", key, [*known, *NAMED_GROUPS], nearest=elsewhere)


def _long_form(layer: Layer) -> Layer:
    """`env: X` is short for `env: {name: X}`, and likewise for the others."""
    short = [k for k in NAMED_GROUPS if not isinstance(layer.get(k, {}), Mapping)]
    return {**layer, **{key: {"name": layer[key]} for key in short}}


def _merged(*layers: Layer) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            both = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
            result[key] = _merged(result[key], value) if both else value
    return result
