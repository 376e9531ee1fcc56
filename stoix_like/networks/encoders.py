"""Convolutional networks, which turn images or grids [B, H, W, C] into smaller maps of features."""

import flax.linen as nn
from jax import Array

from stoix_like.core.errors import UsageError
from stoix_like.core.system import NetworkConfig
from stoix_like.networks.cpu_kernels import convolution, grid_convolution

LARGE_SIDE, SMALL_SIDE = 64, 6  # In pixels.
NATURE = ((8, 4), (4, 2), (3, 1))  # The size and the stride of each layer.
LEAST_FOR_NATURE = 36  # The side that its layers reduce to 1.


class Convolutions(nn.Module):
    """The layers that `config.encoder` names, one or one stage for each of `config.channels`."""

    config: NetworkConfig

    @nn.compact
    def __call__(self, x: Array) -> Array:
        config = self.config
        if config.encoder == "nature" and min(x.shape[1:3]) < LEAST_FOR_NATURE:
            raise UsageError(
                f"network=nature needs images of at least {LEAST_FOR_NATURE} pixels a side, and"
                f" these have {x.shape[1]} x {x.shape[2]}. Use network=grid or network=impala."
            )
        for depth, channels in enumerate(config.channels):
            if config.encoder == "impala":
                x = self._stage(x, channels)
            elif config.encoder == "grid":  # Every cell matters, so none is skipped.
                x = self._activate(grid_convolution(channels, dtype=config.compute_dtype)(x))
            else:
                x = self._activate(self._layer(channels, *self._geometry(x, depth))(x))
        return self._activate(x) if config.encoder == "impala" else x

    def _geometry(self, x: Array, depth: int) -> tuple[int, int, str]:
        """A layer's size, stride and padding."""
        side = min(x.shape[1:3])
        if self.config.encoder == "nature":  # Mnih et al. 2015.
            return *NATURE[min(depth, 2)], "VALID" if depth <= 2 else "SAME"
        return (8, 4, "SAME") if side >= LARGE_SIDE else (3, 2 if side > SMALL_SIDE else 1, "SAME")

    def _stage(self, x: Array, channels: int) -> Array:
        """A convolution, a pooling that halves the sides, and two blocks (Espeholt et al. 2018)."""
        x = nn.max_pool(self._layer(channels)(x), (3, 3), (2, 2), "SAME")
        for _ in range(2):
            inner = self._layer(channels)(self._activate(x))
            x += self._layer(channels)(self._activate(inner))
        return x

    def _layer(self, channels: int, size: int = 3, stride: int = 1, pad: str = "SAME") -> nn.Conv:
        return convolution(channels, size, stride, padding=pad, dtype=self.config.compute_dtype)

    def _activate(self, x: Array) -> Array:
        return getattr(nn, self.config.activation)(x)
