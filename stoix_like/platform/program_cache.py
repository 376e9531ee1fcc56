"""Keeps compiled programs on disk by their settings, so that a repeated run is not even traced.

JAX's own cache finds a program by its text, and tracing to get that is half of a short warm run.
"""

import contextlib
import hashlib
import os
import pickle
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from jax.stages import Compiled, Lowered

from stoix_like.platform import compilation
from stoix_like.platform.signals import in_background

MAX_BYTES = 500e6  # Past this the programs that have gone unused the longest are deleted.
_DIGEST_BYTES = 32
_OURS = "[0-9a-f]" * 2 * _DIGEST_BYTES + "*"


@dataclass(frozen=True)
class ProgramCache:
    """Stores each program under a hash of its text, with a link from a hash of its sources."""

    folder: Path
    devices: Sequence[Any]
    compiler: str  # Must change with all that decides how a text is compiled.
    sources: str | None  # Must change with all that decides the texts. None if that is not known.

    def start(
        self,
        name: str,
        lower: Callable[[], Lowered],
        runs_once: bool = False,
        options: Mapping[str, Any] | None = None,
    ) -> "Future[Compiled]":
        """Loads the program in the background. If it is missing or damaged, makes and keeps it."""
        link = None if self.sources is None else _name(self.compiler, self.sources, name)
        if link and (linked := self._read(link)) and (loading := self._load(*pickle.loads(linked))):
            return loading
        program = lower()
        parts = (_name(self.compiler, _identity(program)), program.in_tree, program.out_tree)
        if link:
            self._write(link, lambda: pickle.dumps(parts))

        def keep(compiled: Compiled) -> None:
            self._write(parts[0], lambda: serialize(compiled)[0])

        return self._load(*parts) or compilation.start(program, runs_once, keep, options)

    def _load(self, name: str, *trees: Any) -> "Future[Compiled] | None":
        if not (saved := self._read(name)):
            return None
        if b"lapack_" in saved:
            _connect_lapack()
        inputs, outputs = trees
        return in_background(
            lambda: deserialize_and_load(saved, inputs, outputs, execution_devices=self.devices)
        )

    def _read(self, name: str) -> bytes | None:
        try:
            data = (self.folder / name).read_bytes()
            os.utime(self.folder / name)
        except OSError:
            return None
        digest, saved = data[:_DIGEST_BYTES], data[_DIGEST_BYTES:]
        return saved if hashlib.sha256(saved).digest() == digest else None

    def _write(self, name: str, contents: Callable[[], bytes]) -> None:
        # A full disk, or a program that cannot be stored, costs only the time to trace again.
        with contextlib.suppress(Exception):
            saved = contents()
            self.folder.mkdir(exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self.folder, prefix=name, delete=False) as partial:
                partial.write(hashlib.sha256(saved).digest() + saved)
            os.replace(partial.name, self.folder / name)
            room, files = MAX_BYTES, {path: path.stat() for path in self.folder.glob(_OURS)}
            for path in sorted(files, key=lambda path: -files[path].st_mtime_ns):
                if (room := room - files[path].st_size) < 0:
                    path.unlink(missing_ok=True)


def _connect_lapack() -> None:
    """JAX finds LAPACK when it first lowers a call to it. A call before that is a segfault."""
    jax.jit(jax.lax.linalg.cholesky).lower(jax.ShapeDtypeStruct((1, 1), "float32"))


def _identity(program: Lowered) -> str:
    """The text lacks the arguments that go unused, and does not say which the others are."""
    module: Any = program.compiler_ir()
    main = next(x for x in module.body.operations if x.attributes["sym_name"].value == "main")
    used = [str(argument.location) for argument in main.arguments]
    return repr((jax.tree.leaves_with_path(program.args_info), used)) + program.as_text()


def _name(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()
