"""Saves, restores and thins out `checkpoints/<step>/`, each a standard Orbax checkpoint.

One atomic save holds two items: `state`, the tree {"learner_state": ...}, and `progress`, JSON.
"""

import contextlib
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from stoix_like.core.errors import RunError
from stoix_like.core.records import LearnerState, Tree
from stoix_like.experiment import layout
from stoix_like.experiment.config import CheckpointConfig

_DISCARDED = ".discarded"


def saved_steps(folder: Path) -> list[int]:
    """In rising order. A save that is under way has another name until it is whole."""
    return sorted(int(path.name) for path in folder.glob("*") if path.name.isdecimal())


def best_first(steps: list[int], returns: Mapping[int, float]) -> list[int]:
    """Those of `steps` that were evaluated. Of two equally good ones the later comes first."""
    return sorted(set(steps) & set(returns), key=lambda step: (returns[step], step), reverse=True)


def read_progress(checkpoint: Path) -> dict[str, Any]:
    with _failing_as(f"{checkpoint} cannot be read"):
        return ocp.JsonCheckpointHandler().restore(checkpoint.absolute() / "progress")


def restore(checkpoint: Path, template: Tree) -> Tree:
    """Reads those parts of the learner state that `template` has, onto the devices it names."""
    wanted = {"learner_state": layout.to_plain(template)}
    how = ocp.checkpoint_utils.construct_restore_args(wanted)
    arguments = ocp.args.PyTreeRestore(wanted, restore_args=how, partial_restore=True)
    with _failing_as(f"{checkpoint} cannot be read"), ocp.PyTreeCheckpointer() as reader:
        plain = reader.restore(checkpoint.absolute() / "state", arguments)["learner_state"]
        restored = layout.from_plain(plain, template)
        for (path, leaf), like in zip(
            jax.tree.leaves_with_path(restored), jax.tree.leaves(template), strict=True
        ):
            if not isinstance(leaf, jax.Array) or leaf.shape != like.shape:
                raise ValueError(f"it has no {jax.tree_util.keystr(path)} of shape {like.shape}")
    return restored


class CheckpointWriter:
    """Saves in the background. Nothing is deleted until a newer save is whole."""

    def __init__(self, folder: Path, config: CheckpointConfig) -> None:
        self._folder, self._config = folder.absolute(), config
        self._writer = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler())
        self._failure = f"a checkpoint could not be saved in {folder}"
        for pattern in ("*.orbax-checkpoint-tmp*", f"*{_DISCARDED}"):
            for leftover in folder.glob(pattern):
                shutil.rmtree(leftover)

    def save(
        self, step: int, state: LearnerState, progress: Mapping, returns: Mapping[int, float]
    ) -> None:
        """Returns as soon as `state` may be used up."""
        self.settle(returns)
        items = ocp.args.Composite(
            state=ocp.args.StandardSave({"learner_state": layout.to_plain(state)}),
            progress=ocp.args.JsonSave(progress),
        )
        with _failing_as(self._failure):
            self._writer.save(self._folder / str(step), items)

    def would_keep(self, value: float, returns: Mapping[int, float], pending: int) -> bool:
        """Whether an evaluation return beats one of the best checkpoints, `pending` included."""
        rivals = best_first([*saved_steps(self._folder), pending], returns)
        return sum(returns[step] >= value for step in rivals) < self._config.keep_best

    def raise_if_failed(self) -> None:
        with _failing_as(self._failure):
            self._writer.check_for_errors()

    def settle(self, returns: Mapping[int, float]) -> None:
        """Waits for the save that is under way, then deletes what is neither recent nor best."""
        with _failing_as(self._failure):
            self._writer.wait_until_finished()
            # Orbax writes the absolute path into its markers, but reads only their presence.
            for marker in self._folder.glob("*/**/commit_success.txt"):
                marker.write_text("")
        steps = saved_steps(self._folder)
        best = best_first(steps, returns)[: self._config.keep_best]
        for step in set(steps[: -self._config.keep_last]) - set(best):
            # Renamed first, or a crash could leave half a checkpoint under a valid name.
            shutil.rmtree((self._folder / str(step)).rename(self._folder / f"{step}{_DISCARDED}"))


@contextlib.contextmanager
def _failing_as(problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax and TensorStore raise many kinds.
        cause = str(error).partition(" [source locations")[0].partition("\n")[0]
        raise RunError(f"{problem}: {cause or type(error).__name__}") from error
