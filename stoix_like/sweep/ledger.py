"""Records which jobs of a sweep are done, so that a resumed sweep repeats none of them.

Each job has a folder `ledger/<job id>/`. The scheduler writes `order.json` there, which says what
to do. The worker's output goes to `log.txt`, and it ends by writing `record.json` or `error.txt`.
"""

import contextlib
import hashlib
import itertools
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from etils.epath import Path

from stoix_like.core.errors import UsageError
from stoix_like.storage import files
from stoix_like.sweep.graph import Hashes, Job, digest


@dataclass(frozen=True)
class Ledger:
    """Reads and writes the ledger of the sweep whose folder is `root`."""

    root: Path

    def folder(self, job_id: str) -> Path:
        """The job's own folder in the ledger."""
        return self.root / "ledger" / job_id

    def log(self, job_id: str) -> Path:
        """The file that receives all that the job prints."""
        return self.folder(job_id) / "log.txt"

    def write_order(self, job: Job, inputs: Hashes, allowed: Iterable[str]) -> None:
        """Writes what a worker needs to do the job, and clears an earlier attempt's error."""
        folder = files.make_folder(self.folder(job.id))
        order = {"job": job.to_json(), "inputs": inputs, "allow": list(allowed)}
        files.write_json(folder / "order.json", order)
        (folder / "error.txt").unlink(missing_ok=True)

    def read_order(self, job_id: str) -> tuple[Job, Hashes, list[str]]:
        """The job, the hashes of its inputs, and the user's modules that it may import."""
        order = files.read_document(self.folder(job_id) / "order.json")
        return Job(**order["job"]), order["inputs"], order["allow"]

    def write_record(self, job: Job, inputs: Hashes) -> None:
        """Marks the job as done, with the hashes of its inputs and outputs."""
        stamps, outputs = self._stamps(job), self.hashes(job.outputs)
        record = {"fingerprint": job.fingerprint, "inputs": digest(inputs), "outputs": outputs}
        files.write_json(self.folder(job.id) / "record.json", record | {"stamps": stamps})

    def recorded(self, job: Job, inputs: Hashes) -> Hashes | None:
        """The outputs' recorded hashes, if this same job has finished on these same inputs."""
        record = self._record(job)
        if record.get("fingerprint") != job.fingerprint or record.get("inputs") != digest(inputs):
            return None
        return record["outputs"] if isinstance(record.get("outputs"), dict) else None

    def intact(self, job: Job, inputs: Hashes) -> Hashes | None:
        """The result of `recorded`, provided that the outputs have not changed since.

        Checkpoints, which may be gigabytes, are read back only if a file's size or time is new.
        """
        if not (recorded := self.recorded(job, inputs)):
            return None
        now = self._stamps(job)
        same = now if now == self._record(job).get("stamps") else {}
        hashes = self.hashes(path for path in job.outputs if path not in same)
        return recorded if recorded == hashes | {x: recorded.get(x) for x in same} else None

    def _record(self, job: Job) -> dict[str, Any]:
        file = self.folder(job.id) / "record.json"
        with contextlib.suppress(UsageError):  # A damaged record counts as missing.
            return files.read_document(file) if file.exists() else {}
        return {}

    def _stamps(self, job: Job) -> Hashes:
        return {x: _hash(self.root / x, _stamp) for x in job.outputs if x.endswith("/checkpoints")}

    def forget(self, job: Job) -> None:
        """Marks the job as not done."""
        (self.folder(job.id) / "record.json").unlink(missing_ok=True)

    def write_error(self, job_id: str, message: str) -> None:
        """Marks the job as failed with an error, so that the scheduler does not retry it."""
        files.write_atomic(self.folder(job_id) / "error.txt", message + "\n")

    def error(self, job_id: str) -> str | None:
        """The message with which the job's last attempt failed, if there is one."""
        file = self.folder(job_id) / "error.txt"
        return file.read_text().strip() if file.exists() else None

    def hashes(self, paths: Iterable[str]) -> Hashes:
        """The current hash of each of these files or folders."""
        return {path: sha256(self.root / path) for path in paths}

    def set_aside(self, job: Job, path: Path, cause: str, into: str = "damaged") -> str:
        """Moves a job's run `into` a folder where nothing deletes it, and returns a notice."""
        folder = files.make_folder(self.root / into)
        # In a bucket a folder exists, as the rename needs, only once it holds something.
        files.write_atomic(folder / "README.txt", "Runs that the sweep has started again.\n")
        places = (folder / f"{path.name}-{number}" for number in itertools.count(1))
        place = next(place for place in places if not place.exists())
        notice = f"{cause} The run is kept as {place.relative_to(self.root)}, and starts again."
        files.write_atomic(files.make_folder(self.folder(job.id)) / "notice.txt", notice + "\n")
        path.rename(place)
        return notice

    def take_notice(self, job_id: str) -> str | None:
        """What `set_aside` has said of a job since this was last asked."""
        if not (file := self.folder(job_id) / "notice.txt").exists():
            return None
        notice = file.read_text().strip()
        file.unlink()
        return notice


def sha256(path: Path) -> str | None:
    """The hash of a file, or of the names and hashes of a folder's entries that are not hidden."""
    return _hash(path, _contents)


def _hash(path: Path, of_file: Callable[[Path], str]) -> str | None:
    if path.is_dir():
        entries = (x for x in files.children(path) if not x.name.startswith("."))
        return digest({entry.name: _hash(entry, of_file) for entry in entries})
    return of_file(path) if path.exists() else None


def _contents(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def _stamp(file: Path) -> str:
    """Its size and time. On a disk that is the time of change, which cannot be set back."""
    facts = file.stat()
    return f"{facts.length} {facts.mtime if files.is_remote(file) else os.stat(file).st_ctime_ns}"
