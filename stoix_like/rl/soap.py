"""One-sided SOAP: Adam in the eigenbasis of each kernel's inputs (Vyas et al. 2024).

A layer's inputs are strongly correlated, and Adam, which scales each weight alone, is then slow in
most directions. So a kernel's gradient G [inputs, outputs] is first rotated onto the eigenvectors
of E[G G^T], where its rows are uncorrelated, and Adam's step is rotated back.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from stoix_like.core.accelerator import Flat, on_accelerator
from stoix_like.core.types import Tree

MAX_INPUTS = 1024  # A kernel with more gets plain Adam, as a basis costs the cube of its size.
MEASURE_PERIOD, MEASURE_DECAY = 4, 0.98  # Of a covariance: in gradient steps, and per measure.
REFRESH_PERIOD = 128  # Gradient steps between new bases, after more frequent ones at the start.


class SoapState(NamedTuple):
    """Adam's state, whose mu and nu are rotated, and three matrices for each kernel, or None."""

    adam: optax.ScaleByAdamState
    covariance: Tree  # [inputs, inputs] E[G G^T], up to a factor
    basis: Tree  # [inputs, inputs], whose rows are the estimated eigenvectors
    inverse: Tree  # The basis transposed, which a CPU is slow to do at every step.


def scale_by_soap(refresh: bool = True) -> optax.GradientTransformation:
    """Takes the place of `optax.scale_by_adam`, which it is for every weight but a matrix.

    Without `refresh` the bases stay as they are until the caller asks for `refreshed_since`.
    """
    adam = optax.scale_by_adam()

    def init(weights: Tree) -> SoapState:
        basis = jax.tree.map(_identity_basis, weights)
        return SoapState(adam.init(weights), jax.tree.map(jnp.zeros_like, basis), basis, basis)

    def update(grads: Tree, state: SoapState, weights: Tree = None) -> tuple[Tree, SoapState]:
        rotated = _for_kernels(lambda x, basis: basis @ x, grads, state.basis)
        step, moments = Flat(grads).call(adam.update, rotated, state.adam)
        step = _for_kernels(lambda x, inverse: inverse @ x, step, state.inverse)

        def measure(covariance: Tree) -> Tree:
            return jax.tree.map(_measured, grads, covariance)

        due = _of_any_member(moments.count) % MEASURE_PERIOD == 0
        if on_accelerator():  # A branch would cost more than the products.
            covariance = optax.tree.where(due, measure(state.covariance), state.covariance)
        else:
            covariance = _when(due, measure, state.covariance)
        state = state._replace(adam=moments, covariance=covariance)
        return step, refreshed_since(1, state) if refresh else state

    return optax.GradientTransformation(init, update)


def refreshed_since(steps: int, state: SoapState) -> SoapState:
    """Gives the kernels new bases, if those fell due within the latest `steps` gradient steps."""
    count = _of_any_member(state.adam.count) - jnp.arange(steps)
    periodic, doubled = count % REFRESH_PERIOD == 0, count & (count - 1) == 0
    return _when(((count >= MEASURE_PERIOD) & (periodic | doubled)).sum() > 0, _refreshed, state)


def _identity_basis(weight: Array) -> Array | None:
    return jnp.eye(len(weight)) if weight.ndim == 2 and 1 < len(weight) <= MAX_INPUTS else None


def _for_kernels(function: Callable, tree: Tree, matrices: Tree) -> Tree:
    """`function(x, matrix)` for each leaf x that has a matrix. The others stay as they are."""
    return jax.tree.map(lambda x, own: x if own is None else function(x, own), tree, matrices)


def _measured(grad: Array, covariance: Array | None) -> Array | None:
    return None if covariance is None else MEASURE_DECAY * covariance + grad @ grad.T


def _refreshed(state: SoapState) -> SoapState:
    """Moves every basis towards the eigenvectors, and carries Adam's moments over to it."""
    basis = jax.tree.map(_power_step, state.covariance, state.basis)
    turns = jax.tree.map(lambda new, old: new @ old.T, basis, state.basis)
    mu = _for_kernels(lambda x, turn: turn @ x, state.adam.mu, turns)
    nu = _for_kernels(lambda x, turn: turn**2 @ x, state.adam.nu, turns)
    inverse = jax.tree.map(jnp.transpose, basis)
    return SoapState(state.adam._replace(mu=mu, nu=nu), state.covariance, basis, inverse)


def _power_step(covariance: Array, basis: Array) -> Array:
    """One step of orthogonal iteration, with the strongest directions first."""
    scaled = covariance / (jnp.trace(covariance) + 1e-30) + 1e-7 * jnp.eye(len(basis))
    image = jnp.matmul(basis, scaled, precision="highest")
    return jnp.linalg.qr(image[jnp.argsort(-(basis * image).sum(1))].T)[0].T


def _when(due: Array, function: Callable[[Tree], Tree], tree: Tree) -> Tree:
    """`function(tree)` if it is due, and otherwise `tree`.

    It is a loop of one turn or none, since a `cond` copies what it leaves unchanged. The leaves
    pass through flat, or XLA would convert them at every step to the layout that QR leaves.
    """

    def shaped(flat: Tree) -> Tree:
        return jax.tree.map(lambda x, like: x.reshape(like.shape), flat, tree)

    def applied(_: Array, flat: Tree) -> Tree:
        return jax.tree.map(jnp.ravel, function(shaped(flat)))

    return shaped(jax.lax.fori_loop(0, due.astype(int), applied, jax.tree.map(jnp.ravel, tree)))


@jax.custom_batching.custom_vmap
def _of_any_member(count: Array) -> Array:
    """A population's members all have one count, which `vmap` must know to skip what is not due."""
    return count


_of_any_member.def_vmap(lambda size, batched, count: (_of_any_member(count[0]), False))
