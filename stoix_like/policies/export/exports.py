"""Writes and reads an export: `policy.json`, `params/` (Orbax) and `assets/norm_stats.json`."""

import contextlib
import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from etils.epath import Path

import stoix_like
from stoix_like.config.schema import EnvConfig, EvalConfig
from stoix_like.core import spaces, user_code
from stoix_like.core.encoding import actor_features, view_shape
from stoix_like.core.environment import EnvSpec
from stoix_like.core.errors import UsageError, require_extra
from stoix_like.core.settings import parse, setting
from stoix_like.core.system import NetworkConfig
from stoix_like.networks.actor_critic import ActorNetwork
from stoix_like.networks.statistics import Normaliser
from stoix_like.policies.request import Request
from stoix_like.policies.saved import SavedNetwork, SavedPolicy, statistics_of, weight_shapes
from stoix_like.storage import files, trees

DESCRIPTION = "policy.json"
PARAMS = "params"
STATISTICS = "assets/norm_stats.json"
ONNX = "policy.onnx"
UNFINISHED = ".unfinished-export"  # Marks a folder as ours until it has its description.
PRODUCER = "stoix-like"
_DRAFT = PARAMS + trees.UNFINISHED


@dataclass(frozen=True)
class ExportRequest(Request):
    """The settings of `stoix-like export`."""

    out: str | None = setting(None, "The folder to write, or FILE.onnx for ONNX alone.", text=True)
    format: Literal["orbax", "onnx"] = setting("orbax", "`onnx` adds `policy.onnx` to the folder.")
    overwrite: bool = setting(False, "Replace an earlier export at `out`.")

    def destination(self) -> Path:
        """The path that `out=` names, checked to be free before the policy is read."""
        if not self.out:
            raise UsageError("export needs out=DIR.")
        out = files.path_of(self.out)
        if self.format == "onnx" or out.suffix == ".onnx":
            require_extra("onnx", "onnx", "format=onnx")
        with files.reraise_as(f"out={out} cannot be reached", UsageError):
            is_file = out.suffix == ".onnx"
            if out.exists() and not (_is_our_model(out) if is_file else _is_our_folder(out)):
                problem = "is in use for something else: it is not an export"
                raise UsageError(f"out={out} {problem}. Choose another.")
        if not self.overwrite and (files.children(out) or (out.exists() and not out.is_dir())):
            advice = "Add overwrite=true to replace it."
            raise UsageError(f"out={out} holds an export already. {advice}")
        return out


def _is_our_model(path: Path) -> bool:
    """An ONNX file starts with its version and its producer's name."""
    if path.is_dir():
        return False
    with path.open("rb") as file:
        start: Any = file.read(32)
    return bytes([0x12, len(PRODUCER)]) + PRODUCER.encode() in start


def _is_our_folder(out: Path) -> bool:
    """Whether the folder is empty, or has an export and nothing else."""
    names = {x.name for x in files.children(out) if not files.is_partial(x)}
    if not out.is_dir() or names - {DESCRIPTION, PARAMS, "assets", ONNX, UNFINISHED, _DRAFT}:
        return False
    writer = ""
    with contextlib.suppress(UsageError):
        writer = str(files.read_document(out / DESCRIPTION).get("written_by"))
    signed = not names or UNFINISHED in names or writer.startswith(PRODUCER)
    model_is_ours = ONNX not in names or _is_our_model(out / ONNX)
    return signed and model_is_ours and trees.is_only_a_tree(out / PARAMS)


def write(saved: SavedPolicy, out: Path, with_onnx: bool) -> list[Path]:
    """Exports a policy to `out`, and returns the paths that were written.

    `policy.json` is written last, so an export that has it is complete.
    """
    network, spec, model = saved.require_network("an export"), saved.player.spec, None
    if with_onnx or out.suffix == ".onnx":
        from stoix_like.policies.export import onnx_model

        model = onnx_model.build(*network.policy_only(spec))
    with files.reraise_as(f"out={out} cannot be written", UsageError):
        if model and out.suffix == ".onnx":
            files.write_atomic(files.make_folder(out.parent) / out.name, model)
            return [out]
        files.write_atomic(files.make_folder(out) / UNFINISHED, "")
        for name in (DESCRIPTION, ONNX):
            (out / name).unlink(missing_ok=True)
        (out / PARAMS).rmtree(missing_ok=True)
        files.make_folder((out / STATISTICS).parent)
    trees.write(out / PARAMS, network.weights)
    files.write_json(out / STATISTICS, _statistics(network, spec))
    if model:
        files.write_atomic(out / ONNX, model)
    description = {
        "format_version": files.FORMAT_VERSION,
        "written_by": f"{PRODUCER} {stoix_like.__version__}",
        **{key: getattr(saved, key) for key in ("system", "step", "averaged", "seed")},
        **{key: dataclasses.asdict(getattr(saved, key)) for key in ("env", "evaluation")},
        "network": dataclasses.asdict(network.config),
        "spec": spec.to_json(),
        "checksums": trees.checksums(network.weights),
    }
    files.write_json(out / DESCRIPTION, description)
    (out / UNFINISHED).unlink()
    return [out / name for name in (DESCRIPTION, PARAMS, STATISTICS, *[ONNX] * bool(model))]


def read(path: Path, request: Request) -> SavedPolicy:
    """Opens an exported folder, and verifies its weights against their checksums."""
    written = files.read_document(path / DESCRIPTION)
    files.require_version(written, path / DESCRIPTION)
    request.refuse_network(path)
    request.refuse_choice(path, written.get("step"))
    with files.reraise_as(f"{path / DESCRIPTION} does not describe a policy", UsageError):
        spec, config = EnvSpec.from_json(written["spec"]), parse(NetworkConfig, written["network"])
        facts = {key: written[key] for key in ("system", "step", "averaged", "seed")}
        env, evaluation = parse(EnvConfig, written["env"]), parse(EvalConfig, written["evaluation"])
        checksums = dict(written["checksums"])
    user_code.require_allowed([config.module], request.allow, path)
    weights = trees.read(path / PARAMS, weight_shapes(ActorNetwork(config, spec)))
    trees.verify(path / PARAMS, weights, checksums)
    network = SavedNetwork(config, weights, *_read_statistics(path / STATISTICS, spec))
    return SavedPolicy(*network.policy_only(spec), network, env=env, evaluation=evaluation, **facts)


def _statistics(network: SavedNetwork, spec: EnvSpec) -> dict[str, Any]:
    shape, stats = view_shape(spec), network.observation_stats
    mean, std, clip = network.normaliser or Normaliser(np.zeros(shape), np.ones(shape), np.inf)
    seen = spaces.parts(spec.of_actor.observations)
    covered = [path for path, part in seen if isinstance(part, spaces.Numbers)]
    columns = {"mean": mean.tolist(), "std": std.tolist()}
    if spec.critic_only:  # Those of the critic are kept apart, for `init_from`.
        own, others = (
            {"mean": mean[x].tolist(), "std": std[x].tolist()}
            for x in (actor_features(spec), ~actor_features(spec))
        )
        columns = own | {"critic_only": others}
    return {
        "parts": list(map(spaces.part_name, covered)),
        **columns,
        "clip": float(clip) if np.isfinite(clip) else None,
        "batches": float(stats.batches) if stats else None,
    }


def _read_statistics(file: Path, spec: EnvSpec) -> tuple[Any, Any]:
    """The normaliser and its running statistics, or two Nones if the policy does not normalise."""
    written = files.read_document(file)
    with files.reraise_as(f"{file} does not hold a mean and a std of this policy's", UsageError):
        mean, std = (_in_order(written, key, spec) for key in ("mean", "std"))
        if not (np.isfinite([mean, std]).all() and (std > 0).all()):
            raise ValueError("each must be finite, and the std above 0")
        normaliser = Normaliser(mean, std, float(written["clip"] or np.inf))
        if not written["batches"] and not mean.any() and (std == 1).all():
            return None, None
        return normaliser, statistics_of(normaliser, float(written["batches"] or 1))


def _in_order(written: dict[str, Any], key: str, spec: EnvSpec) -> np.ndarray:
    """The `mean` or the `std` of all features, in the shape of `Observation.agent_view`."""
    seen = actor_features(spec)
    values = np.empty(len(seen), np.float32)
    values[seen] = np.reshape(written[key], seen.sum())
    values[~seen] = written["critic_only"][key] if spec.critic_only else ()
    return values.reshape(view_shape(spec))
