"""Minari's datasets, read and written through Minari itself."""

import contextlib
import dataclasses
import itertools
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
import minari
import numpy as np
from minari import namespace
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_dataset import parse_dataset_id
from minari.dataset.minari_storage import MinariStorage
from minari.storage import get_dataset_path

from stoix_like.core import spaces
from stoix_like.core.environment import EnvSpec
from stoix_like.core.errors import UsageError, first_line, require_extra, unknown
from stoix_like.core.masks import NAMES as MASK_NAMES
from stoix_like.core.recordings import Episode
from stoix_like.core.types import Tree

from .suites.gymnasium import action_space, observation_space

WRITER = "stoix-like"  # What a dataset that we wrote has as its `algorithm_name`.
EPISODES_PER_WRITE = 16
EPISODES_PER_OPENING = 256  # How many are read before the file is opened again.


class MinariDataset:
    """A `Dataset` in Minari's format, named by its id or by the path of its folder.

    One that does not record its spaces is refused, as Minari would find them by making the
    dataset's environment, which can run any code.
    """

    def __init__(self, name: str, download: bool = False) -> None:
        self.name, folder = name, _find(name, download)
        with _failing(f"dataset={name} cannot be read"):
            metadata = MinariStorage.read_raw_metadata(folder)
            if not {"observation_space", "action_space"} <= set(metadata):
                raise ValueError("it does not record its spaces")
            if metadata.get("data_format") in ("arrow", "parquet"):
                require_extra("minari", "pyarrow", "its format")
            self._dataset = dataset = minari.MinariDataset(folder)
            self.episodes, self.steps = dataset.total_episodes, int(dataset.total_steps)
            self.observations = observation_space(dataset.observation_space)
            self.actions = action_space(dataset.action_space)

    def read(self, numbers: Iterable[int]) -> Iterator[Episode]:
        """Yields these episodes. It reopens the file at times, as HDF5 caches what it reads."""
        pending = iter(numbers)
        while some := list(itertools.islice(pending, EPISODES_PER_OPENING)):
            episodes = self._dataset.iterate_episodes(some)
            for number in some:
                with _failing(f"episode {number} of dataset={self.name} cannot be read"):
                    x = next(episodes)
                ends, infos = (x.terminations, x.truncations), x.infos or {}
                masks = next((infos[name] for name in MASK_NAMES if name in infos), None)
                yield Episode(x.observations, x.actions, x.rewards, *ends, masks)
            del episodes  # This closes the file.


def destination(name: str, overwrite: bool) -> Path:
    """The folder for a new dataset with this id, checked to be free unless it is overwritten."""
    try:
        parse_dataset_id(name)
    except (ValueError, TypeError):
        raise UsageError(
            f"dataset={name} is not an id of the form NAME-vNUMBER or GROUP/NAME-vNUMBER, such as"
            " pendulum/expert-v0."
        ) from None
    with _failing("Minari's folder cannot be made"):
        folder = get_dataset_path(name).absolute()
    if folder.exists() and not _is_ours(folder):
        raise UsageError(
            f"{folder} exists, and holds what record did not write. Choose another id."
        )
    if folder.exists() and not overwrite:
        raise UsageError(f"{folder} exists. Choose another version, or add overwrite=true.")
    return folder


def _is_ours(folder: Path) -> bool:
    names = {path.relative_to(folder).as_posix() for path in folder.rglob("*")}
    with contextlib.suppress(OSError, ValueError):
        writer = MinariStorage.read_raw_metadata(folder / "data").get("algorithm_name")
        return writer == WRITER and names <= {"data", "data/main_data.hdf5", "data/metadata.json"}
    return False


def write(
    name: str, folder: Path, spec: EnvSpec, kwargs: dict, about: str, episodes: Iterator[Episode]
) -> None:
    """Writes a dataset, which appears in `folder` only once it is complete.

    Args:
        name: The dataset's id.
        folder: What `destination` returned for it.
        spec: The task's name and spaces.
        kwargs: The task's `env.kwargs`, so that Minari can make it again.
        about: The dataset's description.
        episodes: What to write. Images are stored exactly, and not as JPEG.
    """
    observations = _without_text(spec.observations)
    kinds = (_as_gym(observations), _as_gym(spec.actions), _env_spec(spec, kwargs))
    with tempfile.TemporaryDirectory(dir=get_dataset_path().absolute(), prefix=".") as scratch:
        (draft := Path(scratch, "dataset")).mkdir()
        storage = MinariStorage.new(draft / "data", *kinds, jpeg_encoding=False)
        facts = {"dataset_id": name, "minari_version": minari.__version__}
        storage.update_metadata(facts | {"algorithm_name": WRITER, "description": about})
        while some := list(itertools.islice(episodes, EPISODES_PER_WRITE)):
            with _failing(f"{folder} could not be written"):
                storage.update_episodes(map(_as_buffer, some))
        with _failing(f"{folder} could not be written"):
            group = parse_dataset_id(name)[0]
            if group and group not in namespace.list_local_namespaces():
                namespace.create_namespace(group)
            if folder.exists():
                shutil.move(folder, Path(scratch, "replaced"))
            shutil.move(draft, folder)


def _find(name: str, download: bool) -> Path:
    """The `data` folder of a dataset. With `download`, a missing dataset is fetched first."""
    given = Path(os.path.expanduser(name))
    for folder in (given / "data", given, get_dataset_path(name) / "data"):
        if (folder / "metadata.json").exists():
            return folder.absolute()
    if download:
        require_extra("minari", "huggingface_hub", "dataset.download=true")
        with _failing(f"dataset={name} could not be downloaded"):
            minari.download_dataset(name)
        return _find(name, download=False)
    root = get_dataset_path()
    local = [x.parents[1].relative_to(root).as_posix() for x in root.glob("**/data/metadata.json")]
    advice = f"Minari's folder is {root}. To fetch a published one, add dataset.download=true."
    raise UsageError(f"{unknown('dataset', name, sorted(local))} {advice}")


def _as_buffer(episode: Episode) -> EpisodeBuffer:
    fields: dict[str, Any] = episode._asdict()
    masks, fields["observations"] = fields.pop("action_masks"), _without_text(episode.observations)
    return EpisodeBuffer(**fields, infos={} if masks is None else {"action_mask": masks})


def _without_text(tree: Tree) -> Tree:
    """Drops the keys that are left out. In a tuple such a part stays, empty, to keep the order."""
    if isinstance(tree, dict):
        kept = {key: x for key, x in tree.items() if not (isinstance(x, tuple) and not x)}
        return {key: _without_text(x) for key, x in kept.items()}
    return tuple(map(_without_text, tree)) if isinstance(tree, tuple) else tree


def _as_gym(space: Tree) -> gym.Space:
    match space:
        case dict():
            for key in (key for key in space if "/" in key):
                problem = f"Minari cannot read back the part '{key}'"
                raise UsageError(f"{problem}: it has a slash.")
            return gym.spaces.Dict({key: _as_gym(part) for key, part in space.items()})
        case tuple():
            return gym.spaces.Tuple(map(_as_gym, space))
        case spaces.Discrete():
            return gym.spaces.Discrete(space.size, start=space.start)
        case spaces.MultiDiscrete(dtype="bool"):
            low, sizes = (np.reshape(x, space.shape) for x in (space.starts, space.sizes))
            return gym.spaces.Box(low, low + sizes - 1, dtype=np.bool_)  # type: ignore[arg-type]
        case spaces.MultiDiscrete(dtype="int8") if {*space.sizes} == {2} and not any(space.starts):
            return gym.spaces.MultiBinary(space.shape if space.shape[1:] else space.shape[0])
        case spaces.MultiDiscrete():
            sizes, starts = (np.reshape(x, space.shape) for x in (space.sizes, space.starts))
            return gym.spaces.MultiDiscrete(sizes, space.dtype, start=starts)
        case spaces.Box():
            return gym.spaces.Box(space.low, space.high, dtype=space.low.dtype.type)
        case spaces.Image():
            return gym.spaces.Box(space.low, space.high, space.shape, np.dtype(space.dtype).type)
    return gym.spaces.Box(-np.inf, np.inf, space.shape, np.float32)


def _env_spec(spec: EnvSpec, kwargs: Mapping[str, Any]) -> Any:
    """The record from which Minari's `recover_environment` remakes a Gymnasium task, or None."""
    found = gym.registry.get(spec.name.rpartition(":")[2]) if spec.suite == "gymnasium" else None
    if not (found and isinstance(found.entry_point, str)):
        return None
    own = {key: value for key, value in kwargs.items() if key != "max_episode_steps"}
    return dataclasses.replace(found, kwargs=found.kwargs | own, max_episode_steps=spec.time_limit)


@contextlib.contextmanager
def _failing(problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Minari, h5py and Arrow raise every kind.
        raise UsageError(f"{problem}: {first_line(error)}") from error
