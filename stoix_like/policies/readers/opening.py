"""Recognises the kind of folder at a path, and opens its policy without running code from it."""

import dataclasses
import os

from etils.epath import Path

from stoix_like.config import catalogue, layers
from stoix_like.config.catalogue import Task
from stoix_like.config.schema import EnvConfig
from stoix_like.core import user_code
from stoix_like.core.errors import UsageError
from stoix_like.core.settings import flatten_keys
from stoix_like.core.suite import same_task
from stoix_like.platform import cpu
from stoix_like.policies.export import exports
from stoix_like.policies.readers import reference, runs, stoix
from stoix_like.policies.request import Request
from stoix_like.policies.saved import MakeTask, SavedPolicy
from stoix_like.storage import files, inspection
from stoix_like.storage.run_directory import RunDirectory


def existing_path(text: str | os.PathLike) -> Path:
    """The local path or bucket address that `text` names, which must exist."""
    path = files.path_of(text)
    with files.reraise_as(f"{path} cannot be reached", UsageError):
        if not path.exists():
            raise UsageError(f"{text} does not exist.")
    return path


def open_policy(
    text: str | os.PathLike, request: Request, make_task: MakeTask | None = None
) -> SavedPolicy:
    """Opens the policy in a run, a checkpoint or an export, or in a foreign checkpoint.

    `make_task` is called only for a foreign checkpoint, which does not record its spaces.
    """
    cpu.skip_absent_tpu()
    path, make_task = existing_path(text), make_task or task_maker(request, text)
    if (path / exports.DESCRIPTION).exists():
        request.choose_member(path, 1)
        return exports.read(path, request)
    if (path / "run.json").exists():
        return runs.read_run(RunDirectory(path), request)
    parent = files.absolute(path).parent
    for checkpoint in (path, parent):  # The path may be a checkpoint's `state` folder.
        if runs.is_checkpoint(checkpoint):
            return runs.read_checkpoint(checkpoint, request)
    if files.absolute(path).name == "checkpoints" and (parent / "run.json").exists():
        return runs.read_run(RunDirectory(parent), request)
    request.choose_member(path, 1)
    if root := stoix.root_of(path):
        return stoix.read(root, path, request, make_task)
    if inspection.find_trees(path):
        return reference.read(path, request, make_task)
    raise UsageError(f"{text} is neither a run directory, a checkpoint nor an exported policy.")


def task_maker(request: Request, where: object) -> MakeTask:
    """A function that makes the task that the policy at `where` is to play.

    The function takes the settings of the task that the policy was trained on, if they are known,
    and applies the request's `env.*` to them. It returns those settings and the task, which is made
    only on the first call.
    """
    made: list[tuple[EnvConfig, Task]] = []

    def make(trained: EnvConfig | None) -> tuple[EnvConfig, Task]:
        if not made:
            config = _chosen_env(request, trained, where)
            made.append((config, catalogue.make_task(config)))
        return made[0]

    return make


def _chosen_env(request: Request, trained: EnvConfig | None, where: object) -> EnvConfig:
    asked = request.env
    if not asked.name:
        if trained is None:
            raise UsageError(f"{where} does not say which task it is for. Add env=SUITE/NAME.")
        user_code.require_allowed([catalogue.code_of(trained.name)], request.allow, where)
    elif trained is None or not same_task(asked.name, trained.name):
        trained = layers.preset_env(asked.name)
    if asked.randomise is None:
        user_code.require_allowed([trained.randomiser], request.allow, where)
    given = ("name", "precision", "max_instances", "success", "randomise")
    changes = {key: value for key in given if (value := getattr(asked, key))}
    changes["metrics"] = dict(flatten_keys(trained.metrics)) | dict(flatten_keys(asked.metrics))
    changes["schedule"] = trained.schedule | asked.schedule
    return dataclasses.replace(trained, **changes).with_kwargs(asked.kwargs)
