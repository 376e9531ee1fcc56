"""What changes a task from one episode to the next: `env.schedule` and `env.randomise`."""

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from stoix_like import Discrete, EnvSpec, Numbers, Outcome
from stoix_like.config import catalogue
from stoix_like.config.schema import EnvConfig
from stoix_like.core.actions import dummy_action
from stoix_like.core.errors import UsageError
from stoix_like.core.settings import nest_keys
from systems.ppo import PPO
from tests import support
from tests.support import KEY, lines, saved_state, untimed_lines

LENGTH, ENVS = 3, 2
SCHEDULE = [[6, 1.0], [46, 5.0]]


class Paying:
    """Each step pays what the option `pay` was at the reset. Only the first step succeeds."""

    spec = EnvSpec("mine", "paying", Numbers((1,)), Discrete(2), time_limit=LENGTH)

    def reset(self, key, options):
        return (options["pay"], 0), Outcome(options["pay"][None])

    def step(self, state, action, key):
        pay, time = state
        return (pay, time + 1), Outcome(pay[None], pay, success=time == 0)


class PayingOnHost(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 9, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.pay, self.time = options.get("pay", 1.0), 0
        return np.float32([self.pay]), {}

    def step(self, action):
        self.time += 1
        ended = self.time == LENGTH
        return np.float32([self.pay]), self.pay, False, ended, {"success": self.time == 1}


def train(task, run_dir="run", total_steps=56, **more):
    system = {"rollout_length": 4, "minibatches": 1, "epochs": 1}
    settings = {"num_envs": ENVS, "system": system, "log.every_steps": 8, "anneal_steps": 56}
    settings |= {"network.torso": [4], "network.critic_head": [], "eval.episodes": 2}
    settings |= {"env.schedule.pay": SCHEDULE, "env.success": "any"}
    settings |= ({"actors.workers": 0} if task is PayingOnHost else {}) | more
    settings |= {"env.name": f"python/{__name__}:{task.__name__}", "total_steps": total_steps}
    return lines(support.train(PPO, nest_keys(settings | {"run_dir": run_dir})))


@pytest.mark.parametrize("task", [Paying, pytest.param(PayingOnHost, marks=pytest.mark.slow)])
def test_a_schedule_follows_the_runs_step_through_a_resume(task, capsys):
    *training, evaluation = train(task)
    ends = np.arange(1, 10) * LENGTH * ENVS
    returns = LENGTH * np.interp(ends - LENGTH * ENVS, *np.transpose(SCHEDULE))
    for line in training:
        ended = (line["step"] - 8 < ends) & (ends <= line["step"])
        assert line["train/return"] == pytest.approx(returns[ended].mean(), 1e-5)
        assert line["schedule/pay"] == np.interp(line["step"], *np.transpose(SCHEDULE))
        assert line["train/success_rate"] == 1
    assert (evaluation["eval/return"], evaluation["eval/success_rate"]) == (5 * LENGTH, 1)

    train(task, "resumed", total_steps=32)  # Within an episode.
    train(task, "resumed")
    support.assert_same_bits(saved_state("resumed"), saved_state("run"))
    assert [x for x in untimed_lines("resumed") if "train/return" in x] == untimed_lines("run")[:-1]

    other = support.scores(
        capsys, "run", f"allow={__name__}", "env.schedule.pay=2", "env.success=last"
    )
    assert (other["mean_return"], other["success_rate"]) == (2 * LENGTH, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "more"), [(Paying, {"num_seeds": 2}), (PayingOnHost, {"actors.workers": 2})]
)
def test_a_schedule_reaches_members_and_workers_and_gives_way_in_evaluations(task, more):
    train(task, **more, **{"eval.env_kwargs.pay": 7})
    assert lines("run")[-1]["eval/return"] == 7 * LENGTH
    assert [x["train/return"] for x in lines("run") if "train/return" in x][-1] == 5 * LENGTH


def test_a_schedule_that_makes_no_difference_is_doubted():
    def warnings(name):
        env = {"name": "python/tests.test_curricula:PayingOnHost", "schedule": {name: SCHEDULE}}
        overrides = {"env": env, "actors": {"workers": 0}}
        return "".join(support.built(catalogue.find_system("ppo"), overrides).warnings)

    assert "env.schedule made no difference" in warnings("wage")
    assert "env.schedule" not in warnings("pay")


def test_gymnax_keeps_the_parameters_that_an_episode_began_with():
    def fall(task):
        return task.step(state, jnp.zeros(1), KEY)[1].observation.agent_view

    scheduled = catalogue.make_task(
        EnvConfig("gymnax/pendulum", schedule={"g": [[0, 2], [10, 12]]})
    )
    state, _ = scheduled.at(5.0).reset(KEY)
    np.testing.assert_allclose(fall(scheduled), fall(support.simulator("gymnax/pendulum", g=7.0)))
    assert scheduled.reset(KEY)[0]["options"] == {"g": 12}


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("gymnax/pendulum", {"schedule": {"gravity": 1}}, "unknown key under env.schedule"),
        ("gymnax/pendulum", {"schedule": {"g": [1, 2]}}, r"must be \[\[STEP,VALUE\]"),
        ("gymnax/pendulum", {"schedule": {"g": []}}, r"must be \[\[STEP,VALUE\]"),
        ("gymnax/pendulum", {"schedule": {"g": [[0, "x"]]}}, "finite numbers"),
        ("gymnax/pendulum", {"schedule": {"g": [[5, 1], [5, 2]]}}, "above the one before"),
        ("gymnax/pendulum", {"schedule": {"g": [[x, 1] for x in range(1001)]}}, "at most 1,000"),
        ("probe/counter", {"schedule": {"g": 1}}, "env.schedule cannot apply"),
        ("python/examples.jax_task:Homing", {"schedule": {"g": 1}}, r"reset\(self, key, options"),
        ("gymnax/pendulum", {"randomise": "True"}, "comes with no randomiser"),
        ("gymnax/pendulum", {"randomise": "yes"}, "true, false or MODULE:FUNCTION"),
        ("gymnax/pendulum", {"randomise": f"{__name__}:without_axes"}, "must return the batched"),
        ("gymnasium/CartPole-v1", {"randomise": "true"}, "in its own reset"),
    ],
)
def test_mistakes_are_refused(name, settings, words):
    with pytest.raises(UsageError, match=words):
        catalogue.make_task(EnvConfig(name, **settings))


def without_axes(params, keys):
    return params


def any_gravity(params, keys):
    g = jax.vmap(lambda key: jax.random.uniform(key, minval=5, maxval=15))(keys)
    return params.replace(g=g), jax.tree.map(lambda _: None, params).replace(g=0)


def any_brax_gravity(model, keys):
    gravity = jax.vmap(lambda key: model.gravity * jax.random.uniform(key, minval=0.5))(keys)
    axes = jax.tree.map(lambda _: None, model).tree_replace({"gravity": 0})
    return model.tree_replace({"gravity": gravity}), axes


def any_mjx_mass(model, keys):
    mass = jax.vmap(lambda key: model.body_mass * jax.random.uniform(key, minval=0.5))(keys)
    axes = jax.tree.map(lambda _: None, model).tree_replace({"body_mass": 0})
    return model.tree_replace({"body_mass": mass}), axes


@pytest.mark.parametrize(
    ("name", "randomiser"),
    [
        ("gymnax/pendulum", any_gravity),
        pytest.param("brax/inverted_pendulum", any_brax_gravity, marks=pytest.mark.slow),
        pytest.param("playground/CartpoleBalance", any_mjx_mass, marks=pytest.mark.slow),
    ],
)
def test_each_episode_has_its_own_physics(name, randomiser):
    task = catalogue.make_task(EnvConfig(name, randomise=f"{__name__}:{randomiser.__name__}"))
    states, _ = jax.jit(jax.vmap(task.reset))(jax.random.split(KEY))
    alike = jax.tree.map(lambda x: x[jnp.array([0, 0, 0])], states)
    alike["model"] = jax.tree.map(lambda x: x[jnp.array([0, 1, 0])], states["model"])
    step = jax.jit(jax.vmap(task.step, (0, None, None)))
    after, timestep = step(alike, dummy_action(task.spec.actions) + 0.5, KEY)
    first, other, again = timestep.observation.agent_view
    assert (first != other).any()
    np.testing.assert_allclose(first, again, rtol=1e-6)
    support.assert_same_bits(after["model"], alike["model"])
    assert not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(task.env.model))


def test_playgrounds_own_randomiser_is_found(monkeypatch):
    from mujoco_playground import registry

    monkeypatch.setattr(registry, "get_domain_randomizer", {"CartpoleBalance": any_mjx_mass}.get)
    monkeypatch.setattr(catalogue, "_trace_a_step", lambda task: None)
    task = catalogue.make_task(EnvConfig("playground/CartpoleBalance", randomise="true"))
    assert task.randomiser is any_mjx_mass


@pytest.mark.slow
def test_a_randomised_run_resumes_exactly_and_names_its_code(capsys):
    words = [*support.TINY, "env=gymnax/pendulum", "network.critic_head=[8]", "anneal_steps=320"]
    words += [f"env.randomise={__name__}:any_gravity", "env.kwargs.max_steps_in_episode=7"]
    assert support.mpo_run(*words, "run_dir=run") == 0
    assert support.mpo_run(*words, "run_dir=resumed", "total_steps=128") == 0
    assert support.mpo_run("run_dir=resumed", "total_steps=320") == 2
    assert support.mpo_run("run_dir=resumed", "total_steps=320", f"allow={__name__}") == 0
    support.assert_same_bits(saved_state("resumed"), saved_state("run"))
    assert len(set(saved_state("run")["env_state"]["env_state"]["model"]["g"])) == 4
    assert support.tool_command("evaluate", "run") == 2
    drawn = support.scores(capsys, "run", f"allow={__name__}")["mean_return"]
    assert drawn == lines("run")[-1]["eval/return"]
    assert drawn != support.scores(capsys, "run", "env.randomise=false")["mean_return"]
