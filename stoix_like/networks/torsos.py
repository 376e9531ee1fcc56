"""Torsos, which turn any observation into features, and the recurrent layer that may follow."""

import math
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from stoix_like.core import spaces, user_code
from stoix_like.core.encoding import parts_of, split_observation
from stoix_like.core.environment import EnvSpec
from stoix_like.core.errors import UsageError, first_line
from stoix_like.core.spaces import Discrete, Image, MultiDiscrete, Numbers
from stoix_like.core.system import NetworkConfig
from stoix_like.core.types import Observation
from stoix_like.networks import layers
from stoix_like.networks.encoders import Convolutions
from stoix_like.networks.stoix import StoixTorso

BUILT_IN = {"stoix": StoixTorso}
LEAST_GRID_SIDE = 4


class Torso(nn.Module):
    """An MLP over the numeric parts, the categories, and a CNN's features of images and grids."""

    config: NetworkConfig
    spec: EnvSpec

    @nn.compact
    def __call__(self, obs: Observation) -> Array:
        config, batch, kinds = self.config, obs.step_count.shape, parts_of(self.spec, Image)
        images = [_unit_range(*pair) for pair in zip(obs.images or (), kinds, strict=True)]
        if config.module and isinstance(self.spec.observations, Numbers | Image):
            return self._own_module(images[0] if images else obs.agent_view, batch)
        row, grids = self._others(obs)
        row = [_in_a_row(x, batch) for x in row]
        images = [_channels_last(_one_batch(x, batch)) for x in images] + grids
        row += [_in_a_row(Convolutions(config)(x), batch) for x in images]
        if config.module:
            return self._own_module(jnp.concatenate(row, -1), batch)
        features = layers.dense_layers(jnp.concatenate(row, -1), config.torso, config)
        return layers.residual_blocks(features, config)

    @nn.nowrap
    def _others(self, obs: Observation) -> tuple[list[Array], list[Array]]:
        """Of all but images, the arrays that go to the MLP, and those [B, H, W, C] for a CNN."""
        kinds = dict(spaces.parts(self.spec.observations))
        values, batch = split_observation(self.spec, obs), obs.step_count.shape
        row, grids = [], []
        for path, part in sorted(kinds.items(), key=lambda x: not isinstance(x[1], Numbers)):
            if isinstance(part, Image):
                continue
            x = values[path] if isinstance(part, Numbers) else self._encoded(values[path], part)
            if getattr(part, "convolved", False):
                grids.append(_channels_last(_one_batch(x, batch)))
            elif self.config.encoder != "halving" and _is_grid(part):
                grids.append(x.reshape(math.prod(batch), *part.shape[:2], -1))
            else:
                row.append(x)
        return row, grids

    @nn.nowrap
    def _encoded(self, indices: Array, part: Discrete | MultiDiscrete) -> Array:
        """A part's categories as one-hots, or as embeddings that all of its cells share."""
        size = self.config.embedding
        if not size and len(set(part.sizes)) > 1:
            flat = indices.reshape(*indices.shape[: indices.ndim - len(part.shape)], -1)
            return layers.one_hots(flat, part.sizes)
        hot = (indices[..., None] == np.arange(max(part.sizes))).astype(jnp.float32)
        init = nn.initializers.normal(1.0)
        return nn.Dense(size, use_bias=False, kernel_init=init)(hot) if size else hot

    def _own_module(self, x: Array, batch: Sequence[int]) -> Array:
        module = own_module(self.config).clone(parent=self, name="module")
        return _in_a_row(module(_one_batch(x, batch)), batch)


class Memory(nn.Module):
    """A GRU or an LSTM. Its state is one vector, which ends with its output."""

    config: NetworkConfig

    @nn.compact
    def __call__(self, state: Array, x: Array) -> Array:
        size = self.config.memory_size
        if self.config.memory == "gru":
            return nn.GRUCell(size)(state, x)[0]
        after, _ = nn.OptimizedLSTMCell(size)((state[..., :size], state[..., size:]), x)
        return jnp.concatenate(after, -1)


def memory_width(config: NetworkConfig) -> int:
    """The size of the recurrent state, which for an LSTM has its cell and its output."""
    return config.memory_size * (2 if config.memory == "lstm" else 1)


def own_module(config: NetworkConfig) -> nn.Module:
    """The user's torso that `network.module` names: a class, or an instance given in Python."""
    name = str(config.module)
    if name not in BUILT_IN and ":" not in name:
        raise UsageError(f"network.module={name} is not of the form MODULE:CLASS.")
    found = BUILT_IN.get(name) or user_code.find(name)
    if isinstance(found, nn.Module):
        return found
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise UsageError(f"network.module={name} is not a flax.linen module.")
    try:
        return found(**config.kwargs, parent=None)
    except TypeError as error:
        raise UsageError(f"network.module={name} cannot be made: {first_line(error)}") from error


def _is_grid(part: Any) -> bool:
    """Whether it is [H, W] or [H, W, channels], with sides that are long and about alike."""
    sides = sorted(part.shape[:2]) if len(part.shape) in (2, 3) else [0, 0]
    alike = len(set(getattr(part, "sizes", [0]))) == 1
    return alike and sides[0] >= max(LEAST_GRID_SIDE, sides[1] / 2)


def _unit_range(image: Array, space: Image) -> Array:
    return (image.astype(jnp.float32) - space.low) / (space.high - space.low)


def _channels_last(images: Array) -> Array:
    if images.ndim == 3:
        return images[..., None]
    if images.ndim == 5:
        return jnp.moveaxis(images, 1, -2).reshape(images.shape[0], *images.shape[2:4], -1)
    return jnp.moveaxis(images, 1, -1) if images.shape[1] < images.shape[3] / 2 else images


def _one_batch(x: Array, batch: Sequence[int]) -> Array:
    return x.reshape(math.prod(batch), *x.shape[len(batch) :])


def _in_a_row(x: Array, batch: Sequence[int]) -> Array:
    return x.reshape(*batch, -1)
