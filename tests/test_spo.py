"""SPO's targets and loss, its reference checkpoint, and evaluation with and without search."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rlax
from numpy.testing import assert_allclose, assert_array_equal

from stoix_like.core.types import Observation
from systems.spo import SPO, Batch, Step
from tests import support
from tests.support import built, command, is_zero, lines, scores, simulator, small, tool_command


@pytest.fixture(scope="module")
def cartpole(tmp_path_factory):
    """The run of `python -m systems.spo env=gymnax/cartpole`, and what it printed."""
    folder = tmp_path_factory.mktemp("spo")
    process = support.launch(
        "-m", "systems.spo", "env=gymnax/cartpole", cwd=folder, env=support.AS_A_USER
    )
    code, out, err = support.finish(process)
    assert (code, err) == (0, "")
    (run,) = (folder / "runs").iterdir()
    return run, out


def test_the_cartpole_checkpoint_has_exactly_the_reference_entries(cartpole):
    assert len(support.REFERENCE_PATHS) == 94
    assert sorted(support.saved_paths(cartpole[0])) == sorted(support.REFERENCE_PATHS)


def test_each_field_of_that_checkpoint_holds_what_its_name_says(cartpole):
    buffer = support.saved_state(cartpole[0])["buffer_state"]
    assert buffer["is_full"]
    steps = jax.tree.map(lambda x: np.roll(x, -buffer["current_index"], 1), buffer["experience"])
    ended, info, count = (
        steps["done"] | steps["truncated"],
        steps["info"],
        steps["obs"]["step_count"],
    )
    assert steps["sampled_actions"].shape == (*count.shape, 16)
    assert (steps["sampled_actions"] == steps["action"][..., None]).any(-1).all()
    assert_allclose(steps["search_policy"].sum(-1), 1, rtol=1e-5)
    newest = [steps[name][0, -1] for name in ("advantages", "search_policy")]
    assert np.corrcoef(newest[0].astype(float), np.log(newest[1]))[0, 1] > 0.9999
    assert_array_equal(steps["reward"], 1)
    assert np.median(steps["search_value"]) == pytest.approx(100, abs=10)  # 1 / (1 - gamma)
    assert steps["truncated"].any()
    assert_array_equal(steps["truncated"], (count == 499) & ~steps["done"])
    assert_array_equal(info["is_terminal_step"], ended)
    assert_array_equal(info["episode_return"][ended], count[ended] + 1)
    assert_array_equal(info["episode_length"][ended], count[ended] + 1)
    assert_array_equal(count[:, 1:], np.where(ended, 0, count + 1)[:, :-1])


@pytest.mark.parametrize("task", ["gymnax/acrobot", "probe/detour"])
def test_other_tasks_store_successors_and_normalise(task):
    state = built(SPO, {"env": task}).runtime.abstract_state
    stats = (state.params.observation_stats, state.params.value_stats)
    assert None not in (*stats, state.buffer_state.experience.next_obs)


def test_the_bare_network_learns_cartpole_and_the_logs_say_who_played(cartpole):
    run, printed = cartpole
    evaluations = [line for line in lines(run) if "eval/return" in line]
    assert max(line["eval/return"] for line in evaluations) >= 475
    assert {line["eval/search"] for line in evaluations} == {False}
    assert printed.count("episodes of the bare network") == 2


@pytest.mark.slow
def test_search_beats_an_untrained_network_and_more_of_it_is_better(capsys):
    """The policy stays uniform and the critic 0, so only the search knows where the pole falls."""
    words = ["env=gymnax/cartpole", "system.learning_rate=0", "total_steps=1", "run_dir=run"]
    assert command("spo", *words, "eval.search=true", "eval.max_steps=200", "eval.episodes=4") == 0
    assert "episodes with search" in capsys.readouterr().out
    bare, searching = scores(capsys, "run"), scores(capsys, "run", "search=true")
    assert (lines("run")[-1]["eval/search"], bare["search"], searching["search"]) == (
        True,
        False,
        True,
    )
    assert searching["mean_return"] == lines("run")[-1]["eval/return"]
    more = ["search=true", "system.num_particles=64", "system.search_depth=24"]
    deeper = scores(capsys, "run", *more)
    assert deeper["search_settings"]["search_depth"] == 24
    assert deeper["mean_return"] > 2 * searching["mean_return"] > 2 * bare["mean_return"]


@pytest.mark.parametrize(
    ("words", "told"),
    [
        ("system.num_particles=64", "Add search=true"),
        ("search=true system.num_particle=64", "Did you mean 'system.num_particles'?"),
        ("search=true system.buffer_size=64", "unknown search setting"),
        ("search=true system.search_depth=0", "at least 1"),
    ],
)
def test_evaluate_refuses(cartpole, capsys, words, told):
    assert tool_command("evaluate", cartpole[0], *words.split()) == 2
    assert told in capsys.readouterr().err


def test_a_resume_cannot_mix_scores_with_and_without_search(cartpole, capsys):
    assert command("spo", f"run_dir={cartpole[0]}", "eval.search=true") == 2
    assert "eval.search=True" in capsys.readouterr().err


def test_sequences_of_one_step_need_their_successors(capsys):
    assert command("spo", "env=gymnax/cartpole", "system.sequence_length=1") == 2
    assert "store_next_obs" in capsys.readouterr().err


def sequence(**fields):
    return Step(**dict.fromkeys(Step._fields) | fields)


@pytest.mark.parametrize("stored", [True, False])
def test_the_critics_target_never_bootstraps_from_a_reset(stored):
    """The counter task with V(o) = 10 (o + 1), then an episode that terminates, then a third."""
    system = small("spo", simulator("probe/counter").spec, gamma=0.9, gae_lambda=1.0)
    system.forward = lambda params, weights, obs: (None, 10.0 * (obs + 1))
    obs, step = jnp.array([0, 1, 2, 0, 1, 0, 1]), jnp.arange(7)
    ends = {"truncated": step == 2, "done": step == 4}
    steps = sequence(reward=jnp.ones(7), next_obs=obs + 1 if stored else None, **ends)
    params = support.random_params(system, np.random.default_rng(0))
    target, known = system._critic_target(params, steps, 10.0 * (obs + 1))
    if stored:
        assert known.all()
        assert_allclose(target, [31.87, 34.3, 37, 1.9, 1, 26.2, 28], rtol=1e-5)
    else:
        assert known.tolist() == [True, True, False, True, True, True, False]
        assert_allclose(target[known], [26.2, 28, 1.9, 1, 19], rtol=1e-5)


def test_the_loss_fits_the_search_and_only_the_advantages_reach_the_temperature():
    random = np.random.default_rng(0)
    system = small("spo", simulator("gymnax/acrobot").spec, num_particles=5)
    params = support.random_params(system, random)
    obs = Observation(
        random.normal(size=(2, 4, 6)), np.ones((2, 4, 3), bool), np.zeros((2, 4), int)
    )
    actions, weights = random.integers(0, 3, (2, 4, 5)), random.dirichlet(np.ones(5), (2, 4))
    advantages, target = random.normal(size=(2, 4, 5)), random.normal(size=(2, 4))
    batch = sequence(obs=obs, sampled_actions=actions, search_policy=weights, advantages=advantages)
    forward = jax.jit(system.forward)
    old, _ = forward(params, params.target_ac_params, obs)
    known = np.arange(8).reshape(2, 4) > 1

    def parts(weights, duals):
        return system.loss(Batch(params, batch, old, target, known), weights, duals)[1]

    got = jax.jit(parts)(params.ac_params, params.dual_params)
    policy, value = forward(params, params.ac_params, obs)
    likelihood = (weights * np.take_along_axis(np.asarray(policy.log_probs), actions, -1)).sum(-1)
    temperature = rlax.LagrangePenalty(params.dual_params.temperature, system.config.epsilon)
    e_step = rlax.mpo_compute_weights_and_temperature_loss
    by_rlax, *_ = jax.jit(lambda x: e_step(x, temperature, lambda x: x))(advantages.reshape(8, 5).T)
    assert_allclose(got["loss/policy"], -likelihood.mean(), rtol=1e-5)
    assert_allclose(got["loss/temperature"], by_rlax.mean(), rtol=1e-5)
    assert_allclose(got["loss/critic"], (0.5 * known * (value - target) ** 2).mean(), rtol=1e-5)

    grads = jax.jit(jax.jacrev(parts, (0, 1)))(params.ac_params, params.dual_params)
    assert is_zero((grads["loss/policy"][1], grads["loss/temperature"][0]))
    assert is_zero(grads["loss/policy"][0]["params"]["critic_head"])
    assert grads["loss/temperature"][1].log_temperature != 0
