"""How a typed task name is matched to a suite's ids."""

from collections.abc import Iterable

from stoix_like.core.errors import unknown


def short_name(name: str) -> str:
    """`CartPole-v1`, `cart_pole` and `cartpole` are all `cartpole`."""
    return _folded(name).split("-")[0]


def names_task(typed: str, task_id: str) -> bool:
    return _folded(typed) in (_folded(task_id), short_name(task_id))


def same_task(typed: str, env_id: str) -> bool:
    (suite, _, name), (id_suite, _, id_name) = typed.partition("/"), env_id.partition("/")
    (module, _, name), (id_module, _, id_name) = name.rpartition(":"), id_name.rpartition(":")
    return (suite.lower(), module) == (id_suite, id_module) and names_task(name, id_name)


def find_task(suite: str, typed: str, task_ids: Iterable[str]) -> str:
    """The id that `typed` stands for: a whole id in any letter case, or else a short name."""
    matches = [task for task in task_ids if names_task(typed, task)]
    if matches:
        return min(matches, key=lambda task: (task != typed, _folded(task) != _folded(typed)))
    as_typed = (task if "-" in typed else task.split("-")[0].lower() for task in task_ids)
    raise unknown(f"{suite} environment", typed, as_typed)


def _folded(name: str) -> str:
    return name.lower().replace("_", "")
