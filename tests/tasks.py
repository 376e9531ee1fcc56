"""Gymnasium tasks for the tests, as `gymnasium/tests.tasks:NAME`. Workers import this: no JAX."""

import ctypes
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Probe(gym.Env):
    """Its subclasses are twins of the tasks in envs/probe.py."""

    choices = 2

    def __init__(
        self, continuous=False, reward_scale=1.0, observation_scale=1.0, observation_shift=0.0
    ):
        self.units = reward_scale, observation_scale, observation_shift
        self.observation_space = spaces.Box(-np.inf, np.inf, (1,))
        self.action_space = spaces.Box(3, 7, (1,)) if continuous else spaces.Discrete(self.choices)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return self.view(), self.info()

    def step(self, action):
        assert self.action_space.contains(action), action
        if isinstance(self.action_space, spaces.Box):
            action = min(int((action[0] - 3) / 4 * self.choices), self.choices - 1)
        self.state, reward, terminated = self.move(self.state, int(action))
        return self.view(), self.units[0] * reward, terminated, False, self.info()

    def view(self):
        return np.float32([self.units[2] + self.units[1] * self.state])

    def info(self):
        return {}


class Forever(Probe):
    def move(self, state, choice):
        return 1, state, False


class Detour(Probe):
    def move(self, state, choice):
        return state + 1, 2 * (1 - choice) if state else choice, state == 1 or choice == 1


class Masked(Probe):
    choices = 3

    def move(self, state, choice):
        return state + 1, [-1000, 1, 0][(choice - state) % 3], state == 2

    def info(self):
        return {"action_mask": np.int8(np.arange(3) != self.state)}


class Walk(Probe):
    """Depends on its seed and on every action. Its `fault` strikes on the `at`-th step it takes.

    Each instance leaves a file that is named after its process in the folder `roll`.
    """

    def __init__(self, fault=None, at=0, roll=None, **units):
        super().__init__(**units)
        self.fault, self.left, self.roll = fault or os.getenv("WALK_FAULT"), at, roll

    def move(self, state, choice):
        if self.roll:
            Path(self.roll, str(os.getpid())).touch()
        self.left -= 1
        if self.fault and self.left < 0:
            state = getattr(self, self.fault)() or state
        state += 2 * choice - 1 + self.np_random.normal()
        return state, -abs(state), abs(state) > 5

    def dawdle(self):
        time.sleep(random.random() ** 8 / 100)

    def drift(self):
        return random.random()

    def throw(self):
        raise ValueError("the wheel came off")

    def crash(self):
        ctypes.string_at(0)

    def leave(self):
        sys.exit(3)

    def hang(self):
        if self.roll:
            helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"])
            Path(self.roll, str(helper.pid)).touch()
        time.sleep(300)

    def spoil(self):
        return float("nan")


class Match(gym.Env):
    """One step, which pays the share of its action that matches a sign shown in one place."""

    def __init__(self, seen="numbers", played="discrete"):
        self.seen, self.played = seen, played
        parts = {
            "numbers": spaces.Box(1000, 1001, (2, 2), np.float64),
            "category": spaces.Discrete(3, start=-1),
            "image": spaces.Box(0, 255, (12, 12, 3), np.uint8),
        }
        nest_keys = spaces.Dict(
            parts | {"pair": spaces.Tuple((parts["category"], parts["numbers"]))}
        )
        self.observation_space = parts.get(seen, nest_keys)
        self.action_space = {
            "discrete": spaces.Discrete(2, start=5),
            "several": spaces.MultiDiscrete([2, 3], start=[-1, 4]),
            "matrix": spaces.Box(100, np.float32([[101, 300], [110, 120]])),
        }[played]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign = int(self.np_random.integers(2))
        return self.shown(self.sign), {}

    def step(self, action):
        space = self.action_space
        assert space.contains(action), action
        if self.played == "matrix":
            hits = (action > (space.low + space.high) / 2) == self.sign
        else:
            hits = action - space.start == self.sign
        return self.shown(0), np.mean(hits), True, False, {"is_success": np.all(hits)}

    def shown(self, sign):
        def parts(sign):
            image = np.zeros((12, 12, 3), np.uint8)
            image[6 * sign : 6 * sign + 6, 3:9] = 200
            numbers = np.array([[1000.0, 1000.0], [1000.0, 1000 + sign / 10]])
            return {"numbers": numbers, "category": 2 * sign - 1, "image": image}

        nest_keys = parts(0) | {"pair": (parts(sign)["category"], parts(0)["numbers"])}
        return parts(sign).get(self.seen, nest_keys)


class Odd(gym.Env):
    """Has a space that cannot be learnt with."""

    def __init__(self, seen=None, played=None):
        deep = spaces.Discrete(2)
        for _ in range(9):
            deep = spaces.Tuple([deep])
        odd = {
            None: spaces.Discrete(2),
            "text": spaces.Text(5),
            "sequence": spaces.Sequence(spaces.Discrete(2)),
            "far": spaces.Discrete(2, start=2**40),
            "dict": spaces.Dict(a=spaces.Sequence(spaces.Discrete(2))),
            "deep": deep,
        }
        self.observation_space, self.action_space = odd[seen], odd[played]


LIMITS = {Forever: 5, Walk: 20, Detour: None, Masked: None, Match: None, Odd: None}
for kind, limit in LIMITS.items():
    if f"{kind.__name__}-v0" not in gym.registry:
        gym.register(f"{kind.__name__}-v0", kind, max_episode_steps=limit)
