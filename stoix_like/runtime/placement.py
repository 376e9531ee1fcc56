"""Where the learner state lives: on a mesh with one axis, along which environments are split."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from stoix_like.core.collectives import AXIS
from stoix_like.core.records import LearnerState, Tree

SHARED, SPLIT = PartitionSpec(), PartitionSpec(AXIS)


def make_mesh(devices: Sequence[Any]) -> Mesh:
    return Mesh(np.array(devices), (AXIS,))


def everywhere(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, SHARED)


def partition(state: LearnerState) -> LearnerState:
    """`SHARED` or `SPLIT` for every leaf."""
    by_environment = {"buffer_state", "env_state", "timestep"}

    def place(path: Tree, leaf: Tree) -> PartitionSpec:
        return SPLIT if path[0].name in by_environment and leaf.ndim else SHARED

    return jax.tree.map_with_path(place, state)


def placed(shapes: Tree, specs: Tree, mesh: Mesh) -> Tree:
    """Abstract arrays with their shardings, to compile for and to restore into."""

    def place(shape: Tree, spec: PartitionSpec) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape.shape, shape.dtype, sharding=NamedSharding(mesh, spec))

    return jax.tree.map(place, shapes, specs)


def on_each_device(function: Callable, mesh: Mesh, inputs: Tree, outputs: Tree) -> Callable:
    """Runs `function` on each device's part of its inputs, as `pmap` would.

    `check_vma` is off. It would make `grad` sum over devices unasked, and it rejects loops in
    third-party environments whose carry starts as a constant.
    """
    return jax.shard_map(function, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)
