"""The compiled programs: counting, devices, memory and evaluation."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from stoix_like.core.system import Mode
from stoix_like.runtime import factory, metrics
from stoix_like.runtime.factory import DEFAULT_MAX_STEPS
from tests.support import KEY, Trainer, assert_same_bits, mesh, simulator, small_mpo


@functools.cache
def trainer(devices):
    sim = simulator("gymnax/cartpole")
    return Trainer(small_mpo(sim.spec, buffer_size=1_000_000, updates=2), sim, devices)


def evaluate(task, episodes, devices=1, seed=0, max_steps=None):
    sim = simulator(task)
    system = small_mpo(sim.spec)
    params = jax.tree.map(
        lambda x: np.ones(x.shape, x.dtype), jax.eval_shape(system.init, KEY).params
    )
    evaluator = factory.make_evaluator(
        system, sim, mesh(devices), episodes, Mode(), max_steps, None
    )
    return evaluator.run(evaluator.lower(params).compile(), params, seed)


def test_how_iterations_are_grouped_changes_nothing():
    assert_same_bits(trainer(4).run(7, chunk=7)[0], trainer(4).run(7, chunk=2)[0])


def test_devices_see_different_data_and_keep_the_same_parameters():
    state, _ = trainer(4).run(6)
    for leaf in jax.tree.leaves((state.params, state.opt_states, state.key)):
        first, *others = (shard.data for shard in leaf.addressable_shards)
        assert len(others) == 3
        assert all(np.array_equal(first, other) for other in others)
    actions = state.buffer_state.experience.action
    assert [shard.data.shape[0] for shard in actions.addressable_shards] == [1, 1, 1, 1]
    assert len(np.unique(actions[:, :8], axis=0)) == 4


def test_learning_starts_when_the_warm_up_steps_are_in():
    steps = [int(trainer(4).run(n)[0].opt_states.gradient_steps) for n in (1, 2, 3)]
    assert steps == [0, 2, 4]  # 32 steps an iteration, of which 64 are the warm-up.


def test_the_state_is_donated_and_replay_is_never_copied():
    runtime, (init, advance) = trainer(4).runtime, trainer(4).programs
    state = runtime.init(init, 0)
    smallest_field = state.buffer_state.experience.done.addressable_shards[0].data.nbytes
    assert advance.memory_analysis().temp_size_in_bytes < smallest_field
    assert "all-gather" not in advance.as_text()
    runtime.advance(advance, state, 0, 1)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(state.buffer_state.experience))


def test_an_iterations_metrics_give_the_mean_or_else_the_first_bad_gradient_step():
    fine = metrics.of_learning({"b": np.float32([1, 3]), "a": 5.0})
    assert (fine.names, fine.values.tolist()) == (("b", "a"), [2, 5])
    bad = metrics.of_learning(
        {"b": np.float32([1, 2, np.nan]), "a": np.float32([1, np.inf, np.nan])}
    )
    assert bad.values.tolist() == [2, np.inf]


def test_any_number_of_episodes_gives_the_same_episodes_on_any_devices():
    alone = evaluate("gymnax/cartpole", 33).returns
    assert len(set(alone)) > 10
    for episodes in (1, 7, 33):
        assert_array_equal(
            evaluate("gymnax/cartpole", episodes, devices=4).returns, alone[:episodes]
        )


def test_short_episodes_are_not_favoured():
    scores = evaluate("probe/lottery", 4000)
    assert set(scores.returns) == {1, 100}
    assert scores.returns.mean() == pytest.approx(50.5, abs=3)
    assert not scores.unfinished.any()


@pytest.mark.parametrize(("cap", "length"), [(None, DEFAULT_MAX_STEPS), (17, 17)])
def test_an_episode_that_never_ends_is_capped_and_flagged(cap, length):
    scores = evaluate("probe/endless", 2, max_steps=cap)
    assert scores.lengths.tolist() == scores.returns.tolist() == [length, length]
    assert scores.unfinished.all()
