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

Floats = Mapping[str, Tree]  # A system's float settings by name, as arguments of a program.
_MEMBERS = "members"


@dataclass(frozen=True)
class PopulationAxis:
    """The leading axis of members. It lets the same code serve a population or a single agent."""

    shape: tuple[int, ...] = ()  # (members,), or () for a single agent.
    varied: Mapping[str, list[float]] = field(default_factory=dict)  # Each member's own values.

    @property
    def spec(self) -> PartitionSpec:
        """How an array that starts with the axis of members is split over the devices."""
        return PartitionSpec(GROUPS) if self.shape else REPLICATED

    def floats(self, shared: Mapping[str, np.float32]) -> dict[str, np.ndarray]:
        """Each float setting as an array [*shape]: its `varied` values, or else the shared one."""
        values = {**shared, **self.varied}
        return {name: np.full(self.shape, x, np.float32) for name, x in values.items()}

    def seeds(self, seeds: int | list[int] = 0) -> np.ndarray:
        """The members' seeds as an array [*shape]."""
        return np.full(self.shape, seeds, np.uint32)

    def vmap(self, function: Callable, in_axes: Tree = 0) -> Callable:
        """Maps a function over the members. For a single agent it is left as it is."""
        return jax.vmap(function, in_axes, axis_name=_MEMBERS) if self.shape else function

    def any(self, flags: Array) -> Array:
        """Inside `vmap`, whether any flag is true for any of this device's members.

        The members share the answer, so that a `cond` on it stays a branch and not a `select`.
        """
        found = flags.any()
        return jax.lax.pmax(found.astype(jnp.int32), _MEMBERS) > 0 if self.shape else found

    def member_shapes(self, shapes: Tree) -> Tree:
        """The shapes of a single member's part."""
        rank = len(self.shape)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[rank:], x.dtype), shapes)


SINGLE_AGENT = PopulationAxis()
