"""What an iteration tells the host: one row of numbers."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from stoix_like.core.types import Metrics, Rollout

# Means over a rollout's steps. The episode columns count as 0 on steps that end no episode.
ROLLOUT_METRICS = (
    *("observation", "reward", "episodes", "episode_return", "episode_length"),
    *("judged", "successes"),  # Episodes of which the task said whether they succeeded, and did.
)


@functools.partial(jax.tree_util.register_dataclass, data_fields=["values"], meta_fields=["names"])
@dataclass(frozen=True)
class IterationMetrics:
    names: tuple[str, ...]
    values: Array  # [..., names]


def of_rollout(rollout: Rollout) -> IterationMetrics:
    ended = rollout.info.is_terminal_step
    success = -1 if rollout.info.success is None else rollout.info.success
    columns = (
        (0 * rollout.obs.agent_view + 0 * rollout.next_obs.agent_view).sum(),  # To notice a NaN by.
        rollout.reward,
        ended,
        jnp.where(ended, rollout.info.episode_return, 0),
        jnp.where(ended, rollout.info.episode_length, 0),
        ended & (success >= 0),
        ended & (success > 0),
    )
    return IterationMetrics(ROLLOUT_METRICS, jnp.stack([column.mean() for column in columns]))


def of_learning(metrics: Metrics) -> IterationMetrics:
    """The mean over the gradient steps, or else the first step that is not finite.

    One step later everything is NaN, and the cause can no longer be told from its effects.
    """
    columns = [jnp.atleast_1d(value).astype(jnp.float32) for value in metrics.values()]
    steps = jnp.stack(jnp.broadcast_arrays(*columns), -1)
    bad = ~jnp.isfinite(steps).all(-1)
    return IterationMetrics(
        tuple(metrics), jnp.where(bad.any(), steps[bad.argmax()], steps.mean(0))
    )


def joined(first: IterationMetrics, second: IterationMetrics) -> IterationMetrics:
    return IterationMetrics(
        first.names + second.names, jnp.concatenate([first.values, second.values])
    )
