"""What every suite must keep to. A new suite fails here until it has a row in `SAMPLES`."""

import functools
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from stoix_like.config import catalogue
from stoix_like.core.actions import dummy_action
from stoix_like.core.environment import HostTask
from stoix_like.core.types import Agent
from stoix_like.runtime.check import keys
from tests import support
from tests.support import KEY, assert_same_bits, run_status, saved_state, untimed_lines

LIMIT = 4
# A task whose starts are random, with the arguments that truncate it after `LIMIT` steps.
SAMPLES = {
    "gymnax": ("pendulum", {"max_steps_in_episode": LIMIT}),
    "brax": ("reacher", {"episode_length": LIMIT, "backend": "spring"}),
    "playground": ("CartpoleBalance", {"episode_length": LIMIT}),
    "jumanji": ("Snake-v1", {"time_limit": LIMIT, "num_rows": 8, "num_cols": 8}),
    "craftax": ("Craftax-Classic-Symbolic-v1", {"max_timesteps": LIMIT}),
    "gymnasium": ("Pendulum-v1", {"max_episode_steps": LIMIT}),
    "dmc": ("cartpole-swingup", {"time_limit": LIMIT * 0.02}),
    "atari": ("Assault", {"max_frames": LIMIT * 4, "noop_max": 200, "screen_size": 32}),
}
NOT_A_LIBRARY = {"python", "probe"}
QUICK = ("jumanji", "gymnasium")
TINY = "num_envs=4 network.torso=[8] network.critic_head=[] network.channels=[2] eval.episodes=2"
TINY += " system.rollout_length=6 system.epochs=1 system.minibatches=2 anneal_steps=48"


def suites(quick, only=lambda suite: True):
    marks = {name: [] if name in quick else [pytest.mark.slow] for name in SAMPLES}
    chosen = [pytest.param(x, marks=marks[x]) for x in SAMPLES if only(catalogue.SUITES[x])]
    return pytest.mark.parametrize("suite", chosen)


@functools.cache
def task_of(suite):
    name, kwargs = SAMPLES[suite]
    return support.simulator(f"{suite}/{name}", **kwargs)


def test_every_suite_has_a_sample():
    assert set(SAMPLES) | NOT_A_LIBRARY == set(catalogue.SUITES)


@suites(QUICK)
def test_a_time_limit_truncates_and_keeps_its_successor_and_each_start_is_fresh(suite):
    task = task_of(suite)
    system = support.small("ppo", task.spec, 2, {"channels": [2]}, rollout_length=3 * LIMIT)

    class Recorder(type(system)):
        """It keeps its rollout where a replay would be, and learns nothing."""

        def init(self, key):
            return super().init(key)._replace(buffer_state=self.blank)

        def remember(self, agent, rollout):
            kept = (rollout.obs, rollout.next_obs, rollout.terminated, rollout.truncated)
            return Agent(*agent[:2], jax.tree.map(lambda x: x.swapaxes(0, 1), kept))

        def learn(self, agent, rollout, key, progress):
            return agent, {"none": 0.0}

    obs = support.dummy_observation(task.spec)
    step = (obs, obs, np.False_, np.False_)
    Recorder.blank = jax.tree.map(lambda x: np.zeros((2, 3 * LIMIT, *x.shape), x.dtype), step)
    system.__class__ = Recorder
    obs, after, terminated, truncated = support.Trainer(system, task).run(1)[0].buffer_state

    def rows(obs):
        parts = jax.tree.leaves((obs.agent_view, obs.categories, obs.images))
        return np.concatenate([np.reshape(x, (2, 3 * LIMIT, -1)) for x in parts], -1)

    assert task.spec.time_limit == LIMIT
    assert not terminated.any()
    assert_array_equal(truncated, np.tile(np.arange(LIMIT) == LIMIT - 1, (2, 3)))
    follows = (rows(after)[:, :-1] == rows(obs)[:, 1:]).all(-1)
    assert_array_equal(follows, ~truncated[:, :-1])
    assert len(np.unique(rows(obs)[:, ::LIMIT].reshape(6, -1), axis=0)) == 6


@suites(QUICK, only=lambda suite: suite.jax)
def test_a_step_keeps_the_states_types_and_draws_only_from_the_key_that_it_is_given(suite):
    task = task_of(suite)
    state, first = jax.eval_shape(task.reset, KEY)
    after, second = jax.eval_shape(task.step, state, dummy_action(task.spec.actions), KEY)
    assert (after, second.observation) == (state, first.observation)  # So it compiles once.
    sources = keys.noise_sources(task)
    assert sources
    assert all(keys.KEY in each for each in sources)


@suites(quick=())
def test_a_resume_is_exact(suite):
    name, kwargs = SAMPLES[suite]
    words = [f"env={suite}/{name}", *(f"env.kwargs.{k}={x}" for k, x in kwargs.items())]
    words += [*TINY.split(), *["actors.workers=0"] * isinstance(task_of(suite), HostTask)]
    for run, steps in (("whole", 48), ("parts", 24), ("parts", 48)):
        more = (f"run_dir={run}", f"total_steps={steps}", "eval.every_steps=24")
        assert run_status("ppo", *words, *more) == 0
    assert_same_bits(saved_state("parts"), saved_state("whole"))
    assert untimed_lines(Path("parts")) == untimed_lines(Path("whole"))
