"""A convolution and a dense product, with gradients written in the forms that are fast on a CPU.

Inside a loop XLA uses its fast convolutions only for axes in the order NHWC and HWIO, and JAX's own
gradient has them in others. Written in that order it is over ten times as fast.

XLA also packs a transposed left operand slowly, and JAX's own gradient of a dense kernel has one.
Taken as (g^T x)^T it is a third faster at width 64, and ten times as fast for a narrow output.

Its convolutions are slow with few channels. On a thin grid a plain product is up to twice as fast.

A program for an accelerator gets JAX's own forms.
"""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from stoix_like.core.accelerator import on_accelerator

MAX_BANDED = 72  # Numbers in a row of the input. Past this the band's zeros cost too much.


def convolution(channels: int, size: int, stride: int, **options: Any) -> nn.Conv:
    """A square `flax.linen.Conv` with the fast gradient."""
    options["conv_general_dilated"] = None if on_accelerator() else plain_convolution
    return nn.Conv(channels, (size, size), stride, **options)


def grid_convolution(channels: int, **options: Any) -> nn.Conv:
    """A `convolution` of 3 x 3 that keeps the sides, and is faster still on a thin grid."""
    return nn.Conv(
        channels, (3, 3), conv_general_dilated=None if on_accelerator() else _banded, **options
    )


def _banded(grids: Array, kernel: Array, *geometry: Any, **_: Any) -> Array:
    """Takes three whole rows at a time, in one product with a banded matrix.

    An export, whose batch has no fixed size, keeps the convolution for its own runtime.
    """
    batch, height, width, channels = grids.shape
    if width * channels > MAX_BANDED or jax.export.is_symbolic_dim(batch):
        return plain_convolution(grids, kernel, *geometry)
    rows = jnp.pad(grids.reshape(batch, height, width * channels), ((0, 0), (1, 1), (0, 0)))
    rows = jnp.concatenate([rows[:, i : i + height] for i in range(3)], -1)
    shifts = np.stack([np.eye(width, k=1 - j) for j in range(3)]).astype(kernel.dtype)
    band = jnp.einsum("jvw,ijco->ivcwo", shifts, kernel).reshape(rows.shape[-1], -1)
    found = row_product(_rows(rows), band, grids.dtype.name)
    return found.reshape(batch, height, width, kernel.shape[-1]).astype(grids.dtype)


def plain_convolution(
    images: Array, kernel: Array, strides: tuple[int, int], padding: str, *_: Any, **__: Any
) -> Array:
    """Stands in for `conv_general_dilated` in a `flax.linen.Conv` with SAME or VALID padding."""
    return _convolution(images, kernel, tuple(strides), padding)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _convolution(images: Array, kernel: Array, strides: tuple[int, int], padding: str) -> Array:
    return _in_order(images, kernel, strides, padding)


def _forward(images: Array, kernel: Array, *geometry: Any) -> tuple[Array, Any]:
    return _convolution(images, kernel, *geometry), (images, kernel)


def _backward(
    strides: tuple[int, int], padding: str, inputs: Any, grad: Array
) -> tuple[Array, Array]:
    images, kernel = inputs
    sides, sizes = images.shape[1:3], kernel.shape[:2]
    leads = [lead for lead, _ in jax.lax.padtype_to_pads(sides, sizes, strides, padding)]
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


NARROW = 16  # With fewer inputs than this, JAX's own order is the faster.
_HUGE = 1e30


def dense_product(x: Array, kernel: Array, *_: Any, precision: Any = None, **__: Any) -> Array:
    """Stands in for `dot_general` in a `flax.linen.Dense`."""
    if on_accelerator() or len(kernel) < NARROW:
        return jnp.matmul(x, kernel, precision=precision)
    return _product(x, kernel, precision)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _product(x: Array, kernel: Array, precision: Any) -> Array:
    return _product_forward(x, kernel, precision)[0]


def _product_forward(x: Array, kernel: Array, precision: Any) -> tuple[Array, Any]:
    return jnp.matmul(x, kernel, precision=precision), (x, kernel)


def _product_backward(_: Any, inputs: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    x, kernel = inputs
    return grad @ kernel.T, jax.lax.optimization_barrier(transposed(_rows(grad)) @ _rows(x)).T


_product.defvjp(_product_forward, _product_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def row_product(x: Array, kernel: Array, dtype: str) -> Array:
    """x @ kernel, with a gradient of the kernel that further products can take as it lies.

    Only the operands of each product are rounded to `dtype`. Sums and results are float32.
    """
    return _row_product_forward(x, kernel, dtype)[0]


def _row_product_forward(x: Array, kernel: Array, dtype: str) -> tuple[Array, Any]:
    x, kernel = x.astype(dtype), kernel.astype(dtype)
    return _summed_in_float32(x, kernel), (x, kernel)


def _row_product_backward(dtype: str, inputs: Any, grad: Array) -> tuple[Array, Array]:
    (x, kernel), grad = inputs, grad.astype(dtype)
    of_kernel = _summed_in_float32(transposed(_rows(x)), _rows(grad))
    return _summed_in_float32(grad, kernel.T), of_kernel


row_product.defvjp(_row_product_forward, _row_product_backward)
_summed_in_float32 = functools.partial(jnp.matmul, preferred_element_type=jnp.float32)


@jax.custom_vjp
def rms_norm(x: Array, gain: Array, bias: Array) -> Array:
    """gain x / rms(x) + bias over the last axis, with each sum taken along a plain matrix."""
    return _norm_forward(x, gain, bias)[0]


def _norm_forward(x: Array, gain: Array, bias: Array) -> tuple[Array, Any]:
    rows = _rows(x)
    inverse = jax.lax.rsqrt((rows * rows).mean(-1) + 1e-6)[:, None]
    unit = rows * inverse
    return (unit * gain + bias).reshape(x.shape), (unit, inverse, gain)


def _norm_backward(saved: Any, grad: Array) -> tuple[Array, Array, Array]:
    (unit, inverse, gain), rows = saved, _rows(grad)
    along = rows * unit
    of_x = (rows * gain - unit * (along @ gain / len(gain))[:, None]) * inverse
    return of_x.reshape(grad.shape), along.sum(0), rows.sum(0)


rms_norm.defvjp(_norm_forward, _norm_backward)


def _rows(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


def transposed(x: Array) -> Array:
    """`x.T` as an array of its own, which XLA does not fold into the product that takes it."""
    return x.T if on_accelerator() else jax.lax.optimization_barrier(x.T)


def unfused(logits: Array) -> Array:
    """The same logits, behind an operation that XLA does not fuse with a product.

    It would otherwise put the last layers and the softmax into one kernel, which is several times
    as slow as its parts.
    """
    return logits if on_accelerator() else jax.lax.clamp(-_HUGE, logits, _HUGE)
