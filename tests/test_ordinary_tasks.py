"""Tasks as people write them are learnt, played, exported and recorded."""

import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest

import stoix_like
from stoix_like import Box, Discrete, EnvSpec, Numbers, Outcome
from stoix_like.config import catalogue
from stoix_like.core import spaces
from stoix_like.core.encoding import dummy_observation
from stoix_like.runtime.check import reading
from tests import cue_tasks
from tests.support import (
    KEY,
    assert_same_bits,
    built,
    lines,
    on_devices,
    random_params,
    saved_state,
    scores,
    simulator,
    small,
    tool_command,
    train,
)

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
FORMS = ("method", "plural", "observation", "tianshou", "tuple", "row", "nested")


def settings(name, **others):
    name, _, form = name.partition(" ")
    env = {"name": f"python/tests.cue_tasks:{name}", "kwargs": {"form": form} if form else {}}
    usual = {"env": env | others.pop("env", {}), "actors": {"workers": 0}, "run_dir": "run"}
    return usual | {"total_steps": 12_288, "eval": {"every_steps": 0}} | others


def trained(system, name, /, **others):
    return train(catalogue.find_system(system), settings(name, **others))


def score_of(act, env):
    total = 0
    for seed in range(8):
        (observation, _), ended = env.reset(seed=seed), False
        while not ended:
            observation, reward, ended, _, _ = env.step(act(observation))
            total += reward / 8
    return total


def exported(run, space):
    assert tool_command("export", run, "out=policy.onnx") == 0
    session = onnxruntime.InferenceSession("policy.onnx")

    def act(observation):
        paths = {x.name: x.name.split(".")[1:] for x in session.get_inputs()}
        inputs = {name: spaces.pick(observation, path)[None] for name, path in paths.items()}
        return spaces.map_parts(
            lambda path, _: session.run([spaces.part_name(path, "action")], inputs)[0][0], space
        )

    return act, [x.name for x in session.get_inputs()]


NAMES = [
    "Switches",
    "Ranged",
    "Clipped",
    "Hybrid",
    "HybridTuple",
    "Panel",
    "Mission",
    "PriceWindow",
    "Lidar",
]


@pytest.mark.parametrize(
    ("system", "name"),
    [
        ("ppo", "Hybrid"),
        *(slow("ppo", name) for name in NAMES if name != "Hybrid"),
        *(
            slow(system, name)
            for system in ("vmpo", "mpo")
            for name in ("Switches", "Ranged", "Hybrid")
        ),
    ],
)
def test_it_is_learnt_and_plays_as_well_from_python_and_from_onnx(system, name):
    run = trained(system, name)
    assert lines(run)[-1]["eval/return"] > 7
    env = getattr(cue_tasks, name)()
    assert score_of(stoix_like.load_policy(run), env) > 7
    act, _ = exported(run, simulator(f"python/tests.cue_tasks:{name}").spec.actions)
    assert score_of(act, env) > 7


@pytest.mark.parametrize(
    ("system", "name"),
    [
        slow("mpo", "Forbidding nested"),
        *(slow("ppo", f"Forbidding {form}") for form in ("observation", "tuple")),
        slow("vmpo", "MaskBehindWrappers"),
        *(slow("ppo", name) for name in ("Switches", "HybridTuple", "Panel", "Mission", "Lidar")),
    ],
)
def test_no_forbidden_action_is_played_and_a_recording_is_learnt_from(system, name):
    """The tasks themselves assert that every action is legal and in their space."""
    run = trained(system, name, total_steps=4096)
    assert lines(run)[-1]["eval/return"] > 6
    assert (
        tool_command("record", run, "dataset=cue-v0", "episodes=40", "allow=tests.cue_tasks") == 0
    )
    dataset = {"name": "cue-v0", "offline": True}
    offline = trained("mpo", name, dataset=dataset, total_steps=256, run_dir="offline")
    assert lines(offline)[-1]["eval/return"] > 6


@pytest.mark.parametrize("name", [*(f"Forbidding {x}" for x in FORMS), "MaskBehindWrappers"])
def test_a_mask_reaches_the_network_in_every_form(name):
    from stoix_like.runtime.sebulba.episodes import HostEpisodes, dummy_batch
    from stoix_like.runtime.sebulba.pool import Pool

    task = built(catalogue.find_system("ppo"), settings(name), jax.devices()[:1]).task
    episodes = HostEpisodes(Pool(task, 0, 60).call, task.spec, dummy_batch(task.spec, None, 8))
    episodes.begin(np.arange(8), range(8))
    cues = np.array([cue_tasks.Cue().reset(seed=seed)[0] for seed in range(8)])
    np.testing.assert_array_equal(episodes.obs.action_mask[:, :3], np.roll(cues, 1, 1) == 0)
    assert task.spec.masked and episodes.obs.action_mask[:, 3:].all()


def test_text_clipping_and_float_images_are_read_as_they_are_meant():
    def experiment(name):
        return built(catalogue.find_system("ppo"), settings(name), jax.devices()[:1])

    assert (
        "Text is left out of the observation: observation.mission." in experiment("Mission").notices
    )
    assert experiment("Clipped").task.spec.actions.high.tolist() == [2]
    params = experiment("PriceWindow").runtime.abstract_state.params
    assert params.observation_stats.mean.shape == (16, 16, 2)
    assert "Conv" in str(jax.tree.structure(params.ac_params))


@pytest.mark.parametrize("network", [{"shared": True}, {"shared": False}, {"memory": "gru"}])
def test_only_the_critic_depends_on_what_only_it_may_see(network):
    observations = {
        "state": Numbers((2,)),
        "privileged_state": {"x": Numbers((3,)), "n": Discrete(2)},
    }
    spec = reading.for_new_run(EnvSpec("a", "b", observations, Discrete(3)), None, True)
    system = small("ppo", spec, network=network)
    params, obs = (
        random_params(system, np.random.default_rng(0)),
        dummy_observation(spec, system.blank_memory()),
    )
    forward = jax.jit(lambda **x: system.forward(params, params.ac_params, obs._replace(**x)))
    policy, value = forward()
    hidden = [{"agent_view": np.float32([1, 1, 1, 0, 0])}, {"categories": np.int32([1])}]
    for other, other_value in (forward(**x) for x in hidden):
        np.testing.assert_allclose(other.log_probs, policy.log_probs, atol=1e-6)
        assert other_value != value
    assert (forward(agent_view=np.float32([0, 0, 0, 1, 1]))[0].log_probs != policy.log_probs).any()


def test_a_policy_with_a_privileged_critic_can_be_deployed(capsys):
    run = trained("ppo", "Privileged", total_steps=4096)
    assert "Only the critic sees privileged_state" in capsys.readouterr().out
    assert lines(run)[-1]["eval/return"] < 4
    assert exported(run, Discrete(3))[1] == ["observation.state"]
    assert tool_command("export", run, "out=policy") == 0
    assert json.loads(Path("policy/assets/norm_stats.json").read_text())["parts"] == [
        "observation.state"
    ]
    whole, _ = cue_tasks.Privileged().reset(seed=0)
    policy = stoix_like.load_policy("policy")
    assert policy(whole, 1) == policy({"state": whole["state"]}, 1)
    assert (
        scores(capsys, "policy", "allow=tests.cue_tasks")["mean_return"]
        == lines(run)[-1]["eval/return"]
    )


@pytest.mark.slow
def test_the_policy_sees_everything_if_it_is_asked_to():
    run = trained("ppo", "Privileged", env={"critic_only": []})
    assert lines(run)[-1]["eval/return"] == 8


@pytest.mark.parametrize("workers", [0, slow(1)])
def test_one_licence_gives_the_run_that_many_would(workers, capsys):
    sizes = {"num_envs": 1, "total_steps": 192, "eval": {"every_steps": 64, "episodes": 3}}
    sizes |= {"system": {"rollout_length": 12}, "actors": {"workers": workers}}
    limited = trained("ppo", "OneLicence", env={"max_instances": 1}, **sizes)
    free = trained("ppo", "Cue", run_dir="free", **sizes)
    assert_same_bits(saved_state(limited), saved_state(free))
    returns = [[x.get("eval/return") for x in lines(run)] for run in (limited, free)]
    assert returns[0] == returns[1]
    assert scores(capsys, limited, "allow=tests.cue_tasks")["mean_return"] == returns[0][-1]


class Dial:
    """A JAX task with hybrid actions, whose physics blows up on one step in twenty."""

    actions = {"which": Discrete(3), "amount": Box(np.float32([0]), np.float32([np.inf]))}  # noqa: RUF012
    spec = EnvSpec("mine", "dial", Discrete(3), actions, time_limit=8)

    def reset(self, key):
        cue = jax.random.randint(key, (), 0, 3)
        return cue, Outcome(cue)

    def step(self, cue, action, key):
        reward = (action["which"] == cue) - jnp.minimum(jnp.abs(action["amount"][0] - 2), 4) / 4
        (after, _), broken = self.reset(key), jax.random.bernoulli(jax.random.fold_in(key, 1), 0.05)
        return after, Outcome(after, jnp.where(broken, jnp.nan, reward), broken)


@pytest.mark.parametrize("system", ["ppo", slow("mpo"), slow("vmpo"), slow("spo")])
def test_hybrid_actions_are_learnt_in_jax_and_unstable_episodes_are_counted(system):
    given = {
        "env": "python/tests.test_ordinary_tasks:Dial",
        "total_steps": 12_288,
        "run_dir": "run",
    }
    *_, training, evaluation = lines(
        train(catalogue.find_system(system), given | {"eval": {"every_steps": 0}})
    )
    assert evaluation["eval/return"] > 0.8 * evaluation["eval/length"] - 0.4
    assert training["train/unstable_episodes"] == pytest.approx(0.05 * 12_288, rel=0.2)
    assert system == "ppo" or {"kl/policy", "kl/mean", "kl/scale"} <= set(training)


@pytest.mark.slow
def test_a_host_task_that_ends_its_nan_episodes_goes_on():
    *_, training, evaluation = lines(trained("ppo", "Brittle"))
    assert training["train/unstable_episodes"] == pytest.approx(0.05 * 12_288, rel=0.2)
    assert evaluation["eval/return"] > evaluation["eval/length"] - 0.6


def test_an_infinite_reading_leaves_the_statistics_of_the_finite_ones():
    system = small("ppo", EnvSpec("a", "b", Numbers((2,)), Discrete(2)))
    params, view = (
        system.init(KEY).params,
        np.float32([[999, np.inf], [1001, np.inf], [np.inf, np.inf]]),
    )
    obs = dummy_observation(system.spec)._replace(agent_view=view)
    stats = on_devices(params.with_observations)(obs).observation_stats
    np.testing.assert_allclose([stats.mean, stats.variance], [[1000, 0], [2 / 3, 0]], rtol=1e-5)


@pytest.mark.slow
def test_mpo_does_not_collapse_on_a_reward_that_comes_late():
    run = trained("mpo", "LateReward", log={"every_steps": 2048})
    assert lines(run)[-2]["train/return"] > 7.3
