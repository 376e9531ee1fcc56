"""A policy as an ONNX model: raw observations in, greedy actions in the task's units out."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from stoix_like.core import spaces
from stoix_like.core.encoding import decode_action, encode_observation
from stoix_like.core.system import Mode
from stoix_like.core.types import Tree
from stoix_like.networks.distributions import Categorical
from stoix_like.policies.export import onnx_graph
from stoix_like.policies.saved import PolicyOnlyParams, PolicyOnlyPlayer


def build(player: PolicyOnlyPlayer, params: PolicyOnlyParams) -> bytes:
    """The serialised ONNX model of a greedy policy.

    Its inputs [batch, ...] are the observation's parts, and `memory` if it is recurrent. Its
    outputs are `action`, and where they apply `log_probs` and `next_memory`.
    """
    in_float32 = dataclasses.replace(player.network.config, compute_dtype="float32")
    player = PolicyOnlyPlayer(in_float32, player.spec)  # Few ONNX runtimes compute in bfloat16.
    spec, role = player.spec, player.network.roles[0]
    (batch,) = jax.export.symbolic_shape("batch")
    inputs = {
        spaces.part_name(path): jax.ShapeDtypeStruct((batch, *part.shape), _dtype(part))
        for path, part in spaces.parts(spec.observations)
    }
    if blank := player.blank_memory():
        inputs["memory"] = jax.ShapeDtypeStruct((batch, *blank[role].shape), np.float32)

    def act(inputs: dict[str, Tree]) -> dict[str, Tree]:
        raw = spaces.map_parts(lambda path, _: inputs[spaces.part_name(path)], spec.observations)
        obs = encode_observation(spec, raw, None, jnp.zeros(batch, jnp.int32))
        obs = obs._replace(memory=blank and {role: inputs["memory"]})
        policy = player.policy(params, obs)
        outputs = {"action": decode_action(spec.actions, policy.squash(policy.mode()))}
        if isinstance(policy, Categorical):
            outputs["log_probs"] = policy.log_probs
        if blank:
            outputs["next_memory"] = player.recall(params, obs, Mode())[role]
        return outputs

    about = f"A greedy policy for {spec.id}, which has {spec.signature}."
    return onnx_graph.translate(act, inputs, about).SerializeToString()


def _dtype(part: spaces.Part) -> str:
    if isinstance(part, spaces.Image):
        return part.dtype
    return "float32" if isinstance(part, spaces.Numbers) else "int32"
