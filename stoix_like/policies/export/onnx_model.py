"""A policy as an ONNX model: raw observations in, greedy actions in the task's units out."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from stoix_like.core import spaces
from stoix_like.core.actions import decode_action
from stoix_like.core.encoding import encode_observation
from stoix_like.core.system import Mode
from stoix_like.core.types import Tree
from stoix_like.networks.distributions import Categorical, Hybrid
from stoix_like.policies.export import onnx_graph
from stoix_like.policies.saved import PolicyOnlyParams, PolicyOnlyPlayer, of_actor


def build(player: PolicyOnlyPlayer, params: PolicyOnlyParams) -> bytes:
    """The serialised ONNX model of a greedy policy.

    Its inputs [batch, ...] are the parts of the observation that the policy sees, and `memory` if
    it is recurrent. Its outputs are `action` or its parts, and where they apply `log_probs` and
    `next_memory`.
    """
    in_float32 = dataclasses.replace(player.network.config, compute_dtype="float32")
    params = params._replace(normaliser=of_actor(params.normaliser, player.spec))
    spec, role = player.spec.of_actor, player.network.roles[0]
    player = PolicyOnlyPlayer(in_float32, spec)  # Few ONNX runtimes compute in bfloat16.
    names = {path: spaces.part_name(path, "action") for path, _ in spaces.parts(spec.actions)}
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
        action = decode_action(spec.actions, policy.squash(policy.mode()))
        outputs = {name: spaces.pick(action, path) for path, name in names.items()}
        if isinstance(policy, Categorical):
            outputs["log_probs"] = policy.log_probs
        elif spec.masked:  # In the order of the mask, so that the caller can apply it.
            choices: Any = policy.choices if isinstance(policy, Hybrid) else policy
            sizes = enumerate(spaces.choice_sizes(spec.actions))
            each = [choices.each.log_probs[:, index, :size] for index, size in sizes]
            outputs["log_probs"] = jnp.concatenate(each, -1)
        if blank:
            outputs["next_memory"] = player.recall(params, obs, Mode())[role]
        return outputs

    about = f"A greedy policy for {spec.id}, which has {spec.signature}."
    kinds = {names[path]: part for path, part in spaces.parts(spec.actions)}
    return onnx_graph.translate(act, inputs, about, kinds).SerializeToString()


def _dtype(part: spaces.Part) -> str:
    if isinstance(part, spaces.Image):
        return part.dtype
    return "float32" if isinstance(part, spaces.Numbers) else "int32"
