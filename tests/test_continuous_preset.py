"""MPO's one preset for continuous tasks: whom it applies to, and all that it must work with."""

import dataclasses

import flax.linen as nn
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import stoix_like
from stoix_like.cli.arguments import parse_options
from stoix_like.config import catalogue, layers
from stoix_like.core.errors import UsageError
from stoix_like.experiment.callbacks.console import overview
from stoix_like.networks.layers import UNIT_KERNEL
from stoix_like.storage import trees
from systems.mpo import MPO
from tests import support, tasks
from tests.support import FIXTURES, TINY_CONTINUOUS, assert_same_bits, saved_state, tool_command

OWN = ["env=python/tests.tasks:Detour", "env.kwargs.continuous=true", "actors.workers=0"]
REACHER = ["env=gymnax/reacher", *TINY_CONTINUOUS]


def settings(*words):
    return layers.resolve_settings(MPO, parse_options(words))


def train(*words, devices=1):
    return support.train(MPO, parse_options(words), devices)


def assert_finite(run):
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(saved_state(run)["params"]))
    assert saved_state(run)["opt_states"]["ac_opt_state"][1][0]["adam"]["count"].min() > 0


@pytest.mark.parametrize(
    "words",
    [["env=brax/ant"], ["env=playground/CheetahRun"], ["env=gymnasium/Hopper-v5"], OWN],
    ids=lambda words: words[0],
)
def test_every_continuous_task_gets_the_same_settings(words):
    ours, reference = settings(*words), settings("env=dmc/cheetah-run")
    expected = dataclasses.replace(reference.system, gamma=0.995 if words == OWN else 0.99)
    assert (ours.system, ours.network) == (expected, reference.network)
    assert ours.network.q_heads == 2


@pytest.mark.parametrize(
    ("word", "shown"),
    [("seed=0", "policy 8, critic 8;"), ("network.torso=[4,4]", "two torsos 4 x 4;")],
)
def test_the_set_up_shows_the_heads_of_a_network_without_a_torso(word, shown):
    experiment = support.built(MPO, parse_options([*REACHER, word]), support.first_devices(1))
    assert overview(experiment)["network"].startswith(shown)


def test_the_kl_budget_of_the_mean_is_looser_for_many_actions():
    budgets = [settings(f"env=gymnasium/{x}-v5").system.epsilon_mean for x in ("Ant", "Humanoid")]
    assert budgets == [0.005, 0.02]


@pytest.mark.parametrize(
    "env", ["gymnasium/Pendulum-v1", "gymnax/mountaincarcontinuous", "python/tests.tasks:Detour"]
)
def test_classic_and_discrete_tasks_keep_the_shared_torso_and_have_no_large_preset(env):
    assert settings(f"env={env}").network.shared
    with pytest.raises(UsageError, match="no preset=large"):
        settings(f"env={env}", "preset=large")


@pytest.mark.parametrize(
    ("limit", "horizons"),
    [(1000, [100, 150, 200, 200]), (10**6, [100, 150, 200, 200]), (50, [100] * 4)],
)
def test_the_horizon_grows_with_the_schedule_and_never_shrinks(limit, horizons):
    task = support.simulator("gymnax/pendulum")
    spec = dataclasses.replace(task.spec, time_limit=limit)
    system = support.small_mpo(spec, gamma=0.99, anneal_gamma=True)
    runtime = support.Trainer(system, task).runtime
    iterations = runtime.hyperparams.schedule * np.array([0, 0.5, 1, 2])
    gammas = [runtime._floats_at(runtime.hyperparams, x)["gamma"] for x in iterations]
    assert_allclose(1 / (1 - np.array(gammas)), horizons, rtol=1e-3)


def test_the_large_preset_has_the_same_parts_and_larger_sizes():
    usual, large = (settings("env=dmc/dog-run", f"preset={x}") for x in ("cpu", "large"))
    assert large.total_steps > usual.total_steps
    assert large.network.critic_head > usual.network.critic_head
    assert large.system.returns == usual.system.returns == "trace"


@pytest.mark.parametrize("form", ["large", "quick"])
def test_on_an_accelerator_a_form_keeps_its_sizes_and_gets_the_devices_settings(form):
    words = ["env=dmc/dog-run", f"preset={form}"]
    on_cpu, on_gpu = settings(*words), settings(*words, "compile_for=h100")
    assert (on_gpu.system, on_gpu.num_envs) == (on_cpu.system, on_cpu.num_envs)
    assert (on_gpu.overlap_kernels, on_gpu.actors.on_cpu) == (True, True)
    assert (on_cpu.overlap_kernels, on_cpu.actors.on_cpu) == (False, False)


def test_the_classic_tasks_accelerator_sizes_stay_out_of_the_preset():
    usual, accelerated = (settings(REACHER[0], f"preset={x}") for x in ("cpu", "accelerator"))
    assert accelerated.system == usual.system


def test_discounts_in_a_grid_stay_as_given():
    assert settings("env=dmc/dog-run").system.anneal_gamma
    assert not settings("env=dmc/dog-run", "grid.system.gamma=[0.9,0.99]").system.anneal_gamma


def test_the_quick_preset_takes_fewer_gradient_steps_for_each_step_of_the_task():
    usual, quick = (settings("env=dmc/dog-run", f"preset={x}") for x in ("cpu", "quick"))
    assert (quick.network, quick.system.updates) == (usual.network, usual.system.updates)
    assert quick.num_envs == 8 * usual.num_envs
    with pytest.raises(UsageError, match="no preset=quick"):
        settings("env=gymnax/cartpole", "preset=quick")


def test_exploration_that_is_asked_for_does_not_depend_on_the_rewards():
    given = settings("env=dmc/dog-run", "system.noise_hold=8", "system.entropy_floor=0").system
    assert (given.hold_below, given.sparse_entropy) == (None, None)


def test_a_task_that_the_preset_had_to_see_is_not_made_again(monkeypatch):
    made, make = [], catalogue.make_task
    monkeypatch.setattr(catalogue, "make_task", lambda env: made.append(env) or make(env))
    support.built(MPO, parse_options(OWN), jax.devices()[:1])
    assert len(made) == 1


def test_the_gradient_form_is_refused_for_discrete_actions():
    with pytest.raises(UsageError, match="needs continuous actions"):
        support.built(MPO, parse_options(["env=probe/detour", "system.e_step_form=gradient"]))


class Torso(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.tanh(nn.Dense(4)(x))


OLD_KEYS = [
    "system.returns=retrace",
    "system.critic=scalar",
    "system.critic=two_hot",
    "system.normalise_values=false",
    "system.normalise_observations=false",
    "network=shared",
    "network=lstm",
    "network.torso=[4]",
    "network.compute_dtype=bfloat16",
    f"network.module={__name__}:Torso",
]


@pytest.mark.parametrize("word", OLD_KEYS)
def test_the_preset_gives_way_to_what_could_be_typed_before(word):
    config = settings("env=brax/hopper", word)
    assert config.system.critic != "categorical" or config.system.returns != "retrace"
    assert config.system.critic == "scalar" or config.system.normalise_values
    assert config.network.torso or not config.network.shared


@pytest.mark.slow
@pytest.mark.parametrize("word", OLD_KEYS)
def test_each_of_those_keys_trains(word):
    assert_finite(train(*REACHER, word))


def test_it_finds_the_best_policy_and_its_values_in_any_units_and_exports():
    units = ["env.kwargs.reward_scale=1e4", "env.kwargs.observation_shift=300"]
    sizes = ["network.action_head=[16]", "network.critic_head=[16,16]", "system.batch_size=32"]
    budget = ["system.warmup_steps=256", "system.updates=16", "total_steps=3200"]
    run = train(
        *OWN,
        *units,
        *sizes,
        *budget,
        "system.gamma=0.9",
        "system.entropy_floor=-0.5",
        "run_dir=run",
    )
    *_, training, evaluation = support.lines(run)
    assert evaluation["eval/return"] == 2e4
    assert training["critic/target"] == pytest.approx(1.8e4, rel=0.1)
    assert training["policy/entropy"] == pytest.approx(training["policy/entropy_floor"], abs=0.25)

    weights = trees.by_path(saved_state(run)["params"]["ac_params"])
    kernels = [x for path, x in weights.items() if path.endswith(UNIT_KERNEL)]
    assert_allclose([np.linalg.norm(x, axis=0) for x in kernels], np.ones((5, 16)), rtol=1e-5)

    import onnxruntime

    assert tool_command("export", run, "out=export", "format=onnx") == 0
    model, view = onnxruntime.InferenceSession("export/policy.onnx"), np.float32([[300], [301]])
    exported, *_ = model.run(None, {model.get_inputs()[0].name: view})
    assert_allclose(exported, [stoix_like.load_policy(run)(x) for x in view], atol=1e-4)
    assert (exported < 5).all()


@pytest.mark.slow
def test_a_population_with_memory_resumes_exactly_on_several_devices():
    words = [*REACHER, "network=gru", "network.memory_size=4", "system.noise_hold=4"]
    words += ["grid.system.trace_power=[0.1,1,3]", "anneal_steps=192", "system.warmup_steps=64"]
    whole = train(*words, "run_dir=whole", devices=2)
    train(*words, "run_dir=parts", "total_steps=128", devices=2)
    assert_same_bits(saved_state(train(*words, "run_dir=parts", devices=2)), saved_state(whole))
    assert_finite(whole)


@pytest.mark.slow
@pytest.mark.parametrize("offline", [False, True])
def test_the_reward_scale_makes_room_for_a_datasets_returns(offline):
    from tests.test_datasets import collect

    collect("rich-v0", tasks.Detour(True, 100.0), lambda: np.float32([3.5]), 4)
    run = train(*OWN, *TINY_CONTINUOUS, "dataset=rich-v0", f"dataset.offline={offline}")
    assert saved_state(run)["params"]["value_stats"]["largest"] == 200
    assert_finite(run)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["old run", "new run", "new export"])
def test_it_starts_from_a_trained_policy(source):
    words = ["env=python/gymnasium.envs.classic_control:PendulumEnv", "actors.workers=0"]
    path = FIXTURES / "mpo" if source == "old run" else train(*words, *TINY_CONTINUOUS)
    if source == "new export":
        assert tool_command("export", path, "out=export") == 0
        path = "export"
    sizes = [word for word in TINY_CONTINUOUS if not word.startswith("network")]
    assert_finite(train(*words, *sizes, f"init_from={path}"))
