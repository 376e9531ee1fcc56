"""One Atari game with Gymnasium's preprocessing. Worker processes import this, so it has no JAX."""

import math
from dataclasses import dataclass

import gymnasium as gym
import numpy as np

from stoix_like.core.errors import UsageError

_RANGES = {
    "sticky_actions": (0, 1),
    "frame_skip": (1, 100),
    "screen_size": (16, 160),
    "stack": (1, 7),
    "max_frames": (1, 10**7),
    "noop_max": (0, 1000),
}


@dataclass(frozen=True)
class Protocol:
    """How a game is played and seen. Losing a life never ends an episode."""

    sticky_actions: float = 0.25  # The chance, at each frame, that the previous action is repeated.
    frame_skip: int = 4
    screen_size: int = 84
    stack: int = 4
    grayscale: bool = True
    max_frames: int = 108_000
    noop_max: int = 0  # Older papers start with up to 30 idle frames, in place of sticky actions.
    full_action_space: bool = False
    mode: int | None = None
    difficulty: int | None = None

    def __post_init__(self) -> None:
        for name, (least, most) in _RANGES.items():
            value, kinds = getattr(self, name), (int, type(getattr(Protocol, name)))
            if type(value) not in kinds or not least <= value <= most:
                kind = "whole number" if kinds[1] is int else "number"
                raise UsageError(
                    f"env.kwargs.{name} must be a {kind} from {least} to {most:,}, not {value}."
                )


def make_game(rom: str, protocol: Protocol) -> gym.Env:
    """A game whose observation is its latest frames, [stack, size, size], with raw scores."""
    import ale_py
    import cv2

    from .atari_emulator import Emulator

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    cv2.setNumThreads(0)  # Its threads cost more than they save on so small a picture.
    game: gym.Env = Emulator(
        rom,
        protocol.sticky_actions,
        mode=protocol.mode,
        difficulty=protocol.difficulty,
        obs_type="ram",  # The cheapest. The preprocessing itself reads the screens that it needs.
        full_action_space=protocol.full_action_space,
        render_mode="rgb_array",
    )
    screen = gym.spaces.Box(0, 255, (*vars(game)["ale"].getScreenDims(), 3), np.uint8)
    game.observation_space = screen  # The preprocessing takes the screen's size from it.
    sizes = (protocol.noop_max, protocol.frame_skip, protocol.screen_size)
    game = gym.wrappers.AtariPreprocessing(game, *sizes, grayscale_obs=protocol.grayscale)
    game = gym.wrappers.TimeLimit(game, math.ceil(protocol.max_frames / protocol.frame_skip))
    return gym.wrappers.FrameStackObservation(game, protocol.stack)
