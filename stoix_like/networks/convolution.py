"""A convolution whose gradient is fast inside a loop on a CPU.

There XLA uses its fast kernels only for axes in the order NHWC and HWIO, and JAX's own gradient
has them in others. Written in that order it is over ten times as fast.
"""

import functools
from typing import Any

import flax.linen as nn
import jax
from jax import Array


def convolution(channels: int, size: int, stride: int, **options: Any) -> nn.Conv:
    options["conv_general_dilated"] = same_convolution
    return nn.Conv(channels, (size, size), stride, **options)


def same_convolution(
    images: Array, kernel: Array, strides: tuple[int, int], *_: Any, **__: Any
) -> Array:
    """In the place of `conv_general_dilated` for a `flax.linen.Conv` with default options."""
    return _convolution(images, kernel, tuple(strides))


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _convolution(images: Array, kernel: Array, strides: tuple[int, int]) -> Array:
    return _in_order(images, kernel, strides, "SAME")


def _forward(images: Array, kernel: Array, strides: tuple[int, int]) -> tuple[Array, Any]:
    return _convolution(images, kernel, strides), (images, kernel)


def _backward(strides: tuple[int, int], inputs: Any, grad: Array) -> tuple[Array, Array]:
    images, kernel = inputs
    sides, sizes = images.shape[1:3], kernel.shape[:2]
    leads = [lead for lead, _ in jax.lax.padtype_to_pads(sides, sizes, strides, "SAME")]
    spans = [(count - 1) * step + 1 for count, step in zip(grad.shape[1:3], strides, strict=True)]
    axes = list(zip(sides, sizes, leads, spans, strict=True))

    pads = [(size - 1 - lead, side + lead - span) for side, size, lead, span in axes]
    of_images = _in_order(grad, kernel[::-1, ::-1].swapaxes(2, 3), (1, 1), pads, strides)
    pads = [(lead, span + size - 1 - side - lead) for side, size, lead, span in axes]
    by_channel = images.swapaxes(0, 3)  # The batch is what is summed over.
    of_kernel = _in_order(by_channel, grad.transpose(1, 2, 0, 3), (1, 1), pads, None, strides)
    return of_images, of_kernel.transpose(1, 2, 0, 3)


_convolution.defvjp(_forward, _backward)
_in_order = functools.partial(
    jax.lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC")
)
