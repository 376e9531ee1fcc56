"""Where the learner state lives on the mesh of devices.

The mesh has two axes. Environments are split along `data`. Along `groups` lie sets of devices that
train different members of a population, and so never exchange anything.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from stoix_like.core.collectives import AXIS, is_eager
from stoix_like.core.types import LearnerState, Tree

GROUPS = "groups"
REPLICATED, SHARDED = PartitionSpec(), PartitionSpec(AXIS)


def make_mesh(devices: Sequence[Any], groups: int = 1) -> Mesh:
    """A mesh [groups, data] in which each process's devices, and so its environments, adjoin."""
    ordered = np.array(sorted(devices, key=lambda x: x.process_index))
    return Mesh(ordered.reshape(groups, -1), (GROUPS, AXIS))


def learners(mesh: Mesh) -> int:
    """How many devices share one member's environments."""
    return mesh.shape[AXIS]


def replicated(mesh: Mesh) -> NamedSharding:
    """The sharding that puts a whole copy on every device."""
    return NamedSharding(mesh, REPLICATED)


def partition(state: LearnerState, whole: PartitionSpec = REPLICATED) -> LearnerState:
    """The `PartitionSpec` of each leaf: environments and replay are split, and the rest is not.

    `whole` is the spec of what is not split, which still covers a population's axis of members.
    """
    by_environment, axis = {"buffer_state", "env_state", "timestep"}, len(whole)
    split = PartitionSpec(*whole, AXIS)

    def place(path: Tree, leaf: Tree) -> PartitionSpec:
        return split if path[0].name in by_environment and leaf.ndim > axis else whole

    return jax.tree.map_with_path(place, state)


def placed(shapes: Tree, specs: Tree, mesh: Mesh) -> Tree:
    """Abstract arrays with these shapes and specs, to compile for and to restore into."""

    def place(shape: Tree, spec: PartitionSpec) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape.shape, shape.dtype, sharding=NamedSharding(mesh, spec))

    return jax.tree.map(place, shapes, specs)


def place_like(old: Tree, new: Tree) -> Tree:
    """Puts `new` on the devices of `old`, with a copy for each member of a population."""

    def place(old: jax.Array, new: Any) -> jax.Array:
        whole = np.broadcast_to(jax.device_get(new), old.shape).astype(old.dtype)
        return jax.device_put(whole, old.sharding, may_alias=False)

    return jax.tree.map(place, old, new)


def on_each_device(function: Callable, mesh: Mesh, inputs: Tree, outputs: Tree) -> Callable:
    """Runs `function` on each device's part of its inputs, as `pmap` would.

    `check_vma` is off. It would make `grad` sum over devices unasked, and it rejects loops in
    third-party environments whose carry starts as a constant.

    Empty arrays, such as the numbers of a discrete observation, are made anew on each device:
    handing one over crashes the compiler of jaxlib 0.11.2.
    """

    @functools.wraps(function)
    def run(*arguments: Tree) -> Tree:
        if is_eager():  # This names the axis, and unlike `shard_map` leaves the values concrete.
            results: list[Tree] = []
            call = functools.partial(function, *arguments)
            jax.vmap(lambda: results.append(call()), axis_name=AXIS, axis_size=1)()
            return results[0]
        specs = jax.tree.broadcast(inputs, arguments)

        def restored(whole: jax.Array, spec: PartitionSpec, part: jax.Array | None) -> jax.Array:
            shape = NamedSharding(mesh, spec).shard_shape(whole.shape)
            return jax.numpy.zeros(shape, whole.dtype) if part is None else part

        def own(*parts: Tree) -> Tree:
            return function(*jax.tree.map(restored, arguments, specs, parts))

        mapped = jax.shard_map(own, mesh=mesh, in_specs=specs, out_specs=outputs, check_vma=False)
        return mapped(*jax.tree.map(lambda x: x if x.size else None, arguments))

    return run
