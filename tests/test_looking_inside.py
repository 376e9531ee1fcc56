"""A policy's probabilities and values, the whole state, every checkpoint, and JAX's debugging."""

import dataclasses
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate

import stoix_like
from stoix_like import Box, Discrete, EnvSpec, MultiDiscrete, Numbers, Policy
from stoix_like.config.schema import EnvConfig
from stoix_like.core.errors import UsageError
from stoix_like.networks.statistics import RunningStatistics
from stoix_like.platform import compilation
from stoix_like.policies.saved import SavedPolicy
from systems.ppo import PPO
from tests import support
from tests.support import TINY, lines, saved_state

VIEW = np.float32([0.3, -0.7])


def random_policy(name, actions, network=(), mean=None):
    system = support.small(name, EnvSpec("mine", "x", Numbers((2,)), actions), network=network)
    params = support.random_params(system, np.random.default_rng(0))
    if mean is not None:
        stats = RunningStatistics.initial()._replace(batches=np.float32(9), mean=np.float32(mean))
        params = params._replace(value_stats=stats)
    return Policy(SavedPolicy(system, params, None, name, EnvConfig()))


def test_probabilities_are_those_that_it_samples_by():
    policy, mask = random_policy("mpo", Discrete(3, start=5)), [True, False, True]
    chances = policy.probabilities(VIEW, action_mask=mask)
    sampled = policy(np.tile(VIEW, (4000, 1)), key=0, action_mask=mask)
    np.testing.assert_allclose(np.bincount(sampled - 5) / 4000, chances, atol=0.03)
    assert chances[1] == 0
    assert np.exp(policy.log_prob(VIEW, 7, action_mask=mask)) == pytest.approx(chances[2])
    assert policy.value(VIEW, action_mask=mask) == pytest.approx(
        chances @ policy.q_values(VIEW), 1e-4
    )
    assert policy.q_values(VIEW, 6) == pytest.approx(policy.q_values(VIEW)[1], 1e-4)
    with pytest.raises(UsageError, match="not among"):
        policy.log_prob(VIEW, 0)


def test_a_density_is_in_the_tasks_units():
    space = {
        "gear": MultiDiscrete((2,), (2, 3), (0, 0)),
        "push": Box(np.float32([-1]), np.float32([9])),
    }
    policy, pushes = random_policy("ppo", space), np.linspace(-1, 9, 2001)[:, None]
    action = {"gear": np.tile([1, 2], (2001, 1)), "push": pushes}
    density = np.exp(policy.log_prob(np.tile(VIEW, (2001, 1)), action))
    chances = policy.probabilities(VIEW)
    assert (chances.shape, chances.sum()) == ((5,), pytest.approx(2))
    assert integrate.trapezoid(density, pushes[:, 0]) == pytest.approx(
        chances[1] * chances[4], 0.02
    )
    with pytest.raises(UsageError, match="learns no Q-values"):
        policy.q_values(VIEW)


@pytest.mark.parametrize("name", ["mpo", "vmpo", "spo"])
def test_values_are_in_the_tasks_units(name):
    low, high = (random_policy(name, Discrete(2), mean=x).value(VIEW) for x in (-100, 100))
    assert high - low == pytest.approx(200, 1e-4)


def test_asking_reads_the_memory_and_leaves_it():
    policy = random_policy("ppo", Discrete(3), {"memory": "gru", "memory_size": 4})
    first = policy.probabilities(VIEW)
    np.testing.assert_array_equal(policy.probabilities(VIEW), first)
    policy(VIEW)
    assert (policy.probabilities(VIEW) != first).any()


def test_an_export_has_probabilities_and_no_values():
    assert support.mpo_run(*TINY, "run_dir=run") == 0
    assert support.tool_command("export", "run", "out=export") == 0
    export, view = stoix_like.load_policy("export"), np.ones(4)
    own = stoix_like.load_policy("run").probabilities(view)
    np.testing.assert_allclose(export.probabilities(view), own, rtol=1e-5)
    with pytest.raises(UsageError, match="An export has none"):
        export.value(view)
    with pytest.raises(UsageError, match="neither a run"):
        stoix_like.load_state("export")


def test_the_whole_state_is_read_and_checked():
    assert support.mpo_run(*TINY, "run_dir=run", "checkpoint.every_steps=256") == 0
    support.assert_same_bits(stoix_like.load_state("run"), saved_state("run"))
    earlier = stoix_like.load_state("run/checkpoints/256", device=jax.devices()[-1])
    support.assert_same_bits(earlier, saved_state("run", 256))
    adam = earlier["opt_states"]["ac_opt_state"][1][0]
    assert {x.device for x in jax.tree.leaves((adam["mu"], adam["nu"]))} == {jax.devices()[-1]}
    support.cut_short(Path("run/checkpoints/320"))
    with pytest.warns(UserWarning, match="An earlier one is used"):
        support.assert_same_bits(stoix_like.load_state("run"), saved_state("run", 256))


def test_a_released_state_is_read():
    runs = [x.parent for x in support.FIXTURES.glob("*/checkpoints")]
    assert runs
    for run in runs:
        support.assert_same_bits(stoix_like.load_state(run), saved_state(run))


@pytest.mark.parametrize(
    "more",
    [
        [],
        pytest.param(["num_seeds=2"], marks=pytest.mark.slow),
        pytest.param(["num_seeds=2", "env=gymnasium/CartPole-v1"], marks=pytest.mark.slow),
    ],
)
def test_all_checkpoints_and_members_are_scored_by_one_program(more, capsys, monkeypatch):
    every = ("checkpoint.every_steps=128", "checkpoint.keep_last=9")
    assert support.mpo_run(*TINY, "run_dir=run", *every, *more) == 0
    started, start = [], compilation.start
    monkeypatch.setattr(compilation, "start", lambda x: started.append(x) or start(x))
    found = support.scores(capsys, "run", "checkpoint=all", "member=all")["evaluations"]
    logged = [x for x in lines("run") if "eval/return" in x]
    assert [(x["member"], x["step"], x["mean_return"]) for x in found] == sorted(
        (x.get("member", 0), x["step"], x["eval/return"]) for x in logged
    )
    assert len(started) == 1
    if more:
        last = stoix_like.load_state("run", member=1)["params"]["dual_params"]
        assert jax.tree.leaves(last)[0].ndim <= 1
    else:
        shutil.rmtree("run/checkpoints/256/state")
        assert support.tool_command("evaluate", "run", "checkpoint=all") == 0
        out, err = capsys.readouterr()
        assert ("step 128" in out, "step 256" in out, "256" in err) == (True, False, True)


seen = []


class Peeking(PPO):
    def loss(self, batch, weights, duals):
        seen.append(float(batch.target.mean()))  # As at a breakpoint.
        return super().loss(batch, weights, duals)


class Faulty(PPO):
    def loss(self, batch, weights, duals):
        loss, metrics = super().loss(batch, weights, duals)
        zero = jnp.sqrt(loss - jax.lax.stop_gradient(loss))  # Only its gradient is NaN.
        return loss + 0 * zero, metrics


@dataclasses.dataclass
class Breaking:
    spec = EnvSpec("mine", "breaking", Numbers((1,)), Discrete(2), 9, metrics={"cost": "sum"})

    def reset(self, key):
        return 0.0, stoix_like.Outcome(jnp.zeros(1))

    def step(self, time, action, key):
        reward = jnp.log(2.5 - time)  # Here.
        return time + 1, stoix_like.Outcome(time[None], reward, metrics={"cost": time})


SMALLEST = {"num_envs": 2, "total_steps": 8, "eval": {"episodes": 1, "max_steps": 2}}
SMALLEST |= {"system": {"rollout_length": 2, "minibatches": 1, "epochs": 1}}
SMALLEST |= {"network": {"torso": [2], "critic_head": []}, "run_dir": "run"}


@pytest.fixture
def jax_flag():
    yield lambda name: jax.config.update(name, True)
    for name in ("jax_disable_jit", "jax_debug_nans"):
        jax.config.update(name, False)


@pytest.mark.parametrize(
    "env", ["probe/counter", pytest.param("gymnasium/CartPole-v1", marks=pytest.mark.slow)]
)
def test_without_jit_a_loss_has_values(env, jax_flag):
    jax_flag("jax_disable_jit")
    seen.clear()
    assert stoix_like.train(Peeking, env=env, **SMALLEST).step == 8
    assert len(seen) == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mpo", "vmpo", "spo"])
def test_without_jit_every_system_does_the_same(name, jax_flag):
    words = ["env=gymnax/cartpole", "num_envs=2", "total_steps=24", "eval.episodes=1"]
    words += ["eval.max_steps=2", "system.rollout_length=4", "network.torso=[4]"]
    words += ["system.minibatches=1", "system.epochs=1"] if name == "vmpo" else []
    words += ["system.warmup_steps=16", "system.updates=1", "system.batch_size=2"] * (
        name != "vmpo"
    )
    words += ["system.sequence_length=2"] * (name != "vmpo")
    system, overrides = support.catalogue.find_system(name), support.parse_options(words)
    support.train(system, overrides | {"run_dir": "compiled"}, shared=False)
    jax_flag("jax_disable_jit")
    support.train(system, overrides | {"run_dir": "eager"}, shared=False)
    eager, compiled = (lines(x)[0]["loss/critic"] for x in ("eager", "compiled"))
    assert eager == pytest.approx(compiled, 1e-3)


@pytest.mark.parametrize(
    ("system", "env", "line"),
    [
        (PPO, Breaking, r"jnp.log\(2.5 - time\)"),
        pytest.param(Faulty, "probe/counter", "Only its gradient", marks=pytest.mark.slow),
        pytest.param(Faulty, "gymnasium/CartPole-v1", "Only its gradient", marks=pytest.mark.slow),
    ],
)
def test_a_nan_is_traced_to_its_line(system, env, line, jax_flag, monkeypatch):
    monkeypatch.setattr("stoix_like.runtime.check.trial.STEPS", 2)  # The check would find it first.
    jax_flag("jax_debug_nans")
    with pytest.raises(stoix_like.RunError, match=line):
        stoix_like.train(system, env=env, **SMALLEST)
