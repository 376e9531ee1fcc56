"""`env.randomise`: each episode has its own physical model, drawn by a randomiser of Brax's form.

A randomiser takes a model and keys [B]. It returns the model with some of its arrays batched, and a
tree like the model that has the batch's axis for those arrays and None for the rest.
"""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from stoix_like.core.errors import UsageError
from stoix_like.core.types import Key, Tree

Randomiser: TypeAlias = Callable[[Tree, Key], tuple[Tree, Tree]]


def drawn(randomiser: Randomiser, model: Tree, key: Key) -> dict[str, Array]:
    """The arrays that differ in one episode, by their paths in the model. The state keeps them."""
    result = randomiser(model, key[None])
    if not (isinstance(result, tuple) and len(result) == 2 and jax.tree.leaves(result[1])):
        raise UsageError(
            "env.randomise must return the batched model, and a tree like it with 0 for each array"
            " that is batched and None for the rest."
        )
    own, batched, axes = map(_by_path, (model, *result))
    arrays = {path: jnp.take(batched[path], 0, axis) for path, axis in axes.items()}
    for path, array in arrays.items():
        if array.shape != jnp.shape(own[path]):
            shapes = f"shape {array.shape}, not {jnp.shape(own[path])}"
            raise UsageError(f"env.randomise gives each environment a {path} of {shapes}.")
    return arrays


def with_arrays(model: Tree, arrays: dict[str, Array]) -> Tree:
    """The model in which these arrays, from `drawn`, replace its own."""
    return jax.tree.map_with_path(lambda path, own: arrays.get(_name(path), own), model)


def _by_path(tree: Tree) -> dict[str, Tree]:
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _name(path: tuple) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="-")
