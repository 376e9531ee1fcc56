import jax
import numpy as np
import pytest

from stoix_like.core.errors import UsageError
from stoix_like.rl.replay import Replay
from tests.support import on_devices


@pytest.mark.parametrize(("capacity", "added", "window"), [(20, 7, 4), (9, 2, 9), (8, 8, 1)])
def test_windows_never_cross_the_write_head_or_unwritten_slots(capacity, added, window):
    replay = Replay(2 * capacity, num_envs=2, rollout_length=added, window_length=window)
    add, sample = jax.jit(replay.add), on_devices(lambda *both: replay.sample(*both, 500))
    state = replay.init(np.int32(0))
    for rollout in range(3 * capacity // added + 2):
        newest = (rollout + 1) * added
        counter = np.arange(newest - added + 1, newest + 1, dtype=np.int32)
        state = add(state, counter[:, None] + np.int32([0, 1000]))
        if rollout + 1 >= replay.rollouts_to_fill(0):
            windows = np.asarray(sample(state, jax.random.PRNGKey(rollout)))
            assert (np.diff(windows, axis=0) == 1).all()
            kept = set(range(max(1, newest - capacity + 1), newest + 1))
            assert set(windows.flat) == kept | {1000 + step for step in kept}


def test_a_buffer_too_small_for_a_window_is_refused():
    with pytest.raises(UsageError, match=r"buffer_size=15 .* 16 steps"):
        Replay(15, num_envs=2, rollout_length=4, window_length=8)
