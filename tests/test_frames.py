"""A compact replay gives back exactly the observations and successors that it was given."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from stoix_like.core.encoding import encode_observation
from stoix_like.core.environment import EnvSpec
from stoix_like.core.spaces import Discrete, Image, MultiDiscrete, Numbers
from stoix_like.platform.costs import size_in_bytes
from stoix_like.rl.off_policy import Step
from tests import support
from tests.support import KEY, TINY, assert_same_bits, mpo_run, saved_state

ENVS, ROLLOUT = 3, 7
PARTS = {
    "deep": Image((4, 5, 5), stacked=True),
    "shallow": Image((2, 5, 5), stacked=True),
    "photo": Image((5, 5)),
    "tiles": MultiDiscrete((2,), (5, 9), (0, -1)),
}


def played(spec, steps, chance_of_end, random):
    """Steps [T, B], each of which has its own number for its reward. They begin mid-episode."""

    def seen(before):
        raw = {"grid": random.random((2, 3)) < 0.5, "tiles": random.integers(5, size=2)}
        raw["grid"] = raw["grid"] * (1 if spec.observations["grid"].binary else random.normal())
        for name in ("deep", "shallow", "photo"):
            raw[name] = random.integers(256, size=PARTS[name].shape)
            if before and PARTS[name].stacked:
                raw[name][:-1] = before[name][1:]
        return raw

    def one(env):
        raw, count = seen(None), 5
        for time in range(steps):
            after, ends = seen(raw), random.random() < chance_of_end
            obs, successor = (
                encode_observation(spec, x, x["tiles"][0] > np.arange(3), np.int32(n), np)
                for x, n in ((raw, count), (after, count + 1))
            )
            number = np.float32(time * ENVS + env)
            yield Step(obs, np.int32(0), number, number, np.False_, np.bool(ends), successor)
            raw, count = (seen(None), 0) if ends else (after, count + 1)

    each = [jax.tree.map(lambda *x: np.stack(x), *one(env)) for env in range(ENVS)]
    return jax.tree.map(lambda *x: np.stack(x, 1), *each)


@pytest.mark.parametrize(("stacked", "binary"), [(True, True), (False, False)])
def test_every_sequence_is_whole_however_often_episodes_end(stacked, binary):
    parts = {k: x for k, x in PARTS.items() if stacked or not getattr(x, "stacked", False)}
    spec = EnvSpec("a", "b", parts | {"grid": Numbers((2, 3), binary=binary)}, Discrete(3))
    sizes = {"buffer_size": 50 * ENVS, "batch_size": 1024, "rollout_length": ROLLOUT, "n_step": 3}
    system = support.small_mpo(spec, ENVS, compact_replay=True, **sizes)
    add, sample = jax.jit(system.replay.add), support.on_devices(system.replay.sample)
    for chance_of_end, fewest in ((0, 48), (0.2, 30), (1, 8)):
        steps = played(spec, 26 * ROLLOUT, chance_of_end, np.random.default_rng(0))
        state = system.replay.init(system.dummy_step())
        for end in range(ROLLOUT, len(steps.reward) + 1, ROLLOUT):
            state = add(state, jax.tree.map(lambda x, end=end: x[end - ROLLOUT : end], steps))
            batch = sample(state, KEY)
            time, env = np.divmod(np.asarray(batch.reward, int), ENVS)
            assert_array_equal(np.diff(time, axis=0), 1)
            assert_same_bits(batch, jax.tree.map(lambda x, at=(time, env): x[at], steps))
            assert time.max() == end - 1
        assert len(np.unique(time)) >= fewest


def test_a_million_steps_of_atari_take_under_8_gb_and_a_binary_grid_a_byte_a_cell():
    for space, most in (
        (Image((4, 84, 84), stacked=True), 8e9),
        (Numbers((400,), binary=True), 5e8),
    ):
        spec = EnvSpec("a", "b", space, Discrete(18))
        system = support.small_mpo(spec, 32, compact_replay=True, buffer_size=10**6)
        assert most / 2 < size_in_bytes(jax.eval_shape(system.init, KEY).buffer_state) < most


@pytest.mark.slow
@pytest.mark.parametrize("game", ["Asterix", "Breakout", "Freeway", "SpaceInvaders"])
def test_minatars_grids_are_binary(game):
    task = support.simulator(f"gymnax/{game}")
    system = support.small_mpo(task.spec, 8, rollout_length=250, warmup_steps=10**5)
    stored = support.Trainer(system, task).run(1)[0].buffer_state.experience
    assert task.spec.observations.binary
    assert np.unique(stored.obs.agent_view).tolist() == [0, 1]


@pytest.mark.slow
def test_a_resume_is_exact():
    words = [*TINY, "system.compact_replay=true", "anneal_steps=320"]
    for run, steps in (("whole", 320), ("parts", 128), ("parts", 320)):
        assert mpo_run(*words, f"run_dir={run}", f"total_steps={steps}") == 0
    assert saved_state("whole")["buffer_state"]["frames"]["steps"] == 80
    assert_same_bits(saved_state("parts"), saved_state("whole"))
