"""Writes and reads an export: `policy.json`, `params/` (Orbax) and `assets/norm_stats.json`."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from etils.epath import Path

import stoix_like
from stoix_like.config.schema import EnvConfig, EvalConfig
from stoix_like.core import spaces, user_code
from stoix_like.core.encoding import view_shape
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
        ours = (DESCRIPTION, PARAMS, "assets", ONNX)
        others = [x.name for x in files.children(out) if x.name not in ours]
        if others or (out.exists() and out.is_dir() == (out.suffix == ".onnx")):
            raise UsageError(f"out={out} is in use for something else. Choose another.")
        if not self.overwrite and (files.children(out) or (out.exists() and not out.is_dir())):
            advice = "Add overwrite=true to replace it."
            raise UsageError(f"out={out} holds an export already. {advice}")
        return out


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
        "written_by": f"stoix-like {stoix_like.__version__}",
        **{key: getattr(saved, key) for key in ("system", "step", "averaged", "seed")},
        **{key: dataclasses.asdict(getattr(saved, key)) for key in ("env", "evaluation")},
        "network": dataclasses.asdict(network.config),
        "spec": spec.to_json(),
        "checksums": trees.checksums(network.weights),
    }
    files.write_json(out / DESCRIPTION, description)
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
    covered = [path for path, x in spaces.parts(spec.observations) if isinstance(x, spaces.Numbers)]
    return {
        "parts": list(map(spaces.part_name, covered)),
        "mean": mean.tolist(),
        "std": std.tolist(),
        "clip": float(clip) if np.isfinite(clip) else None,
        "batches": float(stats.batches) if stats else None,
    }


def _read_statistics(file: Path, spec: EnvSpec) -> tuple[Any, Any]:
    """The normaliser and its running statistics, or two Nones if the policy does not normalise."""
    written = files.read_document(file)
    with files.reraise_as(f"{file} does not hold a mean and a std of this policy's", UsageError):
        mean, std = (np.float32(written[key]).reshape(view_shape(spec)) for key in ("mean", "std"))
        if not (np.isfinite([mean, std]).all() and (std > 0).all()):
            raise ValueError("each must be finite, and the std above 0")
        normaliser = Normaliser(mean, std, float(written["clip"] or np.inf))
        if not written["batches"] and not mean.any() and (std == 1).all():
            return None, None
        return normaliser, statistics_of(normaliser, float(written["batches"] or 1))
