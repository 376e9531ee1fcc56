"""What a suite of tasks is, and how a typed name is matched to one of its task ids."""

import importlib
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from types import ModuleType

from stoix_like.core.errors import unknown


@dataclass(frozen=True)
class Suite:
    """A family of tasks. The rest of the program knows no more about a suite than this record.

    Its adapter is a module with `make(name, kwargs)`, which gives an `Environment` or a `HostTask`.
    With an `env_class` it also adapts a user's own instance: by `wrap(name, env, params)` if the
    suite is in JAX, and otherwise by `host_task(suite, name, factory, sample, isolate)`.
    """

    module: str  # The adapter. It is imported only when one of its tasks is asked for.
    packages: tuple[str, ...]  # run.json records their versions, and the first is the task's.
    jax: bool  # Whether every task is written in JAX, and so runs inside the learner's program.
    env_class: str | None = None  # MODULE:CLASS, by which a user's own instance is recognised.
    self_contained: bool = False  # Whether its tasks read no file from outside their package.
    vetted: bool = False  # Whether its JAX tasks need no check before a run, as is so of those.

    @property
    def adapter(self) -> ModuleType:
        """The adapter, imported."""
        return importlib.import_module(self.module)

    def owns(self, env: object) -> bool:
        """Whether `env` is of this suite's class. A suite that is not imported has made none."""
        module, _, name = (self.env_class or "").partition(":")
        return module in sys.modules and isinstance(env, getattr(sys.modules[module], name))


def short_name(name: str) -> str:
    """A name without its version: `CartPole-v1`, `cart_pole` and `cartpole` are all `cartpole`."""
    return re.sub(r"-(v\d+|minatar|bsuite|misc)$", "", _folded(name))


def names_task(typed: str, task_id: str) -> bool:
    """Whether `typed` is this id in any letter case, or its short name."""
    return _folded(typed) in (_folded(task_id), short_name(task_id))


def same_task(typed: str, env_id: str) -> bool:
    """Whether `typed`, as SUITE/NAME, stands for the task that has the full id `env_id`."""
    (suite, _, name), (id_suite, _, id_name) = typed.partition("/"), env_id.partition("/")
    (module, _, name), (id_module, _, id_name) = name.rpartition(":"), id_name.rpartition(":")
    named = names_task(name, id_name) or _folded(name) == _folded(id_name).split("-")[0]
    return (suite.lower(), module) == (id_suite, id_module) and named


def find_task(suite: str, typed: str, task_ids: Iterable[str]) -> str:
    """The id that `typed` stands for: a whole id in any letter case, or else a short name."""
    matches = [task for task in task_ids if names_task(typed, task)]
    # Release 0.1.0 took the first word of an id for its short name.
    matches = matches or [
        task for task in task_ids if _folded(task).split("-")[0] == _folded(typed)
    ]
    if matches:
        return min(matches, key=lambda task: (task != typed, _folded(task) != _folded(typed)))
    spellings = (task if "-" in typed else task.split("-")[0].lower() for task in task_ids)
    raise unknown(f"{suite} environment", typed, spellings)


def _folded(name: str) -> str:
    return name.lower().replace("_", "")
