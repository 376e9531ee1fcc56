"""Jumanji, Atari and Craftax, against the libraries themselves."""

import codecs
import importlib.util
from pathlib import Path

import chex
import jax
import jumanji
import numpy as np
import pytest
import yaml
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from stoix_like.envs.suites import craftax, puzzles, sokoban

from stoix_like.config import presets
from stoix_like.core.errors import UsageError
from stoix_like.platform import patches
from stoix_like.report.analysis import scale_of
from stoix_like.report.results import Result
from tests.support import KEY, lines, run_status, scores, simulator

slow = pytest.mark.slow
SEVERAL = ("Cleaner", "Connector", "LevelBased", "MMST", "MultiCVRP", "RobotW", "SearchAnd")
PUZZLES = [x for x in sorted(jumanji.registered_environments()) if not x.startswith(SEVERAL)]
GAMES = ["Pong", "Breakout", "SpaceInvaders", "Seaquest", "MsPacman"]
BRIEF = ["num_envs=4", "total_steps=64", "eval.episodes=2", "eval.max_steps=6", "run_dir=run"]


def test_a_joint_action_is_the_combination_that_its_mask_allows():
    ours, theirs = simulator("jumanji/minesweeper"), jumanji.make("Minesweeper-v0")
    state, _ = jax.jit(ours.reset)(KEY)
    _, after = jax.jit(ours.step)(state, 37, KEY)
    _, expected = jax.jit(theirs.step)(state[ours.inner], np.array([3, 7]))
    assert np.flatnonzero(~after.observation.action_mask).tolist() == [37]
    assert_array_equal(after.observation.categories - 1, expected.observation.board.ravel())


def test_a_cube_of_one_scramble_has_a_move_that_wins_even_on_the_last_step():
    task = simulator("jumanji/RubiksCube-v0", scrambles=1, time_limit=1)
    play = jax.vmap(lambda action: task.step(task.reset(KEY)[0], action, KEY)[1])
    after = jax.jit(play)(np.arange(18))
    assert after.terminated.sum() == 1
    for flags in (after.reward, after.extras, ~after.truncated):
        assert_array_equal(flags, after.terminated)


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("Game2048-v1", {}),
        pytest.param("Game2048-v1", {"board_size": 5}, marks=slow),
        pytest.param("RubiksCube-partly-scrambled-v0", {}, marks=slow),
        pytest.param("Snake-v1", {"num_rows": 3, "num_cols": 4}, marks=slow),
    ],
)
def test_the_quicker_puzzles_have_the_outcomes_of_jumanji(name, kwargs):
    theirs = jumanji.make(name, **kwargs)
    ours = puzzles.quickened(theirs)
    if name.startswith("Rubiks"):
        ours.generator = puzzles.Scrambler(3, 7)
    sizes = np.asarray(theirs.action_spec.num_values)
    actions = np.random.default_rng(0).integers(sizes, size=(8, 700, *sizes.shape), dtype=np.int32)

    def played(env):
        def episode(key, actions):
            return jax.lax.scan(env.step, env.reset(key)[0], actions)

        return jax.jit(jax.vmap(episode))(jax.random.split(jax.random.PRNGKey(0), 8), actions)

    expected = played(theirs)
    assert type(ours) is not type(theirs)
    assert expected[1].last().any()
    chex.assert_trees_all_equal(played(ours), expected, strict=True)


def test_a_fruit_falls_where_jumanji_puts_it_on_boards_from_empty_to_full():
    theirs, keys = jumanji.make("Snake-v1", num_rows=5, num_cols=7), jax.random.split(KEY, 500)
    bodies = np.random.default_rng(0).random((500, 5, 7)) < np.linspace(0, 1, 500)[:, None, None]
    ours, expected = (
        jax.jit(jax.vmap(env._sample_fruit_coord))(bodies, keys)
        for env in (puzzles.quickened(theirs), theirs)
    )
    chex.assert_trees_all_equal(ours, expected, strict=True)


def test_a_range_of_scrambles_gives_cubes_of_each_number():
    keys = jax.random.split(KEY, 2000)
    one, either = (
        {x.tobytes() for x in np.asarray(jax.jit(jax.vmap(scrambler))(keys).cube)}
        for scrambler in (puzzles.Scrambler(3, 1), puzzles.Scrambler(3, [1, 2]))
    )
    assert len(one) == 18
    assert one < either
    assert 200 < len(either) <= 1 + 18 + 243  # The positions within two turns.


@pytest.mark.parametrize(
    ("env", "kwargs", "told"),
    [
        ("jumanji/Connector", {}, "several agents"),
        ("jumanji/Snek", {}, "Did you mean 'snake'"),
        ("jumanji/RubiksCube", {"scrambles": 0}, "whole number from 1"),
        ("jumanji/RubiksCube", {"scrambles": [3, 2]}, "or a range"),
        ("jumanji/Snake", {"scrambles": 2}, "unknown key under env.kwargs"),
        ("jumanji/Sokoban", {"levels": "nowhere"}, "is not a folder"),
        ("atari/Pang", {}, "Did you mean 'pong'"),
        ("atari/Pong", {"sticky_actions": 25}, "number from 0 to 1"),
        ("craftax/Classic", {}, "unknown craftax environment"),
    ],
)
def test_refusals(env, kwargs, told):
    with pytest.raises(UsageError, match=told):
        simulator(env, **kwargs)


@pytest.mark.parametrize("env", ["jumanji/Snake", "atari/Pong", "craftax/Craftax-Symbolic-v1"])
def test_a_missing_extra_is_named(env, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UsageError, match=rf'pip install "\.\[{env.partition("/")[0]}\]"'):
        simulator(env)


def level(number):
    """Its player stands in a cell of its own."""
    room = (" " * number + "@").ljust(40)
    rows = ["$$$*...".ljust(8), *(room[x : x + 8] for x in range(0, 40, 8)), " " * 8, " " * 8]
    return "\n".join([f"; {number}", "#" * 10, *(f"#{row}#" for row in rows), "#" * 10, "", ""])


def test_sokoban_evaluates_on_other_levels_and_reads_files_as_they_are_saved():
    Path("flat").mkdir()
    text = "".join(map(level, range(20))).replace("\n", " \r\n").rstrip()
    Path("flat/000.TXT").write_bytes(codecs.BOM_UTF8 + text.encode())
    for split, count in (("train", 3), ("valid", 2)):
        Path(f"boxoban/unfiltered/{split}").mkdir(parents=True)
        Path(f"boxoban/unfiltered/{split}/000.txt").write_text(level(count) * count)
    for folder, sizes in (("flat", [18, 2, 20]), ("boxoban", [3, 2, 5])):
        train, held_out, every = (sokoban.read_split(Path(folder), x) for x in sokoban.SPLITS)
        assert list(map(len, (train, held_out, every))) == sizes
        assert not {x.tobytes() for x in train} & {x.tobytes() for x in held_out}

    task = simulator("jumanji/Sokoban", levels="boxoban", split="held_out")
    state = jax.jit(task.reset)(KEY)[0][task.inner]
    assert state.agent_location.tolist() == [2, 3]
    assert state.variable_grid[1].tolist() == [0, 4, 4, 4, 4, 0, 0, 0, 0, 0]
    assert state.fixed_grid[1].tolist() == [1, 0, 0, 0, 2, 2, 2, 2, 0, 1]
    assert not task.env.notices
    assert "two sample levels" in simulator("jumanji/Sokoban").env.notices[0]

    Path("flat/001.txt").write_text(level(0) + level(1).replace("$", " ", 1))
    with pytest.raises(UsageError, match=r"001\.txt, line 14: a level must be"):
        sokoban.read_split(Path("flat"), "all")


def test_atari_follows_the_protocol():
    task = simulator("atari/space_invaders")
    assert (task.spec.id, task.spec.time_limit) == ("atari/SpaceInvaders", 27_000)
    game = task.make()
    ale, before, rewards = game.unwrapped.ale, game.reset(0)[0], set()
    for _ in range(200):
        stack, reward, *_ = game.step(1)
        assert_array_equal(stack[:-1], before[1:])
        before, rewards = stack, rewards | {reward}
    assert (stack.shape, stack.dtype, ale.getEpisodeFrameNumber()) == ((4, 84, 84), np.uint8, 800)
    assert max(rewards) > 1


def test_a_quarter_of_atari_frames_repeat_the_action_before(monkeypatch):
    from ale_py import AtariEnv

    task, played = simulator("atari/Pong"), []
    game = task.make()
    game.reset(0)
    monkeypatch.setattr(AtariEnv, "step", lambda _, action: played.append(action))
    for asked in range(4000):
        game.unwrapped.step(asked)
    repeats = np.diff(played) == 0
    assert_array_equal(repeats, (played != np.arange(4000))[1:])
    assert repeats.mean() == pytest.approx(0.25, abs=0.02)
    assert task.spec.sticky_actions == 0.25
    assert game.unwrapped.ale.getFloat("repeat_action_probability") == 0


def test_an_atari_episode_depends_on_its_seed_and_not_on_those_before():
    game = simulator("atari/Breakout").make()

    def frames(seed):
        game.reset(seed)
        return np.array([game.step(t % 4)[0] for t in range(60)])

    first, other, again = map(frames, (1, 2, 1))
    assert_array_equal(again, first)
    assert (other != first).any()


def test_a_report_takes_human_scores_unless_it_is_given_bounds():
    pong = Result("ppo", "atari/Pong", {}, 0, 0, Path(), "finished", score=14.6)
    assert (scale_of([pong], None)(pong), scale_of([pong], [0, 29.2])(pong)) == (1, 0.5)


@slow
def test_every_published_bound_is_of_a_task():
    from ale_py import roms

    games = {f"atari/{rom.title().replace('_', '')}" for rom in roms.get_all_rom_ids()}
    named = {env for by_task in presets.published_bounds().values() for env in by_task}
    assert len(named & games) == 57
    assert named - games == {f"craftax/{name}" for name in craftax.IDS}


@slow
@pytest.mark.parametrize("name", SEVERAL)
def test_every_task_for_several_agents_is_refused(name):
    (task,) = (x for x in jumanji.registered_environments() if x.startswith(name))
    with pytest.raises(UsageError, match="several agents"):
        simulator(f"jumanji/{task}")


@slow
@pytest.mark.parametrize(
    "env",
    [f"jumanji/{x}" for x in PUZZLES]
    + [f"craftax/{x}" for x in craftax.IDS]
    + [f"atari/{x}" for x in GAMES],
)
def test_every_task_trains_from_its_id_and_is_filmed(env, capsys):
    assert run_status("ppo", f"env={env}", "system.rollout_length=8", *BRIEF) == 0
    assert np.isfinite(lines("run")[0]["loss/policy"])
    greedy = yaml.safe_load(Path("run/config.yaml").read_text())["eval"]["greedy"]
    found = scores(capsys, "run", "video=a.gif", f"greedy={greedy}")
    assert found["mean_return"] == lines("run")[-1]["eval/return"]
    assert ("achievements/collect_wood" in found.get("metrics", {})) == ("craftax" in env)
    with Image.open("a.gif") as film:
        assert film.n_frames > 1
        assert np.asarray(film.convert("L"))[40:].std() > 5


@slow
@pytest.mark.parametrize(
    ("system", "env"),
    [
        *(
            ("mpo", x)
            for x in ("jumanji/FlatPack", "jumanji/JobShop", "jumanji/Sokoban", "atari/Pong")
        ),
        *(("vmpo", x) for x in ("jumanji/Snake", "atari/Pong")),
        *(("spo", x) for x in ("jumanji/Game2048", "jumanji/Tetris", "jumanji/JobShop")),
    ],
)
def test_the_other_systems_learn_there_too(system, env):
    sizes = ["system.warmup_steps=16", "system.batch_size=4", "system.buffer_size=256"]
    words = [f"env={env}", "system.rollout_length=8", *sizes * (system != "vmpo"), *BRIEF]
    assert run_status(system, *words) == 0
    assert np.isfinite(lines("run")[0]["loss/policy"])


@pytest.mark.parametrize("game", ["craftax_classic", "craftax"])
def test_craftaxs_patched_noise_is_its_own(game):
    noise = importlib.import_module(f"craftax.{game}.util.noise")

    def drawn():
        return jax.jit(lambda: noise.generate_fractal_noise_2d(KEY, (16, 8), (4, 2)))()

    with patches.craftax_noise_added(noise):
        patched = drawn()
    assert_allclose(patched, drawn(), atol=1e-6)
