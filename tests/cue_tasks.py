"""Gymnasium tasks as people write them, faults and all. Workers import this: no JAX.

Most are one game: each of 8 steps shows a cue (0, 1 or 2), and naming it pays 1. The best return is
8, and chance is 2.67.
"""

import fcntl
import random
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Cue(gym.Env):
    observation_space = spaces.Box(0, 1, (3,), np.float32)
    action_space = spaces.Discrete(3)

    def show(self):
        return np.eye(3, dtype=np.float32)[self.cue]

    def pay(self, action):
        return float(action == self.cue)

    def info(self):
        return {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.cue = 0, int(self.np_random.integers(3))
        return self.show(), self.info()

    def step(self, action):
        assert self.action_space.contains(action), action
        reward = self.pay(action)
        self.time, self.cue = self.time + 1, int(self.np_random.integers(3))
        return self.show(), reward, self.time == 8, False, self.info()


class Forbidding(Cue):
    """The action after the cue is forbidden. `form` is how the task says so."""

    def __init__(self, form="method"):
        self.form = form
        if form in ("observation", "tianshou"):
            self.keys = (
                ("observations", "action_mask") if form == "observation" else ("obs", "mask")
            )
            parts = (Cue.observation_space, spaces.MultiBinary(3))
            self.observation_space = spaces.Dict(dict(zip(self.keys, parts, strict=True)))
        if form in ("tuple", "row", "short"):
            self.action_space = spaces.MultiDiscrete([3, 2])
        if form == "nested":
            self.action_space = Hybrid.action_space
        if form == "method":
            self.action_masks = self.legal
        if form == "row":
            self.action_masks = lambda: [*self.legal(), True, True]

    def legal(self):
        return np.int8(np.arange(3) != (self.cue + 1) % 3)

    def show(self):
        if hasattr(self, "keys"):
            return dict(zip(self.keys, (super().show(), self.legal()), strict=True))
        return super().show()

    def info(self):
        return {
            "plural": {"action_masks": self.legal()},
            "tuple": {"action_mask": (self.legal(), np.ones(2, np.int8))},
            "short": {"action_mask": self.legal()},
            "nested": {"action_mask": {"which": self.legal(), "amount": None}},
        }.get(self.form, {})

    def pay(self, action):
        choice = action["which"] if self.form == "nested" else np.ravel(action)[0]
        assert self.legal()[choice], "a forbidden action was played"
        return float(choice == self.cue)


def MaskBehindWrappers():
    return gym.wrappers.RecordEpisodeStatistics(gym.wrappers.TimeLimit(Forbidding(), 8))


class Switches(Cue):
    action_space = spaces.MultiBinary(3)

    def pay(self, action):
        return float(np.mean(action == self.show()))


class Ranged(Cue):
    def __init__(self, bound=np.inf):
        self.action_space = spaces.Box(-bound, bound, (1,), np.float32)

    def pay(self, action):
        return 1 - abs(float(action[0]) - (self.cue - 1) / 2)


def Clipped():
    return gym.wrappers.TimeLimit(gym.wrappers.ClipAction(Ranged(2)), 8)


class Hybrid(Cue):
    action_space = spaces.Dict(which=spaces.Discrete(3), amount=spaces.Box(-1, 1, (1,)))

    def pay(self, action):
        return (action["which"] == self.cue) - abs(float(action["amount"][0]) - 0.5) / 4


class HybridTuple(Hybrid):
    action_space = spaces.Tuple([spaces.Box(-1, 1, (1,)), spaces.Discrete(3)])

    def pay(self, action):
        return super().pay({"amount": action[0], "which": action[1]})


class Panel(Cue):
    action_space = spaces.MultiDiscrete([[3, 3], [3, 3]], np.int32, start=[[-1, -1], [-1, -1]])

    def pay(self, action):
        return float(np.mean(action == self.cue - 1))


class Mission(Cue):
    observation_space = spaces.Dict(view=Cue.observation_space, mission=spaces.Text(12))

    def show(self):
        return {"view": super().show(), "mission": "namethecue"}


class PriceWindow(Cue):
    """[assets, days, 2] prices near 100. The cue's asset is 5% up."""

    observation_space = spaces.Box(-np.inf, np.inf, (16, 16, 2), np.float32)

    def show(self):
        prices = np.full((16, 16, 2), 100, np.float32)
        prices[self.cue] *= 1.05
        return prices


class FarOrTiny(Cue):
    """Its last feature is ordinary."""

    observation_space = spaces.Box(-np.inf, np.inf, (4,), np.float64)

    def __init__(self, offset=0.0, scale=1.0):
        self.offset, self.scale = offset, scale

    def show(self):
        return np.append(self.offset + self.scale * np.float64(super().show()), self.time / 8)


class Misfit(Cue):
    """Its observations are not what its space says."""

    def __init__(self, how):
        self.observation_space, self.shown = {
            "floats": (spaces.Box(0, 255, (8, 8, 3), np.uint8), np.full((8, 8, 3), 0.9)),
            "category": (spaces.Discrete(3), 3),
            "shape": (Cue.observation_space, np.zeros(4)),
            "key": (spaces.Dict(view=Cue.observation_space), {"veiw": np.zeros(3)}),
            "hole": (Cue.observation_space, np.array([0, np.nan, 0])),
            "bounds": (Cue.observation_space, np.array([0, 0, 7.0])),
        }[how]

    def show(self):
        return self.shown


class Lidar(Cue):
    observation_space = spaces.Box(0, np.inf, (4,), np.float32)

    def show(self):
        return np.float32([*super().show(), np.inf if self.np_random.random() < 0.3 else 3])


class Brittle(Cue):
    """One step in twenty blows its physics up, and it ends the episode there."""

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        if self.np_random.random() < 0.05:
            return np.nan * observation, np.nan, True, False, info
        return observation, reward, terminated, truncated, info


class Privileged(Cue):
    """Only `privileged_state` has the cue, so a policy that could be deployed scores chance."""

    observation_space = spaces.Dict(
        state=spaces.Box(0, 1, (1,)), privileged_state=Cue.observation_space
    )

    def show(self):
        return {"state": np.float32([self.time / 8]), "privileged_state": super().show()}


class OneLicence(Cue):
    """Only one may be open at a time in a working directory, across processes."""

    def __init__(self):
        self.licence = open("licence.lock", "w")  # noqa: SIM115
        fcntl.flock(self.licence, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def close(self):
        self.licence.close()


_THE_ONE = Cue()


def SameObject():
    return gym.wrappers.TimeLimit(_THE_ONE, 8)


class Robot(Cue):
    """Every instance drives the same machine."""

    def reset(self, *, seed=None, options=None):
        return _THE_ONE.reset(seed=seed)

    def step(self, action):
        return _THE_ONE.step(action)


class SlowStart(Cue):
    launched = False

    def reset(self, *, seed=None, options=None):
        time.sleep(0 if self.launched else 0.25)
        self.launched = True
        return super().reset(seed=seed)


class LateReward(Cue):
    """Pays 0 for each instance's first 128 steps."""

    age = 0

    def pay(self, action):
        self.age += 1
        return super().pay(action) * (self.age > 128)


class OwnSeed(Cue):
    def __init__(self):
        self.dice = random.Random(7)

    def pay(self, action):
        return self.dice.random()


class FourValues(Cue):
    def step(self, action):
        observation, reward, ended, _, info = super().step(action)
        return observation, reward, ended, info


class BareReset(Cue):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0]


class Seedless(Cue):
    def reset(self):
        return super().reset()


class Underived:
    observation_space, action_space = Cue.observation_space, Cue.action_space
    reset, step = Cue.reset, Cue.step


def Vectorised():
    return gym.vector.SyncVectorEnv([Cue] * 4)
