"""Recurrent networks: what they can learn, what they forget, and how they are used afterwards."""

import json

import jax
import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from stoix_like import UsageError, load_policy
from stoix_like.config.catalogue import find_system
from tests import support
from tests.support import (
    FIXTURES,
    assert_same_bits,
    command,
    lines,
    mpo_run,
    saved_state,
    tool_command,
)

slow = pytest.mark.slow


def recalling(name, network, /, **more):
    overrides = {"env": "probe/recall", "network": {"name": network}, "run_dir": "run"}
    overrides |= {"total_steps": 60_000, "eval": {"episodes": 200, "every_steps": 2048}, **more}
    support.train(find_system(name), overrides)
    return [line["eval/success_rate"] for line in lines("run") if "eval/return" in line]


@pytest.mark.parametrize(
    ("name", "network"),
    [
        ("ppo", "lstm"),
        *[pytest.param(*x, marks=slow) for x in [("mpo", "gru"), ("mpo", "lstm"), ("ppo", "gru")]],
        *[pytest.param("vmpo", network, marks=slow) for network in ("gru", "lstm")],
    ],
)
def test_a_cue_is_remembered(name, network):
    assert recalling(name, network, stop_at_return=1)[-1] == 1
    assert_acts_on_the_cue()


@pytest.mark.slow
def test_a_small_recurrent_mpo_remembers_it_too():
    network = {"name": "gru", "memory_size": 16, "torso": [16], "critic_head": [16]}
    system = {"batch_size": 32, "updates": 8, "warmup_steps": 512, "learning_rate": 3e-3}
    more = {"network": network, "system": system, "stop_at_return": 1, "total_steps": 8192}
    assert recalling("mpo", "gru", **more)[-1] == 1
    assert_acts_on_the_cue()


def assert_acts_on_the_cue():
    policy, cues = load_policy("run"), np.float32([[1], [-1], [1], [-1]])
    policy(-cues)
    policy.reset([True, True, True, True])
    for view in [cues, *[0 * cues] * 5]:
        actions = policy(view)
    assert_array_equal(actions, [1, 0, 1, 0])


@slow
@pytest.mark.parametrize("name", ["mpo", "ppo"])
def test_without_memory_it_is_a_guess(name):
    assert max(recalling(name, "shared")) < 0.65


@pytest.mark.parametrize(
    "task", [pytest.param("probe/recall", marks=slow), "gymnasium/tests.tasks:Walk"]
)
def test_memory_is_stored_reset_with_its_episode_and_resumed(task):
    words = [*support.TINY, f"env={task}", "network=gru", "network.memory_size=4"]
    words += ["system.burn_in=2", "system.sequence_length=3", "anneal_steps=320"]
    words += ["actors.workers=0"] * task.startswith("gymnasium")
    assert mpo_run(*words, "run_dir=whole") == 0
    stored = saved_state("whole")["buffer_state"]["experience"]["obs"]
    (memory,) = jax.tree.leaves(stored["memory"])
    assert_array_equal(memory.any(-1), stored["step_count"] > 0)

    assert mpo_run(*words, "run_dir=parts", "total_steps=128") == 0
    assert mpo_run(*words, "run_dir=parts") == 0
    assert_same_bits(saved_state("parts"), saved_state("whole"))


def test_a_loaded_policy_and_its_onnx_model_carry_the_same_memory():
    views = np.float32(json.loads((FIXTURES / "expected.json").read_text())["vmpo"]["observations"])
    assert tool_command("export", FIXTURES / "vmpo", "out=policy", "format=onnx") == 0
    policy, session = load_policy("policy"), onnxruntime.InferenceSession("policy/policy.onnx")
    memory = np.zeros((16, *session.get_inputs()[1].shape[1:]), np.float32)
    for step in range(6):
        inputs = {"observation": np.roll(views, step, 0), "memory": memory}
        actions, memory = session.run(["action", "next_memory"], inputs)
        assert_array_equal(policy(inputs["observation"]), actions)
        assert_allclose(jax.tree.leaves(policy._memory)[0], memory, atol=1e-5)
        policy.reset(ended := np.arange(16) % 6 == step)
        memory[ended] = 0
    with pytest.raises(UsageError, match="Call reset"):
        policy(views[0])


def test_spo_refuses_memory(capsys):
    assert command("spo", "env=probe/recall", "network=gru") == 2
    assert "memory" in capsys.readouterr().err
