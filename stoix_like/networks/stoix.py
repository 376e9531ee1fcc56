"""Runs the weights of a torso that Stoix trained, as described by Stoix's own configuration."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
from jax import Array

from stoix_like.core.errors import UsageError
from stoix_like.networks.cpu_kernels import convolution

Settings = Mapping[str, Any]

_ACTIVATIONS = "relu tanh silu swish elu gelu sigmoid softplus softmax log_softmax log_sigmoid"


class StoixTorso(nn.Module):
    """Its layers have the names that Stoix's checkpoints give them."""

    torso: Settings  # `network.actor_network.pre_torso`. Its `_target_` is never imported.

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kinds = {
            "MLPTorso": _mlp,
            "CNNTorso": _cnn,
            "ResNetTorso": _resnet,
            "chained_torsos": _chain,
        }
        if (kind := class_name(self.torso)) not in kinds:
            raise UsageError(f"Stoix's {kind} cannot be read. These can: {', '.join(kinds)}.")
        return kinds[kind](x, self.torso)


def class_name(settings: Settings) -> str:
    """The name of the class that a part of Stoix's configuration stands for."""
    return str(settings.get("_target_")).rpartition(".")[2]


def _mlp(x: Array, torso: Settings) -> Array:
    widths, normed = torso["layer_sizes"], torso.get("use_layer_norm", False)
    x = x.reshape(x.shape[0], -1)
    for width in widths:
        x = nn.Dense(width, use_bias=not normed)(x)
        x = nn.LayerNorm()(x) if normed else x
        # Stoix knows the last layer by its width, so all of that width count as last.
        if torso.get("activate_final", True) or width != widths[-1]:
            x = _activation(torso)(x)
    return x


def _cnn(x: Array, torso: Settings) -> Array:
    normed = torso.get("use_layer_norm", False)
    x = x.transpose(0, 2, 3, 1) if torso.get("channel_first") else x
    shapes = (torso[key] for key in ("channel_sizes", "kernel_sizes", "strides"))
    for channels, size, stride in zip(*shapes, strict=False):
        x = convolution(channels, size, stride, use_bias=not normed)(x)
        x = _activation(torso)(nn.LayerNorm(reduction_axes=(1, 2, 3))(x) if normed else x)
    rest = {**torso, "_target_": "MLPTorso", "layer_sizes": torso.get("hidden_sizes", [256])}
    return StoixTorso(rest, name="MLPTorso_0")(x)


def _resnet(x: Array, torso: Settings) -> Array:
    x, numbers = x.reshape(x.shape[0], -1), itertools.count()
    widths = torso.get("hidden_units_per_group", [256] * 3)
    for width, blocks in zip(widths, torso.get("blocks_per_group", [2] * 3), strict=False):
        x = _activation(torso)(nn.Dense(width)(x))
        for _ in range(blocks):
            x += _Residual(torso, name=f"ResidualBlock_{next(numbers)}")(x)
    return x


def _chain(x: Array, torso: Settings) -> Array:
    for_all = {key: value for key, value in torso.items() if key[0] != "_" and key != "torso_cfgs"}
    for number, link in enumerate(torso["torso_cfgs"]):
        x = StoixTorso({**link, **for_all}, name=f"layers_{number}")(x)
    return x


class _Residual(nn.Module):
    torso: Settings

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for half in (1, 2):
            if self.torso.get("use_layer_norm"):
                x = nn.LayerNorm(name=f"layernorm{half}")(x)
            x = nn.Dense(x.shape[-1], name=f"inner_op{half}")(_activation(self.torso)(x))
        return x


def _activation(torso: Settings) -> Callable[[Array], Array]:
    name = torso.get("activation", "relu")
    if name in _ACTIVATIONS.split():
        return getattr(nn, name)
    if name not in ("normalise", "identity", "none"):
        raise UsageError(f"Stoix has no activation '{name}'.")
    return nn.standardize if name == "normalise" else lambda x: x
