"""A runtime whose whole state is on the devices, so that many iterations make one call."""

from abc import abstractmethod
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, PartitionSpec
from jax.stages import Compiled, Lowered, Traced

from stoix_like.core.collectives import device_mean
from stoix_like.core.recordings import Windows
from stoix_like.core.records import LearnerState, Tree
from stoix_like.core.system import System
from stoix_like.runtime import placement
from stoix_like.runtime.base import MAX_ITERATIONS, Controls, Rows, Runtime
from stoix_like.runtime.members import ALONE, Members
from stoix_like.runtime.placement import SHARED
from stoix_like.runtime.rows import Row

_BY_MEMBER = Controls._make((0, None, None))  # Only the floats differ.


class Fused(Runtime):
    def __init__(
        self, system: System, mesh: Mesh, anneal_steps: int, members: Members = ALONE
    ) -> None:
        super().__init__(system, mesh, anneal_steps, members)
        self._init = jax.jit(members.each(self._initial_state, (0, _BY_MEMBER)))
        shapes = self._init.eval_shape(members.seeds(), self.controls)
        self._specs = placement.partition(shapes, members.spec)
        self.abstract_state = placement.placed(shapes, self._specs, mesh)
        self._shardings = jax.tree.map(lambda x: x.sharding, self.abstract_state)

    @abstractmethod
    def _initial_state(self, seed: Array, controls: Controls) -> LearnerState:
        """Of one member."""

    @abstractmethod
    def _iterate(
        self, state: LearnerState, recorded: Windows, controls: Controls, iteration: Array
    ) -> tuple[LearnerState, Row]:
        """One member's iteration on one device."""

    def lower_init(self) -> Lowered:
        init = jax.jit(self._init, out_shardings=self._shardings)
        return init.lower(self.members.seeds(), self.controls)

    def trace_advance(self) -> Traced:
        (recorded, split), zero = self._recorded, np.int32(0)
        controls = Controls._make((self.members.spec, SHARED, SHARED))
        inputs = (self._specs, split, controls, SHARED, SHARED)
        outputs = (self._specs, PartitionSpec(None, *self.members.spec))
        advance = placement.on_each_device(self._advance, self.mesh, inputs, outputs)
        program = jax.jit(advance, donate_argnums=0, out_shardings=(self._shardings, None))
        return program.trace(self.abstract_state, recorded, self.controls, zero, zero)

    def init(self, program: Compiled, seed: Tree) -> LearnerState:
        return program(self.members.seeds(seed), self.controls)

    def advance(
        self,
        program: Compiled,
        state: LearnerState,
        first: int,
        count: int,
        check: Callable[[], None] = lambda: None,
    ) -> tuple[LearnerState, Rows]:
        """With a dataset each iteration is a call, as each needs its own windows."""
        parts, each = [], 1 if self.feed else count
        for start in range(first, first + count, each):
            recorded, waits = self.feed.take() if self.feed else (None, {})
            state, rows = program(state, recorded, self.controls, np.int32(start), np.int32(each))
            part = dict(zip(rows.names, np.asarray(rows.values)[:each].T, strict=True))
            parts.append(part | {k: np.full((*self.members.shape, 1), x) for k, x in waits.items()})
        return state, {name: np.concatenate([x[name] for x in parts], -1) for name in parts[0]}

    def _advance(
        self, state: LearnerState, recorded: Windows, controls: Controls, first: Array, count: Array
    ) -> tuple[LearnerState, Row]:
        # Traced once for both its shapes and the loop.
        iterate = jax.jit(self.members.each(self._iterate, (0, 0, _BY_MEMBER, None)))
        row = iterate.eval_shape(state, recorded, controls, first)[1]

        def body(index: Array, carry: tuple[LearnerState, Array]) -> tuple[LearnerState, Array]:
            state, row = iterate(carry[0], recorded, controls, first + index)
            return state, carry[1].at[index].set(row.values)

        rows = jnp.zeros((MAX_ITERATIONS, *row.values.shape))
        state, rows = jax.lax.fori_loop(0, count, body, (state, rows))
        return state, Row(row.names, device_mean(rows))
