"""ALE's emulator, with seeded resets that are quick. Importing this needs the extra `atari`."""

from typing import Any

import ale_py


class Emulator(ale_py.AtariEnv):
    """One frame at each step. An episode depends on its seed and its actions alone.

    ALE takes a seed for its sticky actions only by loading the game again, which costs as much as
    a thousand frames. So they are drawn here, and a reset rewinds the machine.
    """

    _start: ale_py.ALEState | None = None

    def __init__(self, rom: str, sticky_actions: float, **settings: Any) -> None:
        super().__init__(rom, frameskip=1, repeat_action_probability=0.0, **settings)
        self._sticky_actions, self._held = sticky_actions, None

    def load_game(self) -> None:
        """Returns to the state in which the game was first loaded. A seeded reset calls this."""
        if self._start is None:
            super().load_game()
            self._start = self.clone_state()
        self.restore_state(self._start)

    def reset(self, **arguments: Any) -> Any:
        """Starts an episode with no key held."""
        self._held = None
        return super().reset(**arguments)

    def step(self, action: Any) -> Any:
        """Plays `action`, or by chance the one that was played last."""
        if self._held is None or self.np_random.random() >= self._sticky_actions:
            self._held = action
        return super().step(self._held)
