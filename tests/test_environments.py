"""Every suite behaves the same way through the simulator and the episode wrapper."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from stoix_like.envs.suites.brax import BraxEnvironment
from stoix_like.envs.suites.gymnax import GymnaxEnvironment

from stoix_like.core.errors import UsageError
from stoix_like.core.simulator import Simulator
from stoix_like.core.suite import find_task
from stoix_like.core.types import Observation
from stoix_like.platform.patches import deferred_imports
from stoix_like.rl.critics import Target
from stoix_like.runtime.anakin import episodes
from systems.mpo import Step
from tests.support import KEY, simulator, small_mpo


def gymnax_counter():
    from gymnax.environments import environment, spaces

    class Counter(environment.Environment):
        def reset_env(self, key, params):
            return jnp.zeros(1), environment.EnvState(time=0)

        def step_env(self, key, state, action, params):
            state = state.replace(time=state.time + 1)
            return jnp.full(1, state.time), state, 1, False, {}

        def action_space(self, params):
            return spaces.Discrete(2)

        def observation_space(self, params):
            return spaces.Box(0, 3, (1,))

    return Simulator(GymnaxEnvironment("counter", Counter(), environment.EnvParams(3)))


def brax_counter():
    from brax.envs import State

    class Counter:
        action_size = 1

        def reset(self, key):
            return State(None, jnp.zeros(1), 0, 0)

        def step(self, state, action):
            return state.replace(obs=state.obs + 1, reward=1.0)

    return Simulator(BraxEnvironment("counter", Counter(), length=3))


COUNTERS = [gymnax_counter, brax_counter, functools.partial(simulator, "probe/counter")]


def play(sim, steps, num_envs=1):
    """The time steps before and after each of `steps` idle actions, as [time, environments]."""
    actions = sim.spec.actions
    idle = (
        jnp.zeros((num_envs, actions.size)) if hasattr(actions, "low") else jnp.zeros(num_envs, int)
    )

    def step(carry, _):
        new = episodes.step(sim, carry[0], idle)
        return new, (carry[1], new[1])

    return jax.jit(lambda: jax.lax.scan(step, episodes.start(sim, KEY, num_envs), length=steps))()[
        1
    ]


@pytest.mark.parametrize("make", COUNTERS, ids=["gymnax", "brax", "probe"])
def test_a_truncated_episode_in_every_suite(make):
    sim = make()
    before, after = play(sim, 9)
    next_obs, metrics = after.extras.next_obs, after.extras.episode_metrics
    assert before.observation.agent_view.ravel().tolist() == [0, 1, 2] * 3
    assert (
        next_obs.agent_view.ravel().tolist()
        == next_obs.step_count.ravel().tolist()
        == [1, 2, 3] * 3
    )
    assert after.truncated.ravel().tolist() == [False, False, True] * 3
    assert not after.terminated.any()
    assert metrics.episode_return[metrics.is_terminal_step].tolist() == [3, 3, 3]
    assert metrics.episode_length[metrics.is_terminal_step].tolist() == [3, 3, 3]

    system = small_mpo(sim.spec, gamma=0.9, n_step=1, sequence_length=3)
    system._bootstrap = lambda _, obs, key: Target.certain(10 * (obs.agent_view[..., 0] + 1))
    ends = (after.terminated, after.truncated)
    sequence = Step(before.observation, None, None, after.reward, *ends, next_obs)
    assert_allclose(system._n_step_target(None, sequence, KEY).mean().ravel(), [19, 28, 37])


def test_pendulums_step_200_is_truncated():
    _, after = play(simulator("gymnax/pendulum"), 201)
    assert np.flatnonzero(after.truncated).tolist() == [199]
    assert not after.terminated.any()


def test_a_pole_that_falls_on_the_last_step_is_terminated():
    fall = int(play(simulator("gymnax/cartpole"), 30)[1].terminated.argmax())
    _, after = play(simulator("gymnax/cartpole", max_steps_in_episode=fall + 1), 30)
    assert after.terminated[fall]
    assert not after.truncated[fall]


def test_the_stored_successor_is_the_next_observation_unless_an_episode_ended():
    before, after = play(simulator("gymnax/cartpole"), 40, num_envs=3)
    same = (after.extras.next_obs.agent_view[:-1] == before.observation.agent_view[1:]).all(-1)
    assert after.last.any()
    assert_array_equal(same, ~after.last[:-1])


@pytest.mark.slow
def test_every_brax_episode_has_a_start_of_its_own():
    sim = simulator("brax/reacher", backend="spring", episode_length=2)
    before, after = play(sim, 10)
    starts = before.observation.agent_view[before.observation.step_count == 0]
    assert len(np.unique(starts, axis=0)) == len(starts) == after.truncated.sum() == 5
    assert (sim.spec.backend, sim.spec.time_limit) == ("spring", 2)


def test_actions_are_mapped_to_the_tasks_bounds():
    sim = simulator("gymnax/pendulum")
    state, _ = sim.reset(KEY)
    torques = [
        sim.step(state, jnp.array([a]), KEY)[0]["gymnax_env_state"].last_u for a in (-1, 0.25)
    ]
    assert_allclose(torques, [-2, 0.5])


@pytest.mark.parametrize("precision", ["highest", "default"])
def test_the_simulator_has_its_own_matrix_precision(precision):
    sim = Simulator(simulator("probe/counter").env, precision)
    sim.env.move = lambda state, *_: (state, jnp.ones(2) @ jnp.ones(2), False)
    program = str(jax.make_jaxpr(sim.step)(sim.reset(KEY)[0], 0, KEY))
    assert ("HIGHEST" in program) == (precision == "highest")


def test_a_discrete_observation_is_kept_as_an_index():
    observation: Observation = simulator("gymnax/frozenlake").reset(KEY)[1].observation
    assert (observation.categories.tolist(), observation.agent_view.size) == ([0], 0)


def test_kwargs_reach_the_constructor_and_the_parameters():
    spec = simulator("gymnax/catch", rows=7, max_steps_in_episode=50).spec
    assert (spec.observations.shape, spec.time_limit) == ((7, 5), 50)


@pytest.mark.parametrize(
    ("given", "task"),
    [
        ("cartpole", "CartPole-v1"),
        ("CARTPOLE-V1", "CartPole-v1"),
        ("mountain_car", "MountainCar-v0"),
        ("breakout", "Breakout-MinAtar"),
        ("HalfCheetah", "half_cheetah"),
    ],
)
def test_task_names(given, task):
    known = ["CartPole-v1", "MountainCarContinuous-v0", "MountainCar-v0", "Breakout-MinAtar"]
    assert find_task("suite", given, [*known, "half_cheetah"]) == task


def test_another_version_of_a_task_is_not_taken_for_it():
    with pytest.raises(UsageError, match="'CartPole-v1'"):
        find_task("gymnax", "CartPole-v0", ["CartPole-v1"])


def test_a_deferred_import_happens_on_first_use(tmp_path, monkeypatch):
    (tmp_path / "heavy.py").write_text("answer = 42")
    monkeypatch.syspath_prepend(tmp_path)
    with deferred_imports("heavy"):
        import heavy
    assert "heavy" not in sys.modules
    assert heavy.answer == sys.modules.pop("heavy").answer == 42
