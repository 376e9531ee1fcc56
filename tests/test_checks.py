"""A task is checked before anything is compiled: a mistake is refused, and a doubt is told."""

import contextlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from stoix_like import Discrete, EnvSpec, Numbers, Outcome, UsageError
from stoix_like.config.schema import ActorsConfig
from stoix_like.core import user_code
from stoix_like.core.types import UNSTABLE
from stoix_like.platform.signals import in_background
from stoix_like.runtime.check import findings, keys, reading
from stoix_like.runtime.sebulba.pool import Pool
from tests.support import KEY, run_status, simulator

HERE = ActorsConfig(workers=0)


def checked(task, actors=HERE, **use):
    spec = reading.for_new_run(task.spec, None, use.get("standardises", True))
    return findings.check(task, spec, findings.Use(actors, episodes=4, num_envs=2, **use))


def cue(name, **kwargs):
    return simulator(f"python/tests.cue_tasks:{name}", **kwargs)


@pytest.mark.parametrize(
    ("words", "told"),
    [
        ("SameObject", "every call gives the same object"),
        ("OneLicence", "add env.max_instances=1"),
        (
            "OneLicence env.max_instances=1 num_envs=16",
            "num_envs=16 is more than env.max_instances=1",
        ),
        ("FourValues", "terminated, truncated, info), as in Gymnasium. It returns 4 values"),
        ("BareReset", "must return (observation, info)"),
        ("Seedless", "old interface"),
        ("Underived", "not derived from gymnasium.Env"),
        ("Vectorised", "is a vector environment"),
        ("Misfit env.kwargs.how=floats", "observation[0, 0, 0] is 0.9, but its space has whole"),
        ("Misfit env.kwargs.how=category", "observation is 3, but"),
        ("Misfit env.kwargs.how=shape", "has shape (4,), but its space has (3,)"),
        ("Misfit env.kwargs.how=key", "observation.view is missing"),
        ("Misfit env.kwargs.how=hole", "observation[1] is nan"),
        ("Forbidding env.kwargs.form=short", "has 3 entries, but 3 x 2 discrete actions need 5"),
        ("Lidar system.normalise_observations=false", "observation[3] is infinite"),
        ("Privileged env.critic_only=[stat]", "Did you mean 'state'?"),
        ("Privileged env.critic_only=[state,privileged_state]", "nothing for the policy"),
        ("Cue env.critic_only=[state]", "needs a Dict observation"),
    ],
)
def test_a_mistake_is_status_2_and_leaves_no_file(words, told, capsys):
    words = f"env=python/tests.cue_tasks:{words} actors.workers=0 run_dir=run".split()
    assert run_status("ppo", *words) == 2
    assert told in capsys.readouterr().err
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("name", "told"), [("SameObject", "same object"), ("FourValues", "4 values")]
)
def test_a_mistake_is_found_in_a_worker_too(name, told):
    with pytest.raises(UsageError, match=told):
        checked(cue(name), ActorsConfig(workers=1))


@pytest.mark.parametrize(
    ("name", "kwargs", "told"),
    [
        ("FarOrTiny", {"offset": 1.7e9}, "observation[0] varies by only 1 at a size of 1.7e+09"),
        ("FarOrTiny", {"scale": 1e-12}, "observation[0] varies by only 1e-12"),
        ("Ranged", {"bound": 1e10}, "bounds as far out as 1e+10"),
        ("Misfit", {"how": "bounds"}, "observation[2] is 7, outside its space's bounds"),
        ("OwnSeed", {}, "seed given to reset does not decide its episodes"),
        ("Robot", {}, "resetting one instance changes another"),
    ],
)
def test_a_doubt_is_one_warning(name, kwargs, told):
    (warning,) = checked(cue(name, **kwargs)).warnings
    assert told in warning


@pytest.mark.parametrize("name", ["Cue", "FarOrTiny", "Ranged", "Lidar", "Brittle", "LateReward"])
def test_a_sound_task_gets_no_warning(name):
    assert checked(cue(name)).warnings == []


CLASSIC = "CartPole Pendulum Acrobot MountainCar Taxi FrozenLake Blackjack LunarLander Hopper Ant"
OTHERS = "Humanoid HumanoidStandup HalfCheetah Walker2d Swimmer Reacher Pusher"


@pytest.mark.parametrize("names", [CLASSIC, pytest.param(OTHERS, marks=pytest.mark.slow)])
def test_gymnasiums_own_tasks_get_no_warning(names):
    for name in names.split():
        assert checked(simulator(f"gymnasium/{name}")).warnings == []


def test_a_misfit_does_not_lock_out_a_policy_that_was_trained_on_it():
    (warning,) = checked(cue("Misfit", how="floats"), saved=True).warnings
    assert "is 0.9" in warning


@pytest.mark.parametrize("workers", [0, 1])
def test_the_timeout_is_for_each_reset_and_not_for_all_of_them(workers):
    with contextlib.closing(Pool(cue("SlowStart"), workers, timeout=60)) as pool:
        pool.call("reset", np.arange(1), [0])  # A worker takes its time to start.
        pool._timeout = 1.0
        rows = pool.watch(in_background(lambda: pool.call("reset", np.arange(7), np.arange(7))))
    assert rows[-1].sum(-1).tolist() == [1] * 7


class Coin:
    """Ten guesses at a coin. `source` is where its tosses come from."""

    spec = EnvSpec("mine", "coin", Numbers((1,)), Discrete(2), time_limit=10)

    def __init__(self, source):
        self.source = source

    def reset(self, key):
        return {"rng": key, "typed": jax.random.wrap_key_data(key), "t": 0}, Outcome(jnp.zeros(1))

    def step(self, state, action, key):
        rng, own = jax.random.split(state["rng"])
        toss = {
            "state": lambda: jax.random.bernoulli(own),
            "typed": lambda: jax.jit(jax.random.bernoulli)(state["typed"]),
            "branch": lambda: jax.lax.cond(action, jax.random.bernoulli, lambda _: True, own),
            "loop": lambda: jax.vmap(jax.random.bernoulli)(jax.random.split(own)).any(),
            "seeded": lambda: jax.random.bernoulli(jax.random.PRNGKey(state["t"])),
            "constant": lambda: jax.random.bernoulli(jax.random.PRNGKey(0)),
            "given": lambda: jax.random.bernoulli(key),
            "mixed": lambda: jax.random.bernoulli(jax.random.fold_in(key, state["t"])),
        }[self.source]()
        state = {**state, "rng": rng, "t": state["t"] + 1}
        return state, Outcome(jnp.zeros(1), reward=1.0 * (toss == action))


def own_task(env):
    return simulator(f"python/{user_code.register('tests:task', env)}")


@pytest.mark.parametrize(
    ("source", "leaf"),
    [("state", "rng"), ("typed", "typed"), ("branch", "rng"), ("loop", "rng"), ("seeded", "t")],
)
def test_a_search_is_refused_a_task_whose_state_decides_its_noise(source, leaf):
    with pytest.raises(UsageError, match=rf"from state\['{leaf}'\], so a search"):
        checked(own_task(Coin(source)), searches=True)


def test_noise_from_the_given_key_is_searched_and_that_from_a_constant_is_told():
    assert checked(own_task(Coin("mixed")), searches=True).warnings == []
    assert checked(own_task(Coin("state"))).warnings == []
    assert "constant key" in checked(own_task(Coin("constant"))).warnings[0]


def test_spo_refuses_it_as_a_command(capsys):
    words = ["env=python/tests.test_checks:Coin", "env.kwargs.source=state", "eval.search=true"]
    assert run_status("spo", *words) == 2
    assert "sees the real future" in capsys.readouterr().err


@pytest.mark.slow
def test_the_suites_own_tasks_draw_from_the_key_that_they_are_given():
    import gymnax

    names = [f"gymnax/{x}" for x in gymnax.registered_envs if "MNIST" not in x]
    for name in [*names, "brax/hopper", "playground/CartpoleBalance"]:
        assert all(keys.KEY in x for x in keys.noise_sources(simulator(name))), name


class Exploding:
    spec = EnvSpec("mine", "exploding", Numbers((2,)), Discrete(2))

    def reset(self, key):
        return 0, Outcome(jnp.ones(2))

    def step(self, state, action, key):
        return state, Outcome(jnp.array([jnp.nan, 3]), jnp.nan, terminated=action == 1)


def test_nan_is_mended_only_where_the_task_ends_the_episode():
    task = own_task(Exploding())
    state, _ = task.reset(KEY)
    _, ended = task.step(state, jnp.int32(1), KEY)
    assert (ended.step_type, ended.reward, ended.terminated) == (UNSTABLE, 0, True)
    assert ended.observation.agent_view.tolist() == [0, 3]
    _, going_on = task.step(state, jnp.int32(0), KEY)
    assert np.isnan([going_on.reward, going_on.observation.agent_view[0]]).all()
