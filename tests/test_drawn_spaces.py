"""Seeded properties of spaces that are drawn at random: nested, of any dtype, shape and bounds."""

import json

import jax
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces as gym_spaces
from stoix_like.envs.suites.gymnasium import action_space

from stoix_like import EnvSpec, NetworkConfig, Numbers, Policy
from stoix_like.config.schema import EnvConfig
from stoix_like.core import masks, spaces
from stoix_like.core.actions import decode_action, dummy_action, encode_action
from stoix_like.policies.export import onnx_model
from stoix_like.policies.saved import PolicyOnlyParams, PolicyOnlyPlayer, SavedPolicy, weight_shapes

WHOLE = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16]


def drawn_space(random, depth=0):
    kind = random.integers(7 if depth < 2 else 5)
    shape = tuple(random.integers(1, 4, random.integers(1, 3)))
    whole = WHOLE[random.integers(len(WHOLE))]
    starts = random.integers(-9 if np.iinfo(whole).min else 0, 9, shape)
    if kind == 0:
        return gym_spaces.Discrete(random.integers(1, 6), start=starts.flat[0])
    if kind == 1:
        return gym_spaces.MultiDiscrete(random.integers(1, 5, shape), whole, start=starts)
    if kind == 2:
        return gym_spaces.MultiBinary(shape)
    if kind == 3:
        high = starts + random.integers(0, 100, shape)
        return (
            gym_spaces.Box(starts, high, dtype=whole)
            if depth
            else gym_spaces.Box(0, 1, shape, bool)
        )
    if kind == 4:
        dtype = [np.float16, np.float32, np.float64][random.integers(3)]
        low = random.normal(size=shape) * 10.0 ** random.integers(-3, 4)
        high = low + random.random(shape) * 10.0 ** random.integers(-3, 4) * (
            random.random(shape) > 0.1
        )
        low, high = (
            np.where(random.random(shape) < 0.3, *x) for x in ((-np.inf, low), (np.inf, high))
        )
        return gym_spaces.Box(low.astype(dtype), high.astype(dtype), dtype=dtype)
    children = [drawn_space(random, depth + 1) for _ in range(random.integers(1, 4))]
    if kind == 5:
        return gym_spaces.Tuple(children)
    return gym_spaces.Dict(list(zip("zam", children, strict=False)))


def drawn_actions(space, random, count):
    """Ours, with the ends of every range among them."""
    choices = random.integers(
        0, spaces.choice_sizes(space), (count, len(spaces.choice_sizes(space)))
    )
    amounts = random.uniform(-1.3, 1.3, (count, spaces.continuous_size(space))).clip(-1, 1)
    like = jax.eval_shape(lambda: dummy_action(space))
    return np.hstack([choices, amounts]).astype(like.dtype).reshape(count, *like.shape)


def rows(batch):
    leaves, structure = jax.tree.flatten(batch)
    return [structure.unflatten(row) for row in zip(*leaves, strict=True)]


@pytest.mark.parametrize("seed", range(4))
def test_every_action_is_in_its_space_and_survives_json_and_a_dataset(seed):
    random = np.random.default_rng(seed)
    for _ in range(50):
        declared = drawn_space(random)
        written = json.dumps(spaces.to_json(action_space(declared)), allow_nan=False)
        space = spaces.from_json(json.loads(written))
        played = decode_action(space, drawn_actions(space, random, 20), np)
        for action in rows(played):
            assert declared.contains(action), (declared, action)
        again = decode_action(space, encode_action(space, played), np)
        for first, second in zip(*map(jax.tree.leaves, (played, again)), strict=True):
            near = np.abs(np.float64(first)) < 100  # Far out, float32 tells few values apart.
            np.testing.assert_allclose(
                np.float64(second[near]), np.float64(first[near]), 0.02, 0.02
            )


@pytest.mark.parametrize(
    "seed", [*range(5), *(pytest.param(x, marks=pytest.mark.slow) for x in range(5, 60))]
)
def test_a_policy_and_its_onnx_model_keep_to_the_space_and_to_the_mask(seed):
    random = np.random.default_rng(seed)
    declared = (
        gym_spaces.Tuple([drawn_space(random, 1), drawn_space(random)])
        if seed % 3
        else drawn_space(random)
    )
    space = action_space(declared)
    sizes = spaces.choice_sizes(space)
    seen = {"view": Numbers((3,))} | ({"action_mask": Numbers((sum(sizes),))} if sizes else {})
    player = PolicyOnlyPlayer(
        NetworkConfig(torso=(4,)), EnvSpec("a", "b", seen, space, masked=bool(sizes))
    )
    weights = jax.tree.map(
        lambda x: np.float32(3 * random.normal(size=x.shape)), weight_shapes(player.network)
    )
    params = PolicyOnlyParams(weights, None)
    views = {"view": np.float32(random.normal(size=(16, 3)))}
    only = random.integers(0, sizes, (16, len(sizes)))
    if sizes:
        views["action_mask"] = np.hstack(
            [np.eye(n, dtype="f")[x] for n, x in zip(sizes, only.T, strict=True)]
        )

    session = onnxruntime.InferenceSession(onnx_model.build(player, params))
    names = [x.name for x in session.get_outputs()]
    outputs = dict(
        zip(
            names, session.run(None, {f"observation.{k}": x for k, x in views.items()}), strict=True
        )
    )
    exported = spaces.map_parts(lambda path, _: outputs[spaces.part_name(path, "action")], space)
    policy = Policy(SavedPolicy(player, params, None, "", EnvConfig()))
    for actions in (policy(views), policy(views, seed), exported):
        assert all(map(declared.contains, rows(actions))), declared
        chosen = encode_action(space, actions).reshape(16, -1)[:, : len(sizes)]
        np.testing.assert_array_equal(chosen, only)


def test_a_mask_of_switches_may_say_off_on_or_either():
    switches = action_space(gym_spaces.MultiBinary(3))
    legal = [True, False, False, True, True, True]
    for mask in (np.int8([0, 1, 2]), np.reshape(legal, (3, 2)), legal):
        assert masks.as_row(switches, mask).tolist() == legal


def test_many_equal_choices_are_named_briefly():
    assert str(spaces.MultiDiscrete((55,), (6,) * 54 + (2,), (0,) * 55)) == "6^54 x 2 discrete"
