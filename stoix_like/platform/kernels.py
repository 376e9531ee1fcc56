"""How many kernels a GPU launches for a compiled program, and how often it waits for the host.

A small network is bound by these, and not by arithmetic. They are read from XLA's scheduled HLO.
"""

import re
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(?:ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_OPERATION = re.compile(r" = .*? ([a-z][a-z-]*)\(")
_CALLED = re.compile(r"(?:body|to_apply|_computation)=%([\w.-]+)|branch_computations=\{(.*?)\}")
_TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')
_FREE = re.compile(
    r"parameter|constant|tuple|get-tuple-element|bitcast|after-all|add-dependency|opt-barrier"
    r"|.*-(done|update)"
)


class Launches(NamedTuple):
    """What one pass through a part of a program asks of a GPU."""

    kernels: int = 0  # Fusions, library calls and copies.
    round_trips: int = 0  # Branches and loops of unknown length, whose predicates the host reads.


class Schedule:
    """A compiled program's instructions, by the computation that they belong to."""

    def __init__(self, hlo: str) -> None:
        self._lines = {name: body.splitlines() for name, body in _COMPUTATION.findall(hlo)}
        self._entry = re.findall(r"^ENTRY %(\S+)", hlo, re.MULTILINE)[0]

    def of_program(self) -> Launches:
        """One call of the whole program."""
        return self._launches(self._entry)

    def of_loop(self, scope: str) -> Launches | None:
        """One turn of the loop that `jax.named_scope(scope)` is put around, if there is one."""
        named = re.compile(rf' while\(.*body=%([\w.-]+).*op_name="[^"]*\b{scope}\)*/while"')
        found = (named.search(line) for lines in self._lines.values() for line in lines)
        return max((self._launches(match[1]) for match in found if match), default=None)

    def _launches(self, computation: str) -> Launches:
        """A loop of unknown length counts as one turn, and a branch as its longest arm."""
        kernels = round_trips = 0
        for line in self._lines[computation]:
            match = _OPERATION.search(line)
            if not match or _FREE.fullmatch(match[1]):
                continue
            if match[1] not in ("while", "conditional", "call"):
                kernels += 1
                continue
            names = re.findall(r"[\w.-]+", " ".join(map(" ".join, _CALLED.findall(line))))
            inner, trips = max(map(self._launches, names)), _TRIPS.search(line)
            turns = int(trips[1]) if trips else 1
            kernels += turns * inner.kernels
            round_trips += turns * inner.round_trips + (not trips and match[1] != "call")
        return Launches(kernels, round_trips)
