"""The forms that a program takes on an accelerator, run here on CPUs beside the CPU's own."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from stoix_like.core import accelerator
from stoix_like.core.environment import EnvSpec, Outcome
from stoix_like.core.simulator import Simulator
from stoix_like.core.spaces import Discrete, Numbers
from stoix_like.core.system import Mode, SystemConfig
from stoix_like.platform.patches import attribute_replaced
from stoix_like.rl.optimiser import Optimiser
from stoix_like.rl.params import Params
from stoix_like.rl.returns import off_policy_returns
from stoix_like.runtime import factory
from stoix_like.runtime.anakin import episodes, resets
from tests import support
from tests.support import KEY, on_devices

as_accelerator = functools.partial(attribute_replaced, accelerator, "PLAIN_PLATFORMS", ())
BOTH = (contextlib.nullcontext, as_accelerator)
NEW_MPO = {"critic": "categorical", "num_atoms": 11, "updates": 4}
NEW_MPO |= {"value_units": "rewards", "ema_decay": 0.9, "returns": "trace", "n_step": 2}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "env", "network", "settings"),
    [
        ("vmpo", "gymnax/cartpole", {"layer_norm": True}, {}),
        slow("mpo", "gymnax/pendulum", {"unit_norm": True, "torso": [2]}, NEW_MPO),
        slow("mpo", "gymnax/cartpole", {}, {"returns": "retrace"}),
        slow("spo", "gymnax/cartpole", {}, {}),
        slow("ppo", "gymnax/cartpole", {"memory": "gru"}, {}),
    ],
)
def test_training_gives_the_same_state_and_metrics_on_two_devices(name, env, network, settings):
    task, results = support.simulator(env), []
    for form in BOTH:
        with form():
            system = support.small(name, task.spec, network=network, **settings)
            results.append(support.Trainer(system, task, devices=2).run(3))
    plain, other = (dict(jax.tree.leaves_with_path(x)) for x in results)
    assert plain.keys() == other.keys()
    for path in plain:
        found, wanted = np.float32(other[path]), np.float32(plain[path])
        assert_allclose(found, wanted, rtol=2e-2, atol=2e-3, err_msg=jax.tree_util.keystr(path))


def test_soap_gets_the_same_bases_when_they_fall_due_at_the_end_of_a_phase():
    random = np.random.default_rng(0)
    config = SystemConfig(preconditioner="soap", learning_rate=0.1)
    start = Params.initial({"w": np.ones((3, 8), "f4"), "b": np.ones(8, "f4")}, None, None, config)
    inputs, ends = np.float32(random.normal(size=(3, 4, 5, 3)) * [1, 3, 9]), []

    def update(optimiser, params, states, x):
        return optimiser.step(lambda w, _: (jnp.sin(x @ w["w"] + w["b"]).sum(), {}), params, states)

    def train(params):
        optimiser = Optimiser(config)
        state = (params, optimiser.init(params))
        return jax.lax.scan(lambda now, x: (optimiser.phase(update, *now, x)[:2], 0), state, inputs)

    start.ac_params["w"][:] = random.normal(size=(3, 8))
    for form in BOTH:
        with form():
            ends.append(on_devices(train)(start)[0])
    assert np.abs(optax.tree.get(ends[1][1], "basis")["w"] - np.eye(3)).max() > 0.5
    jax.tree.map(functools.partial(assert_allclose, atol=1e-3), *ends)


def test_an_iteration_has_no_branch_and_no_loop_of_unknown_length():
    task = support.simulator("gymnax/cartpole")
    found = []
    for form in BOTH:
        with form():
            runtime = support.Trainer(support.small_mpo(task.spec), task).runtime
            text = str(runtime.trace_advance().jaxpr)
        found.append((text.count(" while["), text.count(" cond[") > 0))
    assert found == [(1, True), (1, False)]  # That one loop is over the iterations.


def test_an_evaluation_stops_at_its_cap_within_a_chunk():
    task = support.simulator("gymnax/pendulum")
    system = support.small("ppo", task.spec)
    params, scores = support.random_params(system, np.random.default_rng(0)), []
    for form in BOTH:
        with form():
            sizes = (support.mesh(), 3, Mode(), 31, support.IN_PROCESS)
            evaluator = factory.make_evaluator(system, task, *sizes)
            scores.append(evaluator.run(evaluator.lower(params).compile(), params, 0))
    assert scores[1].lengths.tolist() == [31] * 3
    assert scores[1].unfinished.all()
    assert_allclose(scores[1].returns, scores[0].returns, rtol=1e-5)


def test_returns_by_doubling_are_those_of_the_loop_and_pass_no_nan_over_an_end():
    random = np.random.default_rng(0)
    reward, value, trace, baseline = random.random((4, 11, 5), np.float32)
    terminated, truncated = random.random((2, 11, 5)) < 0.15
    truncated[5], reward[6, 0], baseline[6, 1] = True, np.nan, np.nan
    returns = []
    for form in BOTH:
        with form():
            inputs = (reward, terminated, truncated, 0.9, value, trace, baseline)
            returns.append(on_devices(lambda x=inputs: off_policy_returns(*x))())
    assert np.isfinite(returns[1][:6]).all()
    assert_allclose(*returns, atol=1e-5)


def test_a_scan_gives_back_every_kind_of_output_with_its_bits():
    def body(carry, x):
        whole = jnp.int32(2**31 - 1) - carry
        return carry + 1, (x, whole, x > 0, -carry.astype("int8"), KEY + 0 * x[:2].view("u4"), 0.5)

    inputs, outputs = np.float32([[1e-3, -0.0, np.nan], [-np.inf, 2, 3]]), []
    for form in BOTH:
        with form():
            outputs.append(on_devices(lambda: accelerator.scan("a", body, 0, inputs))())
    support.assert_same_bits(*outputs)


class Lottery:
    """Each episode is one step long, and starts from a number that is costly to draw."""

    spec = EnvSpec("test", "lottery", Numbers((1,)), Discrete(2), time_limit=1)

    def reset(self, key):
        ticket = jax.lax.while_loop(lambda x: x[0] < 1, lambda x: x + 1, jax.random.uniform(key, 1))
        return ticket, Outcome(ticket)

    def step(self, state, action, key):
        return state, Outcome(0 * state)


@pytest.mark.parametrize(("fewest", "uses"), [(1024, 1), (6, 2)])
def test_costly_resets_come_from_spares_that_repeat_only_once_all_are_used(fewest, uses):
    task = Simulator(Lottery())

    def starts():
        state, spares = episodes.start(task, KEY, 4)[0], resets.spares_for(task, KEY, 3, 4)
        for used in (0, 4, 8):
            restart = resets.best(task, jnp.any, spares, used)
            state, after = episodes.step(task, state, jnp.zeros(4, int), restart)
            yield after.observation.agent_view[:, 0], state.key

    with as_accelerator(), attribute_replaced(resets, "FEWEST_SPARES", fewest):
        tickets, keys = zip(*on_devices(lambda: list(starts()))(), strict=True)
    assert np.min(tickets) >= 1
    assert_array_equal(np.unique(tickets, return_counts=True)[1], uses)
    assert len(np.unique(keys)) == 3 * 4 * 2  # Held noise differs between episodes all the same.


@pytest.mark.parametrize(("length", "unrolled"), [(3, True), (accelerator.MAX_UNROLLED, False)])
def test_only_a_short_fold_is_unrolled(length, unrolled):
    def doubled_sum(x):
        return accelerator.fold(lambda total, x: (total + 2 * x, None), jnp.zeros(()), x)

    with as_accelerator():
        program = on_devices(doubled_sum).lower(np.ones(length))
    assert ("stablehlo.while" not in program.as_text()) == unrolled
    assert program.compile()(np.ones(length)) == 2 * length
