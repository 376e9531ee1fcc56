"""Torsos, which turn any observation into features, and the recurrent layer that may follow."""

import math
from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from stoix_like.core import spaces, user_code
from stoix_like.core.encoding import parts_of, split_observation
from stoix_like.core.environment import EnvSpec
from stoix_like.core.errors import UsageError, first_line
from stoix_like.core.spaces import Discrete, Image, MultiDiscrete, Numbers
from stoix_like.core.system import NetworkConfig
from stoix_like.core.types import Observation
from stoix_like.networks import layers
from stoix_like.networks.cpu_kernels import convolution
from stoix_like.networks.stoix import StoixTorso

BUILT_IN = {"stoix": StoixTorso}
LARGE_SIDE, SMALL_SIDE = 64, 6  # In pixels.


class Torso(nn.Module):
    """An MLP over the numeric parts, the one-hot categories and a CNN's features of the images."""

    config: NetworkConfig
    spec: EnvSpec

    @nn.compact
    def __call__(self, obs: Observation) -> Array:
        config, batch, kinds = self.config, obs.step_count.shape, parts_of(self.spec, Image)
        images = [_unit_range(*pair) for pair in zip(obs.images or (), kinds, strict=True)]
        if config.module and isinstance(self.spec.observations, Numbers | Image):
            return self._own_module(images[0] if images else obs.agent_view, batch)
        numbers, grids = _numbers_and_grids(self.spec, obs)
        row, images = [_in_a_row(x, batch) for x in numbers], images + grids
        if obs.categories is not None:
            discrete = parts_of(self.spec, Discrete | MultiDiscrete)
            row.append(layers.one_hots(obs.categories, sum((x.sizes for x in discrete), ())))
        row += [_in_a_row(Convolutions(config)(_one_batch(x, batch)), batch) for x in images]
        if config.module:
            return self._own_module(jnp.concatenate(row, -1), batch)
        return layers.dense_layers(jnp.concatenate(row, -1), config.torso, config)

    def _own_module(self, x: Array, batch: Sequence[int]) -> Array:
        module = own_module(self.config).clone(parent=self, name="module")
        return _in_a_row(module(_one_batch(x, batch)), batch)


class Convolutions(nn.Module):
    """Each layer halves the image until it is small. A large one is quartered first."""

    config: NetworkConfig

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = _channels_last(x)
        for channels in self.config.channels:
            side = min(x.shape[1:3])
            size, stride = (8, 4) if side >= LARGE_SIDE else (3, 2 if side > SMALL_SIDE else 1)
            x = convolution(channels, size, stride, dtype=self.config.compute_dtype)(x)
            x = getattr(nn, self.config.activation)(x)
        return x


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


def _numbers_and_grids(spec: EnvSpec, obs: Observation) -> tuple[list[Array], list[Array]]:
    """The numeric parts that go to the MLP, and those that go to a CNN."""
    kinds = {path: x for path, x in spaces.parts(spec.observations) if isinstance(x, Numbers)}
    if not any(part.convolved for part in kinds.values()):
        return [obs.agent_view] if kinds else [], []
    values = split_observation(spec, obs)
    grids = [values[path] for path, part in kinds.items() if part.convolved]
    return [values[path] for path, part in kinds.items() if not part.convolved], grids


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
