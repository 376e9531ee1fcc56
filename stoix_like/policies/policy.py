"""A trained policy as a function from a task's own observations to its own actions."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from stoix_like.core import masks, spaces
from stoix_like.core.actions import decode_action
from stoix_like.core.encoding import encode_observation
from stoix_like.core.errors import UsageError
from stoix_like.core.system import Mode
from stoix_like.core.types import Key, Observation, Tree
from stoix_like.policies import inspection
from stoix_like.policies.saved import SavedPolicy


class Policy:
    """A trained policy, which maps a task's own observations to its own actions.

    `stoix_like.load_policy` returns one. A policy without memory can be called inside `jax.jit`.

    Attributes:
        env: The id of the task that it was trained on.
        step: The number of steps that it was trained for, or None if that is not known.
        recurrent: Whether it has memory, in which case `reset` must be called between episodes.
    """

    def __init__(self, saved: SavedPolicy) -> None:
        self._player, self._params = saved.player, jax.device_put(saved.params)
        self._act = jax.jit(self._act_on_batch, static_argnums=0)
        self._answer = jax.jit(self._answer_for_batch, static_argnums=0)
        self._blank = jax.device_get(saved.player.blank_memory())
        self._memory: Tree = None
        self._batch: tuple[int, ...] | None = None  # The batch shape of the recurrent state.
        self.env: str = saved.player.spec.id
        self.step: int | None = saved.step
        self.recurrent: bool = self._blank is not None

    def __repr__(self) -> str:
        return f"Policy(env={self.env!r}, step={self.step}: {self._player.spec.signature})"

    def __call__(self, observation: Any, key: Any = None, *, action_mask: Any = None) -> Any:
        """Chooses the action for one observation, or the actions for a batch of them.

        Args:
            observation: As the task gives it. In a batch, every part has the same leading axes.
                Text, and the parts that only the critic sees, may be absent.
            key: A JAX key or an integer seed to sample with. Without one, the most likely action is
                chosen.
            action_mask: [A] or [*batch, A], true for each legal action. For several choices it has
                their options in a row, or an array for each. One in the observation applies too.

        Returns:
            The action in the task's own shape and units, after the batch's axes.
        """
        spec, (obs, xp) = self._player.spec, self._encoded(observation, action_mask, key)
        seed = jax.random.PRNGKey(key) if isinstance(key, int | np.integer) else key
        action, self._memory = self._act(key is None, self._params, obs, seed)
        self._batch = obs.step_count.shape if self.recurrent else None
        action = decode_action(spec.actions, xp.asarray(action), xp)
        return action if xp is jnp else spaces.map_parts(lambda _, x: x[()], action)

    def probabilities(self, observation: Any, *, action_mask: Any = None) -> Any:
        """The chance of each discrete action, as [*batch, A], with 0 for an illegal one.

        For several choices it has their options in a row, as a mask does. This and the three
        methods below read the memory and leave it as it is, so call them before the step's action.
        """
        return self._ask(inspection.probabilities, observation, action_mask)

    def log_prob(self, observation: Any, action: Any, *, action_mask: Any = None) -> Any:
        """log pi(action) [*batch] for the task's own actions. For a `Box` it is a density."""
        return self._ask(inspection.log_prob, observation, action_mask, action)

    def value(self, observation: Any, *, action_mask: Any = None) -> Any:
        """The critic's V [*batch], a discounted return in the task's units. Exports lack it."""
        return self._ask(inspection.value, observation, action_mask, whole=True)

    def q_values(self, observation: Any, action: Any = None, *, action_mask: Any = None) -> Any:
        """MPO's Q in the task's units: [*batch] for `action`, or else [*batch, A] for all."""
        return self._ask(inspection.q_values, observation, action_mask, action, whole=True)

    def reset(self, ended: Any = None) -> None:
        """Clears the memory for new episodes. It does nothing in a policy without memory.

        Args:
            ended: [*batch], true for each episode that has ended. By default all are cleared, and
                the next call may have another batch shape.
        """
        if ended is None or self._memory is None:
            self._memory = self._batch = None
            return
        if np.shape(ended) not in (self._batch, ()):
            raise UsageError(f"ended has shape {np.shape(ended)}, and the batch {self._batch}.")
        forget = np.broadcast_to(ended, self._batch or ())
        self._memory = jax.tree.map(np.array, self._memory)
        for part in jax.tree.leaves(self._memory):
            part[forget.astype(bool)] = 0

    def _ask(
        self,
        question: Callable,
        observation: Any,
        mask: Any,
        action: Any = None,
        whole: bool = False,
    ) -> Any:
        obs, xp = self._encoded(observation, mask, whole=whole)
        if action is not None:
            action = inspection.encoded(self._player.spec.actions, action, obs.step_count.shape)
        answer = self._answer(question, self._params, obs, action)
        return answer if xp is jnp else np.asarray(answer)[()]

    def _encoded(
        self, observation: Any, mask: Any, key: Any = None, whole: bool = False
    ) -> tuple[Observation, Any]:
        """The network's input, and `jax.numpy` if anything is being traced or else NumPy."""
        spec, (observation, batch) = self._player.spec, self._completed(observation, whole)
        inputs = jax.tree.leaves((observation, key, mask))
        xp: Any = jnp if any(isinstance(x, jax.core.Tracer) for x in inputs) else np
        if mask is not None:
            mask = self._as_rows(mask, batch, xp)
            spec = dataclasses.replace(spec, masked=bool(spec.masked))  # None would ignore it.
        obs = encode_observation(spec, observation, mask, np.zeros(batch, np.int32), xp)
        if self.recurrent:
            obs = obs._replace(memory=self._memory_for(batch, traced=xp is jnp))
        return obs, xp

    def _answer_for_batch(
        self, question: Callable, params: Tree, obs: Observation, action: Tree
    ) -> Tree:
        one = functools.partial(question, self._player, params)
        return _for_each(obs.step_count.shape, one)(obs, action)

    def _act_on_batch(self, greedy: bool, params: Tree, obs: Observation, key: Key | None) -> Tree:
        def act(obs: Observation, key: Key) -> Tree:
            action, _ = self._player.act(params, obs, key, Mode(greedy=greedy), None)
            return action, self._player.recall(params, obs, Mode(greedy=greedy))

        batch = obs.step_count.shape
        keys = jax.random.split(jax.random.PRNGKey(0) if key is None else key, batch)
        return _for_each(batch, act)(obs, keys)

    def _completed(self, observation: Any, whole: bool) -> tuple[Tree, tuple[int, ...]]:
        """The observation and its leading axes. Unless `whole`, the critic's own parts may be 0."""
        spec, values, batches = self._player.spec, {}, set()
        for path, part in spaces.parts(spec.observations):
            name = spaces.part_name(path)
            try:
                values[path] = spaces.pick(observation, path)
            except (LookupError, TypeError):
                if spec.is_critic_only(path) and not whole:
                    continue
                raise UsageError(f"{name} is missing. {self!r}") from None
            shape = np.shape(values[path])
            batches.add(batch := shape[: max(len(shape) - len(part.shape), 0)])
            if shape != (*batch, *part.shape):
                raise UsageError(f"{name} has shape {shape}, but the policy takes {part.shape}.")
        if len(batches) > 1:
            raise UsageError(f"the observation's parts have different batches: {sorted(batches)}.")

        def given(path: tuple, part: Any) -> Any:
            return values[path] if path in values else np.zeros((*batch, *part.shape))

        return spaces.map_parts(given, spec.observations), batch

    def _as_rows(self, mask: Tree, batch: tuple[int, ...], xp: Any) -> Any:
        """A mask for each of the batch, or one for all of it, as [*batch, options]."""
        actions = self._player.spec.actions
        if not (width := sum(spaces.choice_sizes(actions))):
            raise UsageError(f"an action_mask cannot apply to {spaces.in_words(actions)} actions.")
        for axes in (batch, ()):
            with contextlib.suppress(ValueError):
                return xp.broadcast_to(masks.as_row(actions, mask, axes, xp), (*batch, width))
        shape = jax.tree.map(np.shape, mask, is_leaf=lambda x: isinstance(x, list))
        raise UsageError(f"action_mask has shape {shape}, not {(*batch, width)}.")

    def _memory_for(self, batch: tuple[int, ...], traced: bool) -> Tree:
        """The recurrent state of this batch, which is zeros on the first call after a reset."""
        if traced:
            raise UsageError("a policy with memory cannot be called inside a JAX transformation.")
        if self._batch is None:
            return jax.tree.map(lambda x: np.broadcast_to(x, (*batch, *x.shape)), self._blank)
        if batch != self._batch:
            problem = f"the memory is for a batch of {self._batch}, not {batch}."
            raise UsageError(f"{problem} Call reset().")
        return self._memory


def _for_each(batch: tuple[int, ...], function: Callable) -> Callable:
    return functools.reduce(lambda inner, _: jax.vmap(inner), batch, function)
