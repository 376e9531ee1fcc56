"""Other people's checkpoints: bare ones in the reference layout, and Stoix's."""

import json
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from numpy.testing import assert_array_equal

from stoix_like import load_policy
from tests.support import (
    REFERENCE_PATHS,
    TINY,
    mpo_run,
    saved_state,
    scores,
    tool_command,
)

VIEWS = np.random.default_rng(0).normal(size=(64, 4)).astype(np.float32)
BALANCING = np.float32([0.1, 0.5, 6, 1.5])  # Push right where its product with a view is positive.
CARTPOLE = "env=gymnax/cartpole"


def dense(kernel):
    return {"kernel": np.float32(kernel), "bias": np.zeros(np.shape(kernel)[-1], np.float32)}


def balancer():
    """The layers of a torso of 2 x 3 x 5, and of its head."""
    first = np.stack([-BALANCING, BALANCING], 1)
    layers = [dense(kernel) for kernel in (first, np.eye(2, 3), np.eye(3, 5))]
    return {f"Dense_{i}": layer for i, layer in enumerate(layers)}, {"Dense_0": dense(np.eye(5, 2))}


def write_reference(folder, leading=()):
    """With every path of the reference layout."""
    state = {}
    for path in REFERENCE_PATHS:
        *parents, last = path.removesuffix("  (empty)").split("/")
        node = state
        for key in parents:
            node = node.setdefault(key, {})
        node[last] = None if path.endswith("(empty)") else np.zeros(1, np.float32)
    torso, head = balancer()
    critic = {"Dense_0": dense(np.ones((5, 1)))}
    weights = {"params": {"shared_torso": torso, "action_head": head, "critic_head": critic}}
    state["learner_state"]["params"] |= {"ac_params": weights, "target_ac_params": weights}
    state = jax.tree.map(lambda x: x.reshape(*leading, *x.shape), state)
    ocp.PyTreeCheckpointer().save(Path(folder).absolute(), state)


def write_stoix(folder, torso=None, weights=None, **actor):
    """Step 10 balances, and has the better score. Step 20 does the opposite."""
    mlp = {"_target_": "stoix.networks.torso.MLPTorso", "layer_sizes": [2, 3, 5]}
    head = {"_target_": "stoix.networks.heads.CategoricalHead"}
    config = {
        "checkpointer_version": 2.0,
        "env": {"env_name": "gymnax", "kwargs": {}, "scenario": {"name": "CartPole-v1"}},
        "network": {"actor_network": {"pre_torso": torso or mlp, "action_head": head} | actor},
        "system": {"system_name": "ff_mpo"},
    }
    layers, head = balancer()
    options = ocp.CheckpointManagerOptions(best_fn=lambda metrics: metrics["episode_return"])
    with ocp.CheckpointManager(Path(folder).absolute(), options=options, metadata=config) as saver:
        for step, sign in ((10, 1), (20, -1)):
            signed = jax.tree.map(lambda x, sign=sign: sign * x, head)
            online = {"params": {"torso": weights or layers, "action_head": signed}}
            state = {"learner_state": {"params": {"actor_params": {"online": online}}}}
            saver.save(step, args=ocp.args.StandardSave(state), metrics={"episode_return": sign})


@pytest.mark.parametrize("leading", [(), (1, 1)])
def test_a_bare_checkpoint_is_evaluated_and_what_was_assumed_is_said(leading, capsys):
    write_reference("theirs", leading)
    assert tool_command("evaluate", "theirs", CARTPOLE, "episodes=4", "json=true") == 0
    told = capsys.readouterr()
    assert json.loads(told.out)["returns"] == [500] * 4
    assert "2 x 3 x 5" in told.err
    assert "Assumed network.activation=relu" in told.err


def test_its_activation_can_be_given():
    write_reference("theirs")
    with pytest.warns(UserWarning) as notes:
        relu, tanh = (
            load_policy("theirs", env="gymnax/cartpole", activation=x) for x in (None, "tanh")
        )
    assert sum("network.activation" in str(note.message) for note in notes) == 1
    assert_array_equal(relu(VIEWS), VIEWS @ BALANCING > 0)
    sure = np.tile(np.float32([0, 0, 9, 0]), (400, 1))  # Its logits are 0 and 54, or within 1 of 0.
    assert relu(sure, key=0).all()
    assert 0.6 < tanh(sure, key=0).mean() < 0.9


@pytest.mark.parametrize(
    ("words", "told"),
    [([], "Add env="), (["env=gymnax/acrobot"], "kernel of shape (4, 2), not (6, 2)")],
)
def test_it_needs_the_right_task(words, told, capsys):
    write_reference("theirs")
    assert tool_command("evaluate", "theirs", *words) == 2
    assert told in capsys.readouterr().err


@pytest.mark.parametrize(
    ("write", "path"),
    [(write_reference, "theirs"), pytest.param(write_stoix, "theirs/10", marks=pytest.mark.slow)],
)
def test_a_run_starts_from_it(write, path):
    write("theirs")
    words = [word for word in TINY if not word.startswith("network.torso")]
    assert mpo_run(*words, f"init_from={path}", "total_steps=32", "run_dir=run") == 0
    head = saved_state("run")["params"]["ac_params"]["params"]["action_head"]
    assert_array_equal(head["Dense_0"]["kernel"], np.eye(5, 2))
    assert_array_equal(load_policy("run")(VIEWS), VIEWS @ BALANCING > 0)


def test_stoixs_checkpoint_needs_only_its_path(capsys):
    write_stoix("theirs")
    best = scores(capsys, "theirs", "checkpoint=best", "episodes=4")
    assert (best["system"], best["step"], best["returns"]) == ("ff_mpo", 10, [500] * 4)
    assert_array_equal(load_policy("theirs")(VIEWS), VIEWS @ BALANCING < 0)
    assert tool_command("export", "theirs/10", "out=policy") == 0
    assert_array_equal(load_policy("policy")(VIEWS), VIEWS @ BALANCING > 0)


def test_stoixs_chained_and_residual_torsos_are_rebuilt():
    random = np.random.default_rng(1)
    first, inner, outer = (random.normal(size=(rows, 5)) for rows in (4, 5, 5))
    block = {"inner_op1": dense(inner), "inner_op2": dense(outer)}
    torso = {"_target_": "stoix.networks.resnet.ResNetTorso"}
    torso |= {"hidden_units_per_group": [5], "blocks_per_group": [1]}
    chain = {"_target_": "base.chained_torsos", "torso_cfgs": [torso], "activation": "tanh"}
    write_stoix("theirs", chain, {"layers_0": {"Dense_0": dense(first), "ResidualBlock_0": block}})
    features = np.tanh(VIEWS @ first)
    features += np.tanh(np.tanh(features) @ inner) @ outer
    assert_array_equal(load_policy("theirs/10")(VIEWS), features[:, :2].argmax(1))


@pytest.mark.parametrize(
    ("actor", "told"),
    [
        ({"rnn_layer": {}}, "a recurrent network"),
        ({"action_head": {"_target_": "heads.NormalAffineTanhDistributionHead"}}, "NormalAffine"),
        ({"pre_torso": {"_target_": "os.system"}}, "Stoix's system cannot be read"),
    ],
)
def test_other_actors_of_stoixs_are_refused_by_name(actor, told, capsys):
    write_stoix("theirs", **actor)
    assert tool_command("evaluate", "theirs") == 2
    assert told in capsys.readouterr().err
