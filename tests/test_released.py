"""Programs written against release 0.1.0 keep working. data/released/ is as it was released."""

import importlib.util
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import flax.linen as nn
import jax
import pytest

import stoix_like
from stoix_like import NetworkConfig
from stoix_like.config.schema import EvalConfig
from stoix_like.core.recordings import Lesson, SequenceSpec
from stoix_like.core.settings import settings_with
from systems.mpo import MPO, MPOConfig
from systems.spo import SPO, SPOConfig
from tests import surface
from tests.support import (
    AS_A_USER,
    KEY,
    ROOT,
    built,
    finish,
    launch,
    lines,
    observation,
    run_status,
    saved_paths,
    scores,
    simulator,
    small_mpo,
)

RELEASED = ROOT / "tests/data/released"


def released(example):
    spec = importlib.util.spec_from_file_location(example, RELEASED / f"{example}.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def test_every_released_promise_stands_and_signatures_gain_only_optional_arguments():
    offered = list(surface.surface())
    for promise in set((RELEASED / "surface.txt").read_text().splitlines()) - set(offered):
        assert promise.endswith(")"), promise
        named, rest = re.fullmatch(r"(.*?)((?:, \*\*\w+)?\))", promise).groups()
        longer = re.escape(named) + r"(, (\w+=[^,]+|\*|\*\*\w+))+" + re.escape(rest)
        assert any(re.fullmatch(longer, line) for line in offered), promise


@pytest.mark.parametrize(
    ("example", "name", "metric"),
    [("changed_loss", "SoftMPO", "loss/bonus"), ("new_algorithm", "A2C", "loss/critic")],
)
def test_a_released_example_system_traces_with_its_own_metric(example, name, metric):
    system = getattr(released(example), name)
    runtime = built(system, {"env": "probe/detour"}, jax.devices()[:1]).runtime
    assert metric in runtime.trace_advance().out_info[1].names


@pytest.mark.parametrize(
    ("example", "name"), [("jax_task", "Homing"), ("gymnasium_task", "Thermostat")]
)
def test_a_released_example_task_is_accepted(example, name, monkeypatch):
    monkeypatch.syspath_prepend(RELEASED)
    spec = simulator(f"python/{example}:{name}").spec
    assert spec.observations.shape == ((2,) if name == "Homing" else (1,))


@pytest.mark.slow
@pytest.mark.parametrize("example", ["changed_loss", "new_algorithm", "jax_task", "gymnasium_task"])
def test_a_released_example_runs_unchanged(example):
    words = [] if example.endswith("task") else ["env=gymnax/cartpole", "total_steps=4096"]
    status, out, err = finish(launch(RELEASED / f"{example}.py", *words, env=AS_A_USER))
    assert (status, "Finished at step" in out) == (0, True), err


def test_a_frozen_class_that_gained_a_dictionary_can_still_be_a_static_argument():
    assert len({EvalConfig(), EvalConfig(), EvalConfig(env_kwargs={"size": 3})}) == 2


def test_lesson_and_study_can_be_overridden_and_called_under_their_released_names():
    class Studious(MPO):
        def lesson(self, fraction):
            usual = super().lesson(fraction)
            return Lesson(usual.updates, 2 * usual.windows, usual.length, lead=usual.lead)

        def study(self, agent, recorded, key, progress):
            agent, metrics = super().study(agent, recorded, key, progress)
            return agent, {**metrics, "studied": 1.0}

    class Sibling(MPO):
        pass

    class Later(Sibling, Studious):
        pass

    plain = small_mpo(simulator("probe/detour").spec)
    system = Later(plain.config, plain.network.config, plain.spec, plain.num_envs)
    assert SequenceSpec(*system.sequence_spec(0.5)) == plain.sequence_spec(1.0)

    def learn(key):
        return system.learn(system.init(key), None, key, 0.0)[1]

    assert {"studied", "loss/critic"} < set(
        jax.eval_shape(jax.vmap(learn, axis_name="data"), KEY[None])
    )


def test_a_study_of_ones_own_may_call_spos_learn():
    class Mine(SPO):
        def study(self, agent, recorded, key, progress):
            return self.learn(agent, None, key, progress)

    system = Mine(SPOConfig(), NetworkConfig(), simulator("probe/detour").spec, 4)
    study = jax.vmap(lambda key: system.study(system.init(key), None, key, 0.0), axis_name="data")
    assert "loss/policy" in jax.eval_shape(study, KEY[None])[1]


def test_an_actor_critic_may_put_a_plain_flax_module_in_the_networks_place():
    class Plain(nn.Module):
        @nn.compact
        def __call__(self, obs):
            return None, nn.Dense(3)(obs.agent_view)

        def initial_weights(self, key):
            return self.init(key, observation(spec, 0.0))

    spec, base = simulator("probe/detour").spec, released("new_algorithm").A2C
    system = base(base.Config(), NetworkConfig(), spec, 4)
    system.network = Plain()

    def value(key):
        params = system.init(key).params
        return system.forward(params, params.ac_params, observation(spec, 1.0))[1]

    assert jax.eval_shape(value, KEY).shape == (3,)


def test_a_subclass_may_have_settings_that_another_system_has_too():
    @dataclass(frozen=True)
    class Mine(SPOConfig):
        burn_in: int = 3
        target_period: int = 5

    def program(config):
        system = SPO(config, NetworkConfig(), simulator("probe/detour").spec, 4)
        learn = jax.vmap(
            lambda key: system.learn(system.init(key), None, key, 0.0), axis_name="data"
        )
        return jax.jit(learn).lower(KEY[None]).as_text()

    assert program(Mine()) == program(SPOConfig())


def test_a_setting_that_a_subclass_declares_again_keeps_its_meaning():
    @dataclass(frozen=True)
    class Mine(MPOConfig):
        normalise_values: bool = stoix_like.setting(False, "Mine.")
        num_atoms: int = 11
        entropy_weight: float = 0.5

    assert settings_with(Mine(), "defines_critic") == settings_with(
        MPOConfig(), "defines_critic"
    ) | {
        "normalise_values": False,
        "num_atoms": 11,
    }


@pytest.mark.parametrize(
    "name", ["privileged", pytest.param("float_image", marks=pytest.mark.slow)]
)
def test_a_released_run_keeps_its_reading_of_the_task(name, capsys):
    """One has a policy that sees `privileged_state`, and the other an unstandardised image."""
    run = shutil.copytree(RELEASED / name, Path(name))
    allow = "allow=tests.cue_tasks"
    assert scores(capsys, run, allow)["mean_return"] == lines(run)[-1]["eval/return"]
    assert run_status("ppo", f"run_dir={run}", allow, "total_steps=2176") == 0
    assert set(saved_paths(run)) == set(saved_paths(RELEASED / name))
