"""What has been done in a sweep's folder. `ledger/<job>/` has its order, its record and its log."""

import contextlib
import hashlib
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from etils.epath import Path

from stoix_like.core.errors import UsageError
from stoix_like.storage import files
from stoix_like.sweep.graph import Hashes, Job, digest


@dataclass(frozen=True)
class Ledger:
    root: Path

    def folder(self, job_id: str) -> Path:
        return self.root / "ledger" / job_id

    def log(self, job_id: str) -> Path:
        return self.folder(job_id) / "log.txt"

    def write_order(self, job: Job, inputs: Hashes, allowed: Iterable[str]) -> None:
        folder = files.made(self.folder(job.id))
        order = {"job": job.to_json(), "inputs": inputs, "allow": list(allowed)}
        files.write_json(folder / "order.json", order)
        (folder / "error.txt").unlink(missing_ok=True)

    def read_order(self, job_id: str) -> tuple[Job, Hashes, list[str]]:
        order = files.read_document(self.folder(job_id) / "order.json")
        return Job(**order["job"]), order["inputs"], order["allow"]

    def write_record(self, job: Job, inputs: Hashes) -> None:
        outputs = self.hashes(job.outputs)
        record = {"fingerprint": job.fingerprint, "inputs": digest(inputs), "outputs": outputs}
        files.write_json(self.folder(job.id) / "record.json", record)

    def recorded(self, job: Job, inputs: Hashes) -> Hashes | None:
        """The outputs as they were when this very job ended, on these very inputs."""
        record: dict[str, Any] = {}
        with contextlib.suppress(UsageError):  # A damaged record is as good as none.
            if (file := self.folder(job.id) / "record.json").exists():
                record = files.read_document(file)
        same = (record.get("fingerprint"), record.get("inputs")) == (
            job.fingerprint,
            digest(inputs),
        )
        return record["outputs"] if same and isinstance(record.get("outputs"), dict) else None

    def intact(self, job: Job, inputs: Hashes) -> Hashes | None:
        """Likewise, if they are still so."""
        recorded = self.recorded(job, inputs)
        return recorded if recorded and recorded == self.hashes(job.outputs) else None

    def forget(self, job: Job) -> None:
        (self.folder(job.id) / "record.json").unlink(missing_ok=True)

    def write_error(self, job_id: str, message: str) -> None:
        files.write_whole(self.folder(job_id) / "error.txt", message + "\n")

    def error(self, job_id: str) -> str | None:
        file = self.folder(job_id) / "error.txt"
        return file.read_text().strip() if file.exists() else None

    def hashes(self, paths: Iterable[str]) -> Hashes:
        return {path: sha256(self.root / path) for path in paths}

    def set_aside(self, path: Path) -> Path:
        """Moves it to `damaged/`, where nothing ever deletes it."""
        shelf = files.made(self.root / "damaged")
        places = (shelf / f"{path.name}-{number}" for number in itertools.count(1))
        return path.rename(next(place for place in places if not place.exists()))


def sha256(path: Path) -> str | None:
    """A folder's is that of its entries' names and hashes, hidden ones aside."""
    if path.is_dir():
        entries = (x for x in files.children(path) if not x.name.startswith("."))
        return digest({entry.name: sha256(entry) for entry in entries})
    if not path.exists():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
