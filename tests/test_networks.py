"""The named networks, for images, boards and categories."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose

from stoix_like.config import presets
from stoix_like.core.encoding import encode_observation
from stoix_like.core.environment import EnvSpec
from stoix_like.core.errors import UsageError
from stoix_like.core.settings import parse
from stoix_like.core.spaces import Discrete, Image, MultiDiscrete, Numbers
from stoix_like.core.system import NetworkConfig
from stoix_like.networks import cpu_kernels, distributions
from stoix_like.networks.actor_critic import ActorNetwork
from stoix_like.policies.export import onnx_model
from stoix_like.policies.saved import PolicyOnlyParams, PolicyOnlyPlayer, weight_shapes
from tests.support import KEY, lines, run_status

ATARI = Image((4, 84, 84))
BOARD = MultiDiscrete((5, 5, 2), (3,) * 50, (0,) * 50)
CUBE = MultiDiscrete((6, 3, 3), (6,) * 54, (0,) * 54)
slow = pytest.mark.slow


def named(name, **changes):
    return parse(NetworkConfig, presets.network_layer(name)["network"] | changes)


def kernels(name, space):
    weights = weight_shapes(ActorNetwork(named(name), EnvSpec("a", "b", space, Discrete(3))))
    leaves = jax.tree.leaves_with_path(weights["params"]["shared_torso"])
    return [x.shape for path, x in leaves if path[-1].key == "kernel"]


def test_each_has_the_published_layers():
    assert kernels("nature", ATARI) == [(8, 8, 4, 32), (4, 4, 32, 64), (3, 3, 64, 64), (3136, 512)]
    *convolutions, dense = kernels("impala", ATARI)
    assert (len(convolutions), dense) == (15, (11 * 11 * 32, 256))
    assert kernels("grid", Numbers((10, 10, 4))) == [(3, 3, 4, 16), (1600, 128)]
    assert kernels("grid", {"a": BOARD, "b": CUBE}) == [(3, 3, 6, 16), (25 * 16 + 54 * 6, 128)]
    assert kernels("embedding", CUBE) == [(6, 4), (54 * 4, 64), (64, 64)]
    assert kernels("residual", Numbers((7,))) == [(7, 256), *[(256, 256)] * 4]
    with pytest.raises(UsageError, match="at least 36 pixels"):
        kernels("nature", BOARD)


@pytest.mark.parametrize(
    ("name", "changes", "space"),
    [
        ("impala", {"channels": [2], "embedding": 2, "residual_blocks": 1, "torso": [4]}, BOARD),
        pytest.param("nature", {"memory": "gru"}, ATARI, marks=slow),
        ("grid", {"compute_dtype": "bfloat16"}, Numbers((10, 10, 4))),
    ],
)
def test_onnx_computes_what_jax_does(name, changes, space):
    spec, random = EnvSpec("a", "b", space, Discrete(3)), np.random.default_rng(0)
    player = PolicyOnlyPlayer(named(name, **changes), spec)
    weights = jax.tree.map(
        lambda x: np.float32(random.normal(size=x.shape) / np.sqrt(x.size / x.shape[-1])),
        weight_shapes(player.network),
    )
    params = PolicyOnlyParams(weights, None)
    raw = random.integers(3, size=(2, *space.shape)).astype(
        onnx_model._dtype(space).replace("int32", "int64")
    )
    memory = {"memory": np.ones((2, 64), np.float32)} if "memory" in changes else {}
    session = onnxruntime.InferenceSession(onnx_model.build(player, params))
    (found,) = session.run(["log_probs"], {"observation": raw, **memory})
    obs = encode_observation(spec, raw, None, np.zeros(2, np.int32))
    obs = obs._replace(memory=memory and {"shared": memory["memory"]})
    expected = jax.jit(player.policy)(params, obs).log_probs
    assert np.ptp(expected) > 0.1
    assert_allclose(found, expected, atol=0.05 if "compute_dtype" in changes else 1e-4)


def test_the_gradient_of_a_valid_convolution_is_jaxs_own():
    images, kernel = jax.random.normal(KEY, (2, 13, 12, 3)), jax.random.normal(KEY, (4, 4, 3, 2))

    def gradient(convolve):
        return jax.grad(lambda *x: (convolve(*x, (2, 2), "VALID") ** 2).sum(), (0, 1))(
            images, kernel
        )

    both = jax.jit(lambda: [*map(gradient, (cpu_kernels.plain_convolution, cpu_kernels._in_order))])
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-3, atol=1e-3), *both())


@pytest.mark.parametrize("shape", [(2, 5, 6, 3), (2, 4, 9, 9)], ids=["banded", "too wide"])
def test_a_grids_convolution_and_its_gradient_are_flaxs_own(shape):
    grids, layers = (
        jax.random.normal(KEY, shape),
        (cpu_kernels.grid_convolution(4), nn.Conv(4, (3, 3))),
    )

    @jax.jit
    def both():
        weights = layers[1].init(KEY, grids)
        losses = [lambda *x, f=layer.apply: jnp.sin(f(*x)).sum() for layer in layers]
        return [jax.value_and_grad(loss, (0, 1))(weights, grids) for loss in losses]

    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-4, atol=1e-4), *both())


def test_picking_among_many_actions_is_as_among_few():
    random = np.random.default_rng(0)
    for size in (distributions.MAX_COMPARED, distributions.MAX_COMPARED + 1):
        values, index = (
            np.float32(random.normal(size=(3, size, 2))),
            random.integers(size, size=(4, 3)),
        )
        picked = jax.jit(distributions.pick, static_argnums=2)(values, index[..., None, None], -2)
        assert_allclose(picked, values[np.arange(3), index])


@slow
@pytest.mark.parametrize("name", ["grid", "impala", "embedding", "residual"])
def test_each_trains_a_population_with_memory_in_bfloat16(name):
    words = f"env=jumanji/Game2048 network={name} network.memory=gru network.compute_dtype=bfloat16"
    words += " num_seeds=2 num_envs=4 total_steps=256 eval.episodes=2 eval.max_steps=5 run_dir=run"
    assert run_status("ppo", *words.split()) == 0
    assert all(0 < line["train/grad_norm"] < 1e3 for line in lines("run")[:2])
