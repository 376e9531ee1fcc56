"""Tiny tasks whose true values are known, for finding out where an algorithm goes wrong.

Each can be played with either action type (`env.kwargs.continuous=true`), and in any units.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from stoix_like.core.environment import EnvSpec, Outcome
from stoix_like.core.spaces import Box, Discrete, Numbers
from stoix_like.core.suite import find_task
from stoix_like.core.types import Key

from ..adapting import parameter_names, refuse_unknown


class Probe:
    """A task whose state is one integer, which starts at 0. A subclass defines `move`.

    For continuous actions, [-1, 1] is divided into equal intervals, one for each choice.
    """

    name: ClassVar[str]
    choices: ClassVar[int] = 2
    time_limit: ClassVar[int | None] = None

    def __init__(
        self,
        continuous: bool = False,
        reward_scale: float = 1.0,
        observation_scale: float = 1.0,
        observation_shift: float = 0.0,
    ) -> None:
        self._reward_scale = reward_scale
        self._scale, self._shift = observation_scale, observation_shift
        high = np.ones(1, np.float32)
        actions = Box(-high, high) if continuous else Discrete(self.choices)
        self.spec = EnvSpec("probe", self.name, Numbers((1,)), actions, self.time_limit)

    def reset(self, key: Key) -> tuple[Array, Outcome]:
        """Starts an episode in state 0."""
        state = jnp.int32(0)
        return state, Outcome(self._view(state), action_mask=self.mask(state))

    def step(self, state: Array, action: Array, key: Key) -> tuple[Array, Outcome]:
        """Turns the action into a choice, makes the `move`, and scales what results."""
        if isinstance(self.spec.actions, Box):
            action = jnp.minimum((action[0] + 1) / 2 * self.choices, self.choices - 1).astype(int)
        state, reward, terminated = self.move(state, action, key)
        reward = self._reward_scale * reward
        return state, Outcome(self._view(state), reward, terminated, action_mask=self.mask(state))

    def move(self, state: Array, choice: Array, key: Key) -> tuple[Array, Any, Any]:
        """The next state, the reward, and whether the task has ended."""
        raise NotImplementedError

    def mask(self, state: Array) -> Array | None:
        """The legal choices [choices] in this state, or None if all are legal."""
        return None

    def _view(self, state: Array) -> Array:
        return self._shift + self._scale * state[None]


class Counter(Probe):
    """The observation counts the steps, each step pays 1, and the third is truncated."""

    name = "counter"
    time_limit: ClassVar[int | None] = 3

    def move(self, state: Array, choice: Array, key: Key) -> tuple[Array, Any, Any]:
        """Counts one step."""
        return state + 1, 1.0, False


class Forever(Probe):
    """The start pays 0 and leads to a state that pays 1 for ever.

    At gamma 0.9 their values are 9 and 10, and less if the time limit is taken for an end.
    """

    name, time_limit = "forever", 5

    def move(self, state: Array, choice: Array, key: Key) -> tuple[Array, Any, Any]:
        """Goes to state 1, and pays the number of the state that it left."""
        return jnp.int32(1), state, False


class Detour(Probe):
    """At the start, choice 1 pays 1 and ends. Choice 0 leads on to a state where 0 pays 2.

    At gamma 0.9, a uniform policy has Q = (0.9, 1) at the start, and the best one has (1.8, 1).
    """

    name = "detour"

    def move(self, state: Array, choice: Array, key: Key) -> tuple[Array, Any, Any]:
        """Ends the episode, unless choice 0 is made at the start."""
        reward = jnp.where(state == 0, choice, 2 * (1 - choice))
        return state + 1, reward, (state == 1) | (choice == 1)


class Masked(Probe):
    """Three steps, on each of which another choice is illegal and pays -1000.

    The choice after the illegal one pays 1, so the best return is 3.
    """

    name, choices = "masked", 3

    def move(self, state: Array, choice: Array, key: Key) -> tuple[Array, Any, Any]:
        """Pays by how far the choice is from the illegal one."""
        return state + 1, jnp.array([-1000, 1, 0])[(choice - state) % 3], state == 2

    def mask(self, state: Array) -> Array:
        """On step t, choice t is illegal."""
        return jnp.arange(3) != state


class Lottery(Probe):
    """Each step pays 1. A coin decides whether an episode ends after one step or after 100."""

    name, time_limit = "lottery", 100

    def move(self, state: Array, choice: Array, key: Key) -> tuple[Array, Any, Any]:
        """Tosses the coin on the first step."""
        return state + 1, 1.0, (state == 0) & jax.random.bernoulli(key)


class Endless(Counter):
    """Pays 1 on every step, and has neither an end nor a time limit."""

    name, time_limit = "endless", None


class Recall(Probe):
    """The first observation is a cue, -1 or 1. The sixth step pays 1 for choice 0 or 1 to match.

    The other observations are 0, so without memory the best return is 0.5.
    """

    name, delay = "recall", 6

    def reset(self, key: Key) -> tuple[Array, Outcome]:
        """Draws the cue."""
        state = jax.random.bernoulli(key).astype(jnp.int32)  # The cue, plus twice the steps.
        return state, Outcome(self._view(state))

    def step(self, state: Array, action: Array, key: Key) -> tuple[Array, Outcome]:
        """Also reports a success when the cue is recalled."""
        state, outcome = super().step(state, action, key)
        return state, outcome._replace(success=outcome.reward != 0)

    def move(self, state: Array, choice: Array, key: Key) -> tuple[Array, Any, Any]:
        """Counts one step, and on the last compares the choice with the cue."""
        last = state // 2 == self.delay - 1
        return state + 2, last & (choice == state % 2), last

    def _view(self, state: Array) -> Array:
        return super()._view(jnp.where(state < 2, 2 * state - 1, 0))


PROBES = {x.name: x for x in (Counter, Forever, Detour, Masked, Lottery, Endless, Recall)}


def make(name: str, kwargs: Mapping[str, Any]) -> Probe:
    """Makes the probe of this name. `kwargs` go to its constructor."""
    probe = PROBES[find_task("probe", name, PROBES)]
    refuse_unknown(kwargs, parameter_names(probe))
    return probe(**kwargs)
