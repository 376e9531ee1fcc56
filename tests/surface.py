"""The public surface, a promise a line. `python -m tests.surface` rewrites data/surface.txt."""

import dataclasses
import importlib
import inspect
from pathlib import Path

import stoix_like
from stoix_like.cli.tools import VERBS
from stoix_like.config import catalogue, layers, presets
from stoix_like.core.settings import iter_settings
from stoix_like.networks.distributions import Distribution
from stoix_like.rl.critics import Units
from stoix_like.sweep.settings import Rule, Variant

FILE = Path(__file__).parent / "data/surface.txt"

# Of these classes only the members named here are public. The rest serve the runtimes.
MEMBERS = {
    "System": "__init__ init act remember learn blank_memory recall warmup_rollouts",
    "ActorCritic": "forward policy",
    "Environment": "reset step",
    "Optimiser": "__init__ init step",
    "Params": "units with_returns with_target_moved",
    "Units": "to_value to_standard",
    "Policy": "__call__ reset probabilities log_prob value q_values",
    "Callback": "on_metrics on_evaluation on_checkpoint on_end",
    "Distribution": "sample mode squash log_prob entropy",
}


def signature(function):
    """Names, kinds and defaults. Annotations may change."""
    found = inspect.signature(function)
    bare = [x.replace(annotation=x.empty) for x in found.parameters.values() if x.name != "self"]
    return str(inspect.Signature(bare))


def promises_of(name, thing):
    if inspect.isfunction(thing):
        yield f"python {name}{signature(thing)}"
        return
    yield f"python {name}"
    if hasattr(thing, "_fields") or (dataclasses.is_dataclass(thing) and "Config" not in name):
        for place, field in enumerate(inspect.signature(thing).parameters.values()):
            optional = ", optional" * (field.default is not field.empty)
            yield f"python {name}.{field.name}: field {place}{optional}"
    for member in MEMBERS.get(name, "").split():
        found = getattr(thing, member)
        yield f"python {name}.{member}{signature(found) if callable(found) else ''}"


def keys(config):
    return [key.removesuffix(".name") for key, _, _ in iter_settings(config)]


def surface():
    for name in stoix_like.__all__:
        yield from promises_of(name, getattr(stoix_like, name))
    for returned in (Distribution, Units):  # Their objects are public, and their names are not.
        yield from promises_of(returned.__name__, returned)
    common = None
    for name in catalogue.SYSTEMS:
        system = catalogue.find_system(name)
        yield f"command python -m systems.{name}"
        yield f"python systems.{name}.{system.Config.__name__}"
        yield f"python systems.{name}.{system.__name__}.loss{signature(system.loss)}"
        batch = importlib.import_module(f"systems.{name}").Batch
        yield from (f"python systems.{name}.Batch.{field}" for field in batch._fields)
        every = keys(layers.parse_run(system))
        common = [key for key in every if not key.startswith("system.")]
        yield from (f"key of {name}: {key}" for key in every if key not in common)
    yield from (f"key of a run: {key}" for key in common)
    for verb in VERBS:
        module = importlib.import_module(f"stoix_like.cli.verbs.{verb}")
        yield f"command stoix-like {verb} {module.PATHS}"
        yield from (f"key of {verb}: {key}" for key in keys(module.Options()))
    yield from (f"key of a rule: {key}" for key in keys(Rule()))
    yield from (f"key of a variant: {key}" for key in keys(Variant()))
    yield from (f"suite {name}" for name in catalogue.SUITES)
    yield from (f"network {name}" for name in presets.network_names())
    yield from (f"sweep {name}" for name in sorted(presets.shipped_sweeps()))


if __name__ == "__main__":
    FILE.write_text("".join(f"{line}\n" for line in surface()))
