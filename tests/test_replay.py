import jax
import numpy as np
import pytest

from stoix_like.rl.replay import Replay, ReplayConfig
from tests.support import on_devices


@pytest.mark.parametrize(("capacity", "added", "window"), [(20, 7, 4), (9, 2, 9), (8, 8, 1)])
def test_windows_never_cross_the_write_head_or_unwritten_slots(capacity, added, window):
    sizes = {"buffer_size": 2 * capacity, "rollout_length": added, "sequence_length": window}
    replay = Replay(ReplayConfig(**sizes, batch_size=500, warmup_steps=0), num_envs=2)
    add, sample = jax.jit(replay.add), on_devices(replay.sample)
    state = replay.init(np.int32(0))
    for rollout in range(3 * capacity // added + 2):
        newest = (rollout + 1) * added
        counter = np.arange(newest - added + 1, newest + 1, dtype=np.int32)
        state = add(state, counter[:, None] + np.int32([0, 1000]))
        if rollout >= replay.warmup_rollouts:
            windows = np.asarray(sample(state, jax.random.PRNGKey(rollout)))
            assert (np.diff(windows, axis=0) == 1).all()
            kept = set(range(max(1, newest - capacity + 1), newest + 1))
            assert set(windows.flat) == kept | {1000 + step for step in kept}
