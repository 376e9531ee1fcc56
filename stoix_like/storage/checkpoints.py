"""Saves, restores and prunes `checkpoints/<step>/`, each a standard Orbax checkpoint.

One atomic save holds two items: `state`, the tree {"learner_state": ...}, and `progress`, JSON. On
a disk a save is renamed into place once it is complete. In a bucket a marker file is written at
that point instead.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import orbax.checkpoint as ocp
from etils.epath import Path

from stoix_like.core.errors import RunError, UsageError
from stoix_like.core.types import Tree
from stoix_like.platform import hosts
from stoix_like.storage import files, metrics, trees
from stoix_like.storage.trees import MARKER, Unreadable

T = TypeVar("T")

_UNFINISHED, _DISCARDED = ocp.path.step.TMP_DIR_SUFFIX, ".discarded"


def steps_in(folder: Path) -> list[int]:
    """The entries of `folder` whose names are whole numbers, in rising order."""
    names = (path.name for path in files.children(folder))
    return sorted(int(name) for name in names if name.isdecimal() and name == str(int(name)))


def saved_steps(folder: Path) -> list[int]:
    """The steps of the checkpoints in `folder` that were saved completely, in rising order."""
    remote = files.is_remote(folder)
    return [x for x in steps_in(folder) if not remote or (folder / str(x) / MARKER).exists()]


def best_first(steps: list[int], returns: Mapping[int, float]) -> list[int]:
    """The evaluated ones among `steps`, by falling return. In a tie the later comes first."""
    return sorted(set(steps) & set(returns), key=lambda step: (returns[step], step), reverse=True)


def best_step(steps: list[int], lines: list[metrics.Line]) -> int | None:
    """The one of `steps` with the best evaluation return in these metric lines, if any has one."""
    return next(iter(best_first(steps, metrics.evaluation_returns(lines))), None)


def read_progress(checkpoint: Path) -> dict[str, Any]:
    """A checkpoint's `progress` item, which has its step and its arrays' checksums."""
    try:
        progress = files.read_document(checkpoint / "progress/metadata")
    except UsageError as error:
        files.refuse_lfs_pointers(checkpoint)
        raise Unreadable(str(error)) from error
    if not {"format_version", "step", "checksums"} <= set(progress):
        raise Unreadable(f"{checkpoint} cannot be read: its progress is incomplete")
    files.require_version(progress, checkpoint)
    return progress


def restore(checkpoint: Path, template: Tree) -> Tree:
    """Reads the parts of the learner state that `template` has, and checks them. Collective."""
    expected = read_progress(checkpoint)["checksums"]
    wanted = {"learner_state": trees.to_plain(template)}
    plain = hosts.raise_together(lambda: trees.read(checkpoint / "state", wanted), Unreadable)
    trees.verify(checkpoint, plain["learner_state"], expected)
    return trees.from_plain(plain["learner_state"], template)


def newest_readable(folder: Path, read: Callable[[Path], T]) -> tuple[T, dict[int, str]]:
    """Calls `read` on the newest checkpoint, and on older ones while it raises `Unreadable`.

    Returns:
        What `read` returned, and by step what is wrong with each newer checkpoint.
    """
    faults: dict[int, str] = {}
    for step in reversed(saved_steps(folder)):
        try:
            return read(folder / str(step)), faults
        except Unreadable as error:
            faults[step] = str(error)
    raise Unreadable("\n".join([f"no checkpoint in {folder} can be read.", *faults.values()]))


def set_aside(checkpoint: Path) -> str:
    """Moves a damaged checkpoint to `damaged/` in its run, where nothing ever deletes it."""
    names = (checkpoint.name + (f"-{n}" if n > 1 else "") for n in itertools.count(1))
    shelf = checkpoint.parent.parent / "damaged"
    with files.reraise_as(f"{checkpoint} is damaged, and could not be moved to {shelf}"):
        place = next(shelf / name for name in names if not (shelf / name).exists())
        files.write_atomic(
            files.make_folder(shelf) / "README.txt", "Checkpoints that could not be read.\n"
        )
        return str(checkpoint.rename(place))


class CheckpointWriter:
    """Saves checkpoints in the background, and keeps only the newest and the best.

    Nothing is deleted until a newer save is complete. In the methods, `returns` maps each evaluated
    step to its return.
    """

    def __init__(self, folder: Path, keep_last: int, keep_best: int) -> None:
        self._folder = files.absolute(folder)
        self._keep_last, self._keep_best = keep_last, keep_best
        self._writer = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler())
        self._failure = f"a checkpoint could not be saved in {folder}"
        with files.reraise_as(self._failure):
            self.steps = saved_steps(folder)  # This includes a save that is under way.
            self._unsettled = list(self.steps)
            self._remove_leftovers(unmarked=set(steps_in(folder)) - set(self.steps))

    def save(self, step: int, state: Tree, progress: Mapping, returns: Mapping[int, float]) -> None:
        """Starts a save, and returns as soon as `state` may be donated. Collective."""
        self.settle(returns)
        plain = trees.to_plain(state)
        facts = {"format_version": files.FORMAT_VERSION, "step": step, **progress}
        items = ocp.args.Composite(
            state=ocp.args.StandardSave({"learner_state": plain}),
            progress=ocp.args.JsonSave({**facts, "checksums": trees.checksums(plain)}),
        )
        self._attempt(lambda: self._writer.save(self._folder / str(step), items))
        self.steps.append(step)
        self._unsettled.append(step)

    def would_keep(self, value: float, returns: Mapping[int, float]) -> bool:
        """Whether a checkpoint with this evaluation return would be kept as one of the best."""
        rivals = best_first(self.steps, returns)
        return sum(returns[step] >= value for step in rivals) < self._keep_best

    def raise_if_failed(self) -> None:
        """Raises the error of a background save that has failed, without waiting for one."""
        self._attempt(self._writer.check_for_errors)

    def settle(self, returns: Mapping[int, float]) -> None:
        """Waits for the save that is under way, then deletes what is neither recent nor best."""
        self._attempt(self._writer.wait_until_finished)
        best = best_first(self.steps, returns)[: self._keep_best]
        with files.reraise_as(self._failure):
            while self._unsettled:
                checkpoint = self._folder / str(self._unsettled.pop())
                for item in ("", "state", "progress"):
                    trees.blank_marker(checkpoint / item)
            for step in set(self.steps[: -self._keep_last]) - set(best):
                self.steps.remove(step)
                self._delete(self._folder / str(step))

    def _attempt(self, action: Callable[[], object]) -> None:
        """Calls Orbax. If that fails, forgets the save under way and removes its files."""
        try:
            with files.reraise_as(self._failure):
                action()
        except RunError:  # The save that failed must not count as one to keep.
            self.steps, self._unsettled = self.steps[: len(self.steps) - len(self._unsettled)], []
            with contextlib.suppress(Exception):  # On a full disk, frees space to log the error.
                self._remove_leftovers(unmarked=())
            raise

    @hosts.leader_only
    def _delete(self, checkpoint: Path) -> None:
        """Invalidates it atomically first, so that a crash cannot leave half that looks whole."""
        if files.is_remote(checkpoint):
            (checkpoint / MARKER).unlink()
        elif checkpoint.exists():
            checkpoint = checkpoint.rename(checkpoint.with_name(checkpoint.name + _DISCARDED))
        checkpoint.rmtree(missing_ok=True)

    @hosts.leader_only
    def _remove_leftovers(self, unmarked: Iterable[int]) -> None:
        """Removes what a crash left of saves and deletions. `unmarked` steps lack a marker."""
        names = set(map(str, unmarked))
        for path in files.children(self._folder):
            if path.name in names or _UNFINISHED in path.name or path.suffix == _DISCARDED:
                path.rmtree()
