"""Jumanji's Rubik's Cube, 2048 and Snake in forms that suit a batch. Every outcome is Jumanji's.

Under `vmap`, Jumanji's cube makes all 18 turns to keep one, its 2048 loops over the cells of each
row, and its Snake sums along all cells to place a fruit. A search spends most of its time there.
"""

import copy
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jumanji.environments import Game2048, RubiksCube, Snake
from jumanji.environments.logic.game_2048 import types as tile_types
from jumanji.environments.logic.game_2048.utils import transform_board
from jumanji.environments.logic.rubiks_cube import utils as cubes
from jumanji.environments.logic.rubiks_cube.generator import ScramblingGenerator
from jumanji.environments.routing.snake import types as snake_types
from jumanji.types import termination, transition

from stoix_like.core.errors import UsageError
from stoix_like.core.types import Key

MAX_SCRAMBLES = 1000


def quickened(env: Any) -> Any:
    """A copy of a task, with these moves if it is one of the three. A subclass keeps its own."""
    ours: dict[type, type] = {RubiksCube: _Cube, Game2048: _Tiles, Snake: _Snake}
    quick = copy.copy(env)
    quick.__class__ = ours.get(type(env), type(env))
    return quick


class Scrambler(ScramblingGenerator):
    """Turns a solved cube `scrambles` times. For [LEAST, MOST], it draws that number evenly."""

    def __init__(self, cube_size: int, scrambles: Any) -> None:
        ends = list(scrambles) if isinstance(scrambles, list | tuple) else [scrambles] * 2
        if list(map(type, ends)) != [int, int] or not 1 <= ends[0] <= ends[1] <= MAX_SCRAMBLES:
            raise UsageError(
                f"env.kwargs.scrambles={scrambles} must be a whole number from 1 to"
                f" {MAX_SCRAMBLES}, or a range of them such as [1,7]."
            )
        super().__init__(cube_size, ends[1])
        self._least = ends[0]

    def generate_cube(self, key: Key) -> Array:
        """A scrambled cube [6, size, size]."""
        most = self.num_scrambles_on_reset
        count = jax.random.randint(jax.random.fold_in(key, 1), (), self._least, most + 1)

        def turn(cube: Array, move: tuple[Array, Array]) -> tuple[Array, None]:
            return jnp.where(move[0] < count, _turned(cube, move[1]), cube), None

        moves = (jnp.arange(most), self.generate_actions_for_scramble(key))
        return jax.lax.scan(turn, cubes.make_solved_cube(self.cube_size), moves)[0]


class _Cube(RubiksCube):
    def step(self, state: Any, action: Array) -> tuple[Any, Any]:
        cube = _turned(state.cube, cubes.flatten_action(action, self.generator.cube_size))
        state = state.replace(cube=cube, step_count=state.step_count + 1)
        over = cubes.is_solved(cube) | (state.step_count >= self.time_limit)
        outcome = (self.reward_function(state=state), self._state_to_observation(state))
        return state, jax.lax.cond(over, termination, transition, *outcome)


def _turned(cube: Array, move: Array) -> Array:
    return cube.ravel()[jnp.asarray(_permutations(cube.shape[-1]))[move]]


@functools.cache
def _permutations(size: int) -> np.ndarray:
    """[moves, 6, size, size] where each sticker comes from, by Jumanji's moves of numbered ones."""
    numbered, moves = np.arange(6 * size**2).reshape(6, size, size), cubes.generate_all_moves(size)
    with jax.core.eval_context():  # It may be asked for while a program is traced.
        return np.asarray(jax.jit(lambda cube: [move(cube) for move in moves])(numbered), np.int32)


class _Tiles(Game2048):
    def step(self, state: Any, action: Any) -> tuple[Any, Any]:
        board, reward = _slid_left(transform_board(state.board, action))
        board, (tile_key, key) = transform_board(board, action), jax.random.split(state.key)
        board = jnp.where(state.action_mask[action], self._add_random_cell(board, tile_key), board)
        mask, counts = self._get_action_mask(board), state.step_count + 1
        state = tile_types.State(
            board=board, action_mask=mask, step_count=counts, key=key, score=state.score + reward
        )
        outcome = (reward, tile_types.Observation(board=board, action_mask=mask))
        timestep = jax.lax.cond(mask.any(), transition, termination, *outcome)
        return state, timestep.replace(extras={"highest_tile": 2 ** board.max()})

    def _get_action_mask(self, board: Array) -> Array:
        def can_move(ahead: Array, tile: Array) -> Array:
            return ((tile != 0) & ((ahead == 0) | (ahead == tile))).any()

        up, left = (board[:-1], board[1:]), (board[:, :-1], board[:, 1:])
        return jnp.stack([can_move(*pair) for pair in (up, left[::-1], up[::-1], left)])


def _slid_left(board: Array) -> tuple[Array, Array]:
    """The board of exponents after a move to the left, and the sum of the tiles that it made."""
    size, reward = len(board), jnp.float32(0)
    place = jnp.where(board != 0, (board != 0) @ np.triu(np.ones((size, size), np.int32)) - 1, -1)
    cells = [jnp.where(place == x, board, 0).sum(1) for x in range(size)] + [0 * board[:, 0]]
    for x in range(size - 1):
        merges = (cells[x] != 0) & (cells[x] == cells[x + 1])
        cells[x] += merges
        cells[x + 1 : size] = [
            jnp.where(merges, cells[y + 1], cells[y]) for y in range(x + 1, size)
        ]
        reward += jnp.where(merges, 1 << cells[x], 0).sum()
    return jnp.stack(cells[:size], 1), reward


class _Snake(Snake):
    def _sample_fruit_coord(self, body: Array, key: Key) -> Any:
        """The free cell that `jax.random.choice` would draw: first its row, and then its column."""

        def reaching(counts: Array, goal: Array) -> tuple[Array, Array]:
            """The first place at which `counts` sum to `goal`, and the sum before it."""
            short = (counts * np.tri(len(counts), dtype=np.int32)).sum(1) < goal
            return short.sum(), (counts * short).sum()

        by_row = (~body).sum(1)
        goal = jnp.ceil(by_row.sum() * (1 - jax.random.uniform(key))).astype(jnp.int32)
        row, above = reaching(by_row, goal)
        return snake_types.Position(row, reaching(~body[row], goal - above)[0])
