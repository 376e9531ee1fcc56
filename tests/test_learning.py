"""MPO learns the known action values of a probe task, with each of its options."""

import functools

import jax
import jax.numpy as jnp
import pytest
from numpy.testing import assert_allclose

from stoix_like.core.spaces import Discrete
from tests.support import Trainer, observation, simulator, small_mpo

ITERATIONS = 250


@functools.cache
def trainer(task, continuous=False, network=(), **settings):
    sim = simulator(f"probe/{task}", continuous=continuous)
    defaults = {"gamma": 0.9, "learning_rate": 3e-3, "anneal": True, "n_step": 3, "tau": 0.1}
    return Trainer(small_mpo(sim.spec, network=network, **defaults | settings), sim)


def beliefs(trainer, params, view):
    """Q for choices 0 and 1, and the greedy choice."""
    system = trainer.system
    policy, q = system.forward(params, params.ac_params, observation(system.spec, view))
    continuous = policy.mode().ndim == 1
    choices = jnp.array([[-1.2], [1.2]]) if continuous else jnp.arange(2)
    greedy = int(policy.mode()[0] >= 0) if continuous else int(policy.mode())
    return params.units.to_value(system.critic.mean(q(choices))), greedy


def assert_takes_the_detour(trainer):
    params = trainer.run(ITERATIONS)[0].params
    (first, choice), (second, next_choice) = (beliefs(trainer, params, view) for view in (0.0, 1.0))
    assert (choice, next_choice) == (0, 0)
    assert_allclose([first[0], second[0]], [1.8, 2], atol=0.12)
    if isinstance(trainer.system.spec.actions, Discrete):  # Only these keep trying every choice.
        assert_allclose(first[1], 1, atol=0.2)


@pytest.mark.parametrize("continuous", [pytest.param(False, marks=pytest.mark.slow), True])
def test_the_best_policy_and_its_values_are_found(continuous):
    assert_takes_the_detour(trainer("detour", continuous))


OPTIONS = [
    (False, {"critic": "hl_gauss", "returns": "retrace", "sequence_length": 2}),
    (True, {"critic": "categorical", "network": (("shared", False), ("layer_norm", True))}),
    (False, {"critic": "two_hot", "normalise_values": False, "support": (-1, 3)}),
    (False, {"critic": "categorical"}),
    (True, {"returns": "retrace", "per_dimension": False}),
    (True, {"normalise_observations": False}),
]


@pytest.mark.slow
@pytest.mark.parametrize(("continuous", "settings"), OPTIONS, ids=str)
def test_every_option_learns(continuous, settings):
    assert_takes_the_detour(trainer("detour", continuous, **settings))


def test_retrace_learns_the_target_policys_values_from_another_policys_data():
    """The target policy is held uniform, while the data take choice 0 nine times in ten."""
    uniform = trainer("detour", returns="retrace", retrace_lambda=1.0, exploration=0.0)
    system = uniform.system

    def act(params, obs, key, mode, world):
        action = jax.random.bernoulli(key, 0.1).astype(jnp.int32)
        return action, (action, jnp.log(jnp.array([0.9, 0.1]))[action])

    def critic_only(batch, weights, duals, loss=system.loss):
        metrics = loss(batch, weights, duals)[1]
        return metrics["loss/critic"], metrics

    system.act, system.loss = act, critic_only
    params = uniform.run(ITERATIONS)[0].params
    values = [beliefs(uniform, params, view)[0] for view in (0.0, 1.0)]
    assert_allclose(values, [[0.9, 1], [2, 0]], atol=0.05)
