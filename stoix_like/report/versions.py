"""Tells which results come from other versions of the user's code than the rest, or than now."""

from collections.abc import Iterator, Sequence

from stoix_like.core import user_code
from stoix_like.report.results import Result, abridged


class Versions:
    """The versions of the user's modules among some results.

    `mixed` has the modules of which they have several. `changed` has those whose file, if it can be
    found from here, is not as one of them had it.
    """

    def __init__(self, results: Sequence[Result]) -> None:
        self._results = results
        self._seen: dict[str, set[str]] = {}
        for code in (code for result in results for code in result.code):
            for module, version in code.items():
                self._seen.setdefault(module, set()).add(version)
        self._now = user_code.versions(self._seen)
        self.mixed = sorted(module for module, seen in self._seen.items() if len(seen) > 1)
        known = sorted(self._seen.keys() & self._now.keys())
        self.changed = [module for module in known if self._seen[module] != {self._now[module]}]

    def is_suspect(self, result: Result) -> bool:
        """Whether it used one of the `mixed` modules, in a version not known to be the present."""
        return self._differs(result, self.mixed)

    def notes(self) -> Iterator[str]:
        """What a reader of the results must be told."""
        if self.mixed:
            runs = _runs([x for x in self._results if self.is_suspect(x)])
            yield f"The runs used different versions of {abridged(self.mixed)}. See {runs}."
        if alike := [module for module in self.changed if module not in self.mixed]:
            runs = _runs([x for x in self._results if self._differs(x, alike)])
            yield f"The code of {abridged(alike)} has changed since these ran: {runs}."
        if blind := [x for x in self._results if x.unrecorded & self._seen.keys()]:
            modules = abridged(sorted({name for x in blind for name in x.unrecorded}))
            runs = _runs(blind)
            yield f"These runs do not record their version of {modules}, which may differ: {runs}."

    def _differs(self, result: Result, modules: Sequence[str]) -> bool:
        return any(
            x in code and code[x] != self._now.get(x) for code in result.code for x in modules
        )


def _runs(results: Sequence[Result]) -> str:
    return abridged(sorted({result.run.name for result in results}))
