"""A population in one program: every leaf of its state starts with an axis of members."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from stoix_like.core.types import Tree
from stoix_like.platform.placement import GROUPS, REPLICATED

_MEMBERS = "members"


@dataclass(frozen=True)
class PopulationAxis:
    shape: tuple[int, ...] = ()  # A lone agent has no such axis.
    varied: Mapping[str, list[float]] = field(default_factory=dict)  # A setting for each member.

    @property
    def spec(self) -> PartitionSpec:
        """Of something that each member has one of."""
        return PartitionSpec(GROUPS) if self.shape else REPLICATED

    def floats(self, shared: Mapping[str, np.float32]) -> dict[str, np.ndarray]:
        values = {**shared, **self.varied}
        return {name: np.full(self.shape, x, np.float32) for name, x in values.items()}

    def seeds(self, seeds: int | list[int] = 0) -> np.ndarray:
        return np.full(self.shape, seeds, np.uint32)

    def vmap(self, function: Callable, in_axes: Tree = 0) -> Callable:
        return jax.vmap(function, in_axes, axis_name=_MEMBERS) if self.shape else function

    def any(self, flags: Array) -> Array:
        """Inside `each`: one answer for a device's members, so that a `cond` stays a branch."""
        return (
            jax.lax.pmax(flags.any().astype(jnp.int32), _MEMBERS) > 0 if self.shape else flags.any()
        )

    def one(self, shapes: Tree) -> Tree:
        """The shapes of a single member's part."""
        rank = len(self.shape)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[rank:], x.dtype), shapes)


SINGLE_AGENT = PopulationAxis()
