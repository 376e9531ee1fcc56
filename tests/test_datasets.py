"""Recording episodes, and learning from recorded ones."""

import json
from pathlib import Path

import jax
import minari
import numpy as np
import pytest

import stoix_like
from stoix_like.rl.imitation import ImitationConfig, imitation_loss
from systems.mpo import MPO
from tests import support, tasks
from tests.support import (
    FIXTURES,
    TINY,
    assert_same_bits,
    built,
    command,
    lines,
    mpo_command,
    mpo_run,
    saved_state,
    scores,
    tool_command,
    untimed_lines,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*set to None", "ignore:.*env_spec")
DETOUR = ["env=probe/detour", "dataset=detour-v0", "dataset.offline=true", "total_steps=1024"]
DETOUR += ["network.torso=[32]", "network.critic_head=[32]", "system.batch_size=64"]
DETOUR += [
    "system.n_step=1",
    "system.gamma=0.9",
    "system.learning_rate=1e-2",
    "eval.every_steps=512",
]


def record(path, *words):
    assert tool_command("record", path, "dataset=group/recorded-v0", *words) == 0
    return minari.load_dataset("group/recorded-v0")


def collect(name, env, policy, episodes):
    """With Minari's own collector."""
    collector = minari.DataCollector(env)
    for seed in range(episodes):
        collector.reset(seed=seed)
        while not any(collector.step(policy())[2:4]):
            pass
    collector.create_dataset(name)
    collector.close()


def test_a_jax_tasks_episodes_are_those_of_evaluate_with_true_ends(capsys):
    words = [
        FIXTURES / "spo",
        "episodes=19",
        "seed=4",
        "greedy=false",
        "env.kwargs.max_steps_in_episode=15",
    ]
    dataset = record(*words)
    assert [x.rewards.sum() for x in dataset] == scores(capsys, *words)["returns"]
    for x in dataset:
        fallen = abs(x.observations[:, 2]) > np.radians(12)
        assert list(fallen[1:]) == list(x.terminations)
        assert list(x.truncations) == [False] * (len(x) - 1) + [not fallen[-1]]
        assert x.terminations[-1] or len(x) == 15
    assert len({x.terminations[-1] for x in dataset}) == 2
    assert "group/recorded-v0" in minari.list_local_datasets()


def test_a_gymnasium_tasks_episodes_act_as_the_policy_does_and_are_never_overwritten(capsys):
    dataset, policy = (
        record(FIXTURES / "ppo", "episodes=20"),
        stoix_like.load_policy(FIXTURES / "ppo"),
    )
    assert dataset.observation_space == dataset.recover_environment().observation_space
    for x in dataset:
        assert list(policy(x.observations)[:-1]) == list(x.actions)
    for name, cause in [
        ("group/recorded-v0", "overwrite=true"),
        ("../up-v0", "NAME-vNUMBER"),
        ("x", "-v0"),
    ]:
        assert tool_command("record", FIXTURES / "ppo", f"dataset={name}") == 2
        assert cause in capsys.readouterr().err
    assert record(FIXTURES / "ppo", "episodes=2", "overwrite=true").total_episodes == 2


def test_mixing_resumes_exactly_keeps_the_datas_statistics_and_notices_other_data(capsys):
    dataset = record(FIXTURES / "spo", "episodes=6")
    words = [*TINY, "dataset=group/recorded-v0", "dataset.fraction=0.6", "anneal_steps=320"]
    assert mpo_run(*words, "run_dir=whole") == 0
    assert "4 sequences in each batch" in capsys.readouterr().out
    assert {"loss/imitation", "loss/policy", "time/loader_wait_s"} <= set(lines("whole")[0])
    assert mpo_run(*words, "total_steps=128", "run_dir=run") == 0
    assert mpo_run("total_steps=320", "run_dir=run") == 0
    assert_same_bits(saved_state("run"), saved_state("whole"))
    assert untimed_lines("run") == untimed_lines("whole")

    assert tool_command("export", "run", "out=export") == 0
    exported = json.loads(Path("export/assets/norm_stats.json").read_text())
    seen = np.concatenate([x.observations[:-1] for x in dataset])
    np.testing.assert_allclose(
        [exported["mean"], exported["std"]], [seen.mean(0), seen.std(0)], 1e-4
    )

    record(FIXTURES / "spo", "episodes=6", "seed=9", "overwrite=true")
    assert mpo_run("total_steps=640", "run_dir=run") == 2
    assert "not the data that this run has learnt from" in capsys.readouterr().err


def test_offline_it_beats_its_data_where_cloning_copies_it(capsys):
    random = np.random.default_rng(0)
    collect("detour-v0", tasks.Detour(), lambda: int(random.random() < 0.6), 200)
    assert mpo_command(*DETOUR, "grid.system.advantage_weight=[0,3]", "run_dir=run") == 0
    assert [x["eval/return"] for x in lines("run")[-2:]] == [1, 2]
    state = saved_state("run")
    assert set(state) == {"params", "opt_states", "key"}
    assert (
        list(state["opt_states"]["ac_opt_state"][1][0]["count"]) == [lines("run")[-1]["step"]] * 2
    )

    assert tool_command("export", "run", "member=1", "out=export") == 0
    words = ["env=probe/detour", "init_from=export", "total_steps=1", "run_dir=online"]
    assert mpo_command(*words) == 0
    assert scores(capsys, "online")["mean_return"] == 2


@pytest.mark.slow
def test_action_masks_are_recorded_and_heeded():
    words = [*TINY, "env=probe/masked", "total_steps=32"]
    assert mpo_run(*words, "run_dir=run") == 0
    for x in record("run", "episodes=3", "greedy=false"):
        assert list(x.infos["action_mask"].sum(1)) == [2, 2, 2, 3]
    overrides = {"env": "probe/masked", "dataset": "group/recorded-v0"}
    (loader := built(MPO, overrides).loader).prepare()
    assert (next(loader.batches(0)).obs.action_mask.sum(-1) == 2).all()


@pytest.mark.slow
def test_a_population_mixes_as_each_member_would_alone():
    record(FIXTURES / "spo", "episodes=6")
    words = [*TINY, "dataset=group/recorded-v0"]
    assert mpo_run(*words, "num_seeds=3", "run_dir=both") == 0
    assert mpo_run(*words, "seed=1", "run_dir=one") == 0
    for ours, theirs in zip(
        *(jax.tree.leaves(saved_state(x)) for x in ("both", "one")), strict=True
    ):
        np.testing.assert_allclose(ours[1], theirs, rtol=1e-3, atol=1e-4)


def test_the_weights_favour_advantage_in_any_units_and_pass_no_gradient():
    def loss(log_prob, advantage, weight):
        return imitation_loss(log_prob, advantage, ImitationConfig(advantage_weight=weight))[0]

    gradient = support.on_devices(jax.grad(loss, (0, 1)))
    for scale, weight, expected in [
        (1, 0, [1, 1]),
        (1e3, 1, [np.e, 1 / np.e]),
        (1, 9, [20, np.exp(-9)]),
    ]:
        by_likelihood, by_advantage = gradient(
            np.float32([-1, -2]), scale * np.float32([1, -1]), 1.0 * weight
        )
        assert -2 * by_likelihood == pytest.approx(expected, rel=1e-5)
        assert not by_advantage.any()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seen", "played", "more"),
    [
        ("nested", "matrix", "system.returns=retrace"),
        ("image", "several", "network=gru"),
        ("category", "discrete", "dataset.offline=true"),
    ],
)
def test_every_space_goes_from_minaris_collector_through_the_actors_and_back(seen, played, more):
    env = tasks.Match(seen, played)
    env.action_space.seed(0)
    collect("random-v0", env, env.action_space.sample, 60)
    words = [
        *TINY,
        "env=gymnasium/tests.tasks:Match-v0",
        "actors.workers=0",
        "network.channels=[4]",
    ]
    words += [f"env.kwargs.seen={seen}", f"env.kwargs.played={played}", "network.critic_head=[8]"]
    assert mpo_run(*words, more, "dataset=random-v0", "total_steps=128", "run_dir=run") == 0
    for x in record("run", "episodes=8", "allow=tests.tasks"):
        first = jax.tree.leaves(jax.tree.map(lambda x: x[0], x.observations))
        shown = [jax.tree.leaves(env.shown(sign)) for sign in (0, 1)]
        (env.sign,) = (i for i in (0, 1) if all(map(np.allclose, first, shown[i])))
        assert env.step(x.actions[0])[1] == x.rewards[0]


@pytest.mark.parametrize(
    ("name", "words", "cause"),
    [
        ("ppo", "env=gymnax/cartpole dataset=any-v0", "Use mpo"),
        ("mpo", "env=gymnax/cartpole dataset=any-v0", "unknown dataset"),
        ("mpo", "env=gymnax/cartpole dataset.offline=true", "without dataset=ID"),
        ("mpo", "env=gymnax/cartpole dataset=any-v0 dataset.fraction=0", "above 0"),
    ],
)
def test_a_mistake_is_refused(name, words, cause, capsys):
    assert command(name, *words.split(), "run_dir=run") == 2
    assert cause in capsys.readouterr().err
    assert not Path("run").exists()
