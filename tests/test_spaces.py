"""Every kind of observation and action is learnt with, exported, or else refused by name."""

import jax
import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose

import stoix_like
from stoix_like.core import spaces
from stoix_like.core.actions import decode_action
from stoix_like.core.spaces import pick
from stoix_like.networks.cpu_kernels import plain_convolution
from tests.support import mpo_command, saved_state, tool_command
from tests.tasks import Match

QUICK = [("mpo", "image", "several"), ("ppo", "nested", "matrix")]
SLOW = [
    ("vmpo", "numbers", "discrete"),
    *[("mpo", "nested", "matrix"), ("mpo", "category", "discrete"), ("ppo", "image", "several")],
    *[("ppo", "category", "discrete"), ("vmpo", "nested", "several"), ("vmpo", "image", "matrix")],
]


@pytest.mark.parametrize(
    ("name", "seen", "played"), QUICK + [pytest.param(*x, marks=pytest.mark.slow) for x in SLOW]
)
def test_it_is_learnt_with_and_exported(name, seen, played, monkeypatch):
    one = jax.devices()[:1]
    monkeypatch.setattr(jax, "devices", lambda *_: one)
    sizes = {"updates": 8, "batch_size": 16, "warmup_steps": 128} if name == "mpo" else {}
    run = stoix_like.train(
        name,
        env={"name": "gymnasium/tests.tasks:Match-v0", "kwargs": {"seen": seen, "played": played}},
        system={**sizes, "rollout_length": 8},
        network={"torso": [32], "critic_head": [32], "channels": [4]},
        actors={"workers": 0},
        total_steps=4000 if (name, seen, played) in QUICK else 8000,
        run_dir="run",
    )
    assert run.metrics[-1]["eval/success_rate"] == 1
    assert 0.25 < run.metrics[0]["train/success_rate"] < 1
    state = saved_state("run")
    assert ("Conv" in str(jax.tree.structure(state["params"]))) == (seen in ("image", "nested"))
    if (name, seen) == ("mpo", "image"):
        assert state["buffer_state"]["experience"]["obs"]["images"][0].dtype == np.uint8

    task = Match(seen, played)
    views = jax.tree.map(lambda *x: np.stack(x), task.shown(0), task.shown(1))
    actions = run.policy(views)
    for task.sign in (0, 1):
        assert task.step(actions[task.sign])[1] == 1

    assert tool_command("export", "run", "out=policy.onnx") == 0
    session, inputs = onnxruntime.InferenceSession("policy.onnx"), {}
    for wanted in session.get_inputs():
        path = [int(key) if key.isdigit() else key for key in wanted.name.split(".")[1:]]
        dtype = wanted.type[len("tensor(") : -1].replace("float", "float32")
        inputs[wanted.name] = pick(views, path).astype(dtype)
    assert_allclose(session.run(["action"], inputs)[0], actions, rtol=1e-5)


@pytest.mark.parametrize(("size", "stride"), [(8, 4), (3, 2), (3, 1)])
def test_the_convolutions_gradient_is_jaxs_own(size, stride):
    def gradient(convolve):
        def loss(images, kernel):
            axes = {"dimension_numbers": ("NHWC", "HWIO", "NHWC")}
            return (convolve(images, kernel, (stride, stride), "SAME", **axes) ** 2).mean()

        return jax.jit(jax.grad(loss, (0, 1)))(images, kernel)

    random = np.random.default_rng(0)
    images, kernel = random.normal(size=(2, 13, 10, 3)), random.normal(size=(size, size, 3, 4))
    both = map(gradient, (plain_convolution, jax.lax.conv_general_dilated))
    for ours, theirs in zip(*both, strict=True):
        assert_allclose(ours, theirs, atol=1e-4)


def test_whole_number_actions_share_the_range_equally():
    box = spaces.Box(np.array([-1]), np.array([2]))
    played = decode_action(box, np.linspace(-1, 1, 400)[:, None], np)
    assert np.unique(played, return_counts=True)[1].tolist() == [100] * 4


@pytest.mark.parametrize(
    ("key", "told"),
    [
        ("seen=text", "observations of the space Text"),
        ("seen=sequence", "observations of the space Sequence"),
        ("seen=deep", "nested more than 8 deep"),
        ("played=deep", "nested more than 8 deep"),
        ("played=dict", "the space Sequence(Discrete(2), stack=False), as in action.a,"),
        ("seen=dict", "as in observation.a,"),
        ("played=far", "must fit in 32 bits"),
    ],
)
def test_other_spaces_are_refused_by_name(key, told, capsys):
    assert mpo_command("env=gymnasium/tests.tasks:Odd-v0", f"env.kwargs.{key}") == 2
    assert told in capsys.readouterr().err
