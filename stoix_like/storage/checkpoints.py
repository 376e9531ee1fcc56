"""Saves, restores and prunes `checkpoints/<step>/`, each a standard Orbax checkpoint.

One atomic save holds two items: `state`, the tree {"learner_state": ...}, and `progress`, JSON. On
a disk a save is renamed into place once it is complete. In a bucket a marker file is written at
that point instead.
"""

import contextlib
import itertools
import os
import re
import statistics
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import orbax.checkpoint as ocp
from etils.epath import Path

from stoix_like.core.errors import RunError, Unreadable, UsageError
from stoix_like.core.types import Tree
from stoix_like.platform import hosts
from stoix_like.storage import files, metrics, trees
from stoix_like.storage.progress import Progress, read_progress, sealed, steps_in
from stoix_like.storage.trees import MARKER

T = TypeVar("T")

_DISCARDED = ".discarded"
_LEFTOVER = re.compile(rf"\d+({re.escape(trees.UNFINISHED)}.*|{re.escape(_DISCARDED)})")
_ENTRIES = ("state", "progress", "_CHECKPOINT_METADATA", MARKER)  # All that a save writes.


class Scores(NamedTuple):
    """What is known of the evaluations at the steps of a run's checkpoints."""

    returns: dict[int, list[float]]  # By step, that of each member.
    lost: set[int]  # Steps whose evaluation may have been lost. Such a checkpoint is never pruned.

    def best_first(self, steps: Iterable[int]) -> list[int]:
        """The evaluated ones among `steps`, by falling return. In a tie the later comes first."""
        evaluated = set(steps) & set(self.returns)
        return sorted(evaluated, key=lambda step: (self.mean(step), step), reverse=True)

    def mean(self, step: int) -> float:
        """The return at an evaluated step, over the members."""
        return statistics.fmean(self.returns[step])


def saved_steps(folder: Path) -> list[int]:
    """The steps of the checkpoints in `folder` that were saved completely, in rising order."""
    remote = files.is_remote(folder)
    return [x for x in steps_in(folder) if not remote or (folder / str(x) / MARKER).exists()]


def is_for_evaluation(checkpoint: Path) -> bool:
    """Whether it was saved without the replay for its score alone. No run resumes from it."""
    with contextlib.suppress(Unreadable):
        return bool(read_progress(checkpoint).get("for_evaluation"))
    return False


def recorded_returns(progress: Progress) -> dict[int, list[float]]:
    """The `Scores.returns` that a checkpoint knows: its own, and those of the ones before it."""
    return {int(step): each for step, each in progress.get("returns", {}).items()}


def best_step(folder: Path, log: Path) -> int | None:
    """The checkpoint with the best evaluation. The `log` is asked only for what none records."""
    steps, returns = saved_steps(folder), dict[int, list[float]]()
    for step in steps:
        with contextlib.suppress(Unreadable):
            returns |= recorded_returns(read_progress(folder / str(step)))
    if unknown := set(steps) - set(returns):
        lines = (line for line in metrics.iter_lines(log) if line["step"] in unknown)
        returns |= metrics.returns_of_members(lines)
    return next(iter(Scores(returns, set()).best_first(steps)), None)


def restore(checkpoint: Path, template: Tree) -> Tree:
    """Reads the learner state, or with a dict of its fields only those, and checks it. Collective.

    Raises:
        Unreadable: If the checkpoint is damaged.
        UsageError: If its arrays are not exactly those of `template`.
    """
    expected, wanted = read_progress(checkpoint)["checksums"], trees.to_plain(template)

    def read() -> Tree:
        headers = trees.shapes(checkpoint / "state")
        saved = {path.removeprefix("learner_state/"): x for path, x in headers.items()}
        for path in sorted(set(saved) ^ set(expected)):
            raise Unreadable(f"{checkpoint} cannot be read: {path} is not as it was saved")
        if isinstance(template, dict):
            saved = {path: x for path, x in saved.items() if path.partition("/")[0] in template}
        _require_fit(checkpoint, saved, trees.by_path(wanted))
        return trees.read(checkpoint / "state", {"learner_state": wanted})["learner_state"]

    plain = hosts.raise_together(read, Unreadable)
    trees.verify(checkpoint, plain, expected)
    return trees.from_plain(plain, template)


def read_plain(checkpoint: Path) -> Tree:
    """The whole learner state as nested dictionaries and lists of NumPy arrays, checked."""
    expected, folder = read_progress(checkpoint)["checksums"], checkpoint / "state"
    state = trees.read(folder, jax.tree.map(lambda _: 0, trees.headers(folder)))["learner_state"]
    trees.verify(checkpoint, state, expected)
    for path in sorted(expected.keys() - trees.by_path(state)):
        raise Unreadable(f"{checkpoint} cannot be read: {path} is not as it was saved")
    return state


def _require_fit(checkpoint: Path, saved: dict[str, Any], wanted: dict[str, Any]) -> None:
    """Refuses a whole checkpoint that this program would restore only in part, or convert."""

    def in_words(array: Any) -> str:
        return "nothing" if array is None else f"{array.dtype}{list(array.shape)}"

    for path in sorted({*saved, *wanted}):
        if (has := in_words(saved.get(path))) != (needs := in_words(wanted.get(path))):
            cause = "The code of its system, network or task may have changed since."
            if has.replace("64[", "32[") == needs.replace("64[", "32["):
                x64 = int(jax.config.values["jax_enable_x64"])
                cause = (
                    f"JAX_ENABLE_X64 is {x64}: run with JAX_ENABLE_X64={1 - x64}, as it was then."
                )
            raise UsageError(f"{checkpoint} has {has} at {path}, where {needs} is needed. {cause}")


def newest_readable(
    folder: Path, read: Callable[[Path], T], to_resume: bool = False
) -> tuple[T, dict[int, str]]:
    """Calls `read` on the newest checkpoint, and on older ones while it raises `Unreadable`.

    `to_resume` passes over those that were saved only for their evaluation.

    Returns:
        What `read` returned, and by step what is wrong with each newer checkpoint.
    """
    faults: dict[int, str] = {}
    for step in reversed(saved_steps(folder)):
        if to_resume and is_for_evaluation(folder / str(step)):
            continue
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
        if not (readme := files.make_folder(shelf) / "README.txt").exists():
            files.write_atomic(readme, "Checkpoints that could not be read.\n")
        return str(checkpoint.rename(place))


class CheckpointWriter:
    """Saves checkpoints in the background, and keeps only the newest and the best.

    Nothing is deleted until a newer save is complete, nor a checkpoint to which anything was added.
    """

    def __init__(self, folder: Path, keep_last: int, keep_best: int, scores: Scores) -> None:
        self.scores = scores
        self._folder = files.absolute(folder)
        self._keep_last, self._keep_best = keep_last, keep_best
        self._writer = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler())
        self._failure = f"a checkpoint could not be saved in {folder}"
        with files.reraise_as(self._failure):
            self.steps = saved_steps(folder)  # This includes a save that is under way.
            self._unsettled = list(self.steps)
            self._for_evaluation = {x for x in self.steps if is_for_evaluation(folder / str(x))}
            self._remove_leftovers(unmarked=set(steps_in(folder)) - set(self.steps))

    def save(self, step: int, state: Tree, progress: Mapping) -> None:
        """Starts a save, and returns as soon as `state` may be donated. Collective."""
        self.settle()
        self.rewind(step - 1)
        plain, kept = trees.to_plain(state), {*self.steps, step}
        facts = {"step": step, **progress, "checksums": trees.checksums(plain)}
        facts["returns"] = {str(x): each for x, each in self.scores.returns.items() if x in kept}
        facts["unscored"] = sorted(kept & self.scores.lost - set(self.scores.returns))
        items = ocp.args.Composite(
            state=ocp.args.StandardSave({"learner_state": plain}),
            progress=ocp.args.JsonSave(sealed(facts)),
        )
        self._attempt(lambda: files.make_folder(self._folder))
        self._attempt(lambda: self._writer.save(self._folder / str(step), items))
        self.steps.append(step)
        self._unsettled.append(step)
        self._for_evaluation |= {step} if progress.get("for_evaluation") else set()

    def rewind(self, step: int) -> None:
        """Deletes what was saved for its evaluation after `step`, which the run will redo."""
        if later := {x for x in self._for_evaluation & set(self.steps) if x > step}:
            self.steps = [x for x in self.steps if x not in later]
            self._unsettled = [x for x in self._unsettled if x not in later]
            self._for_evaluation -= later
            with files.reraise_as(self._failure):
                for x in later:
                    self._delete(self._folder / str(x))

    def note_returns(self, step: int, returns: list[float]) -> bool:
        """Takes in the members' returns, and tells whether they earn a place among the best."""
        known, rivals = self.scores, self.scores.best_first(set(self.steps) - {step})
        self.scores = known._replace(
            returns={x: known.returns[x] for x in rivals} | {step: returns}
        )
        return sum(known.mean(x) >= self.scores.mean(step) for x in rivals) < self._keep_best

    @property
    def has_saved(self) -> bool:
        """Whether any checkpoint is complete."""
        return bool(self.steps and saved_steps(self._folder))

    def raise_if_failed(self) -> None:
        """Raises the error of a background save that has failed, without waiting for one."""
        self._attempt(self._writer.check_for_errors)

    def settle(self) -> None:
        """Waits for the save that is under way, then deletes what is neither recent nor best."""
        self._attempt(self._writer.wait_until_finished)
        whole = [x for x in self.steps if x not in self._for_evaluation]
        survivors = [x for x in self.steps if x <= max(whole, default=0)]  # Of a resume from now.
        best = [x for among in (self.steps, survivors) for x in self._best(among)]
        unscored = self.scores.lost - set(self.scores.returns)
        with files.reraise_as(self._failure):
            while self._unsettled:
                checkpoint = self._folder / str(self._unsettled.pop())
                for item in ("", "state", "progress"):
                    trees.blank_marker(checkpoint / item)
            for step in set(self.steps) - {*whole[-self._keep_last :], *best, *unscored}:
                self.steps.remove(step)
                self._delete(self._folder / str(step))

    def _best(self, steps: list[int]) -> list[int]:
        return self.scores.best_first(steps)[: self._keep_best]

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
        if not _is_only_a_save(checkpoint):
            return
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
            if (path.name in names and _is_only_a_save(path)) or _LEFTOVER.fullmatch(path.name):
                path.rmtree()


def _is_only_a_save(checkpoint: Path) -> bool:
    """False if the user has put anything in it, or made it a link."""
    ours = all(path.name in _ENTRIES for path in files.children(checkpoint))
    return ours and trees.is_only_a_tree(checkpoint / "state") and not os.path.islink(checkpoint)
