"""An iteration's metrics, packed into one vector so that they reach the host in one transfer."""

from collections.abc import Collection
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array

from stoix_like.core.types import Metrics, Rollout

ROLLOUT_METRICS = (
    *("observation", "reward", "episodes", "episode_return", "episode_length"),
    *("judged", "successes"),  # Episodes that reported success or failure, and the successes.
    "unstable",  # Episodes that the task ended with numbers that were not finite.
)
# What leads the names of a task's own metrics: their values, and the episodes that had one.
OWN_SUM, OWN_COUNT = "task/", "task_episodes/"


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class IterationMetrics:
    """A vector of metrics, with a name for each entry."""

    names: tuple[str, ...] = field(metadata={"static": True})
    values: Array  # [..., names]


@jax.debug_nans(False)  # It makes one on purpose.
def rollout_metrics(rollout: Rollout, own: Collection[str] = ()) -> IterationMetrics:
    """The `ROLLOUT_METRICS` and the task's `own` metrics, as means over a rollout's steps [T, B].

    The metrics of episodes count as 0 on steps that end no episode. The metric `observation` only
    reveals whether any observation is NaN.
    """
    ended = rollout.info.is_terminal_step
    success = -1 if rollout.info.success is None else rollout.info.success
    holes = jnp.isnan(rollout.obs.agent_view) | jnp.isnan(rollout.next_obs.agent_view)
    columns = (
        jnp.where(holes.any(), jnp.nan, 0),
        rollout.reward,
        ended,
        jnp.where(ended, rollout.info.episode_return, 0),
        jnp.where(ended, rollout.info.episode_length, 0),
        ended & (success >= 0),
        ended & (success > 0),
        jnp.asarray(False if rollout.info.unstable is None else rollout.info.unstable),
    )
    metrics = IterationMetrics(ROLLOUT_METRICS, jnp.stack([column.mean() for column in columns]))
    if (values := rollout.info.metrics) is None:
        return metrics
    told = ended[..., None] & jnp.isfinite(values)
    names = tuple(f"{prefix}{name}" for prefix in (OWN_SUM, OWN_COUNT) for name in own)
    means = jnp.concatenate([jnp.where(told, values, 0), told], -1).mean((0, 1))
    return joined(metrics, IterationMetrics(names, means))


def of_learning(metrics: Metrics) -> IterationMetrics:
    """Averages a learning phase's metrics, each [] or [gradient steps], over its steps.

    If some step is not finite, the first such step is reported instead. One step later everything
    is NaN, and the cause can no longer be told from its effects.
    """
    columns = [jnp.atleast_1d(value).astype(jnp.float32) for value in metrics.values()]
    steps = jnp.stack(jnp.broadcast_arrays(*columns), -1)
    bad = ~jnp.isfinite(steps).all(-1)
    values = jnp.where(bad.any(), steps[bad.argmax()], steps.mean(0))
    return IterationMetrics(tuple(metrics), values)


def joined(first: IterationMetrics, second: IterationMetrics) -> IterationMetrics:
    """Concatenates two vectors of metrics."""
    values = jnp.concatenate([first.values, second.values])
    return IterationMetrics(first.names + second.names, values)
