"""Keeps each observation in replay once, where a step would hold it and its successor.

Every environment has a ring of rows, and a step holds only the number of its successor's row. The
row before that is the step's own observation. An episode's first step writes both, so the last
successor of the episode before it stays exact. Of a stack of K frames a row holds the newest, and
such a first step writes K rows for its observation.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from stoix_like.core.encoding import parts_of
from stoix_like.core.environment import EnvSpec
from stoix_like.core.spaces import Discrete, Image, MultiDiscrete, Numbers
from stoix_like.core.types import Observation, Tree

SPARE = 32  # A ring has one row in this many for the starts of episodes.
_LONG_AGO = -(2**30)  # The writer of a row that has not been written.


class FrameState(NamedTuple):
    """The rings, which start with [environments, rows]."""

    rows: Observation  # without step counts and memory
    writer: Array  # the number of the step that wrote each row. Such numbers wrap around.
    cursor: Array  # [environments] the next row to be written
    steps: Array  # [] how many have been added


@dataclass(frozen=True)
class Frames:
    """Stores the observations of a task with this spec, in bytes where those hold them."""

    spec: EnvSpec

    @property
    def depth(self) -> int:
        """K, the frames in the deepest stack, or 1."""
        return max((x.shape[0] for x in parts_of(self.spec, Image) if x.stacked), default=1)

    def init(self, obs: Observation, num_envs: int, steps: int, least: int) -> FrameState:
        """Rings for `steps` steps like `obs`, of which `least` fit however short the episodes."""
        rows = steps + steps // SPARE + (self.depth + 1) * (least + self.depth + 2)
        row = jax.tree.map(lambda x: x[0], self._as_rows(obs))
        rings = jax.tree.map(lambda x: jnp.zeros((num_envs, rows, *x.shape), x.dtype), row)
        writer = jnp.full((num_envs, rows), _LONG_AGO, jnp.int32)
        return FrameState(rings, writer, jnp.zeros(num_envs, jnp.int32), jnp.int32(0))

    def add(
        self, state: FrameState, obs: Observation, after: Observation
    ) -> tuple[FrameState, Array]:
        """Appends observations and successors [T, B], and gives each successor's row [T, B]."""
        (length, count), size, depth = obs.step_count.shape, state.writer.shape[1], self.depth
        times = jnp.arange(length)[:, None]
        starts = (obs.step_count == 0) | ((state.writer[:, 0] == _LONG_AGO) & (times == 0))
        last = state.cursor - 1 + jnp.cumsum(1 + depth * starts, 0)
        first = jnp.where(starts[..., None], (last[..., None] + np.arange(-depth, 0)) % size, size)
        own, successor = (jax.vmap(jax.vmap(self._as_rows))(x) for x in (obs, after))
        envs, number = (
            jnp.arange(count),
            jnp.broadcast_to(state.steps + times[..., None], first.shape),
        )

        def written(ring: Array, own: Array, successor: Array) -> Array:
            ring = ring.at[envs[:, None], first].set(own, mode="drop")
            return ring.at[envs, last % size].set(successor[:, :, -1])

        rows, writer = jax.tree.map(written, state[:2], (own, number), (successor, number))
        return FrameState(rows, writer, (last[-1] + 1) % size, state.steps + length), last % size

    def intact(self, state: FrameState) -> Array:
        """How many of each environment's latest steps [B] have lost none of their rows."""
        oldest = state.writer[jnp.arange(len(state.cursor)), state.cursor]
        return state.steps - oldest - self.depth - 1

    def read(self, state: FrameState, env: Array, row: Array, like: Observation) -> Observation:
        """Completes `like` [...] with the observations whose newest frames are at these rows."""
        size, rings = state.writer.shape[1], state.rows

        def image(ring: Array, kind: Image) -> Array:
            back = np.arange(1 - kind.shape[0], 1)
            stacks = (env[..., None], (row[..., None] + back) % size)
            return ring[stacks if kind.stacked else (env, row % size)]

        found = jax.tree.map(lambda x: x[env, row % size], rings._replace(images=None))
        return like._replace(
            agent_view=found.agent_view.astype(jnp.float32),
            action_mask=found.action_mask,
            categories=jax.tree.map(lambda x: x.astype(jnp.int32), found.categories),
            images=rings.images and tuple(map(image, rings.images, parts_of(self.spec, Image))),
        )

    def _as_rows(self, obs: Observation) -> Observation:
        """One observation as K rows. What is not a stack of K frames is in the last of them."""

        def rows(x: Array, stacked: bool = False) -> Array:
            x = x if stacked else x[None]
            return jnp.pad(x, [(self.depth - len(x), 0)] + [(0, 0)] * (x.ndim - 1))

        binary = all(part.binary for part in parts_of(self.spec, Numbers))
        sizes = [x for part in parts_of(self.spec, Discrete | MultiDiscrete) for x in part.sizes]
        view = obs.agent_view.astype(jnp.uint8 if binary else jnp.float32)
        kind = jnp.int8 if max(sizes, default=0) < 2**7 else jnp.int32
        categories = jax.tree.map(lambda x: x.astype(kind), obs.categories)
        plain = Observation._make((view, obs.action_mask, None, categories, None, None))
        images = zip(obs.images or (), parts_of(self.spec, Image), strict=True)
        stacks = tuple(rows(x, kind.stacked) for x, kind in images) or None
        return jax.tree.map(rows, plain)._replace(images=stacks)


def without_rows(obs: Observation) -> Tree:
    """What a step keeps of an observation: its step count and the recurrent state."""
    return obs._replace(agent_view=None, action_mask=None, categories=None, images=None)  # type: ignore[arg-type]
