"""Decides which jobs are ready, hands them to an engine, and notes how they end."""

import collections
import contextlib
import signal
import time
from collections.abc import Callable, Sequence

from stoix_like.core.errors import UsageError
from stoix_like.platform.signals import POLL_SECONDS
from stoix_like.storage.run_directory import RunDirectory
from stoix_like.sweep.engines.base import Engine
from stoix_like.sweep.graph import Graph, Hashes, Job
from stoix_like.sweep.ledger import Ledger

SUCCEEDED = ("done", "reused")
PREEMPTED = (128 + signal.SIGTERM, -signal.SIGTERM)
MAX_PREEMPTIONS = 100  # In a row, without progress.


class Scheduler:
    def __init__(
        self,
        graph: Graph,
        ledger: Ledger,
        engine: Engine,
        retries: int,
        allowed: Sequence[str],
        say: Callable[[str], None],
    ) -> None:
        self.graph, self.ledger, self.engine = graph, ledger, engine
        self.statuses: dict[str, str] = {}  # Of jobs that have ended: also `failed` or `skipped`.
        self.errors: dict[str, str] = {}
        self.hashes: Hashes = {}
        self._retries, self._allowed, self._say = retries, allowed, say
        self._awaited = {job.id: len(job.depends_on) for job in graph.jobs}
        self._dependants = collections.defaultdict(list)
        for job in graph.jobs:
            for other in job.depends_on:
                self._dependants[other].append(job)
        self._unblocked = collections.deque(job for job in graph.jobs if not job.depends_on)
        self._ready: dict[str, collections.deque[Job]] = collections.defaultdict(collections.deque)
        self._running: dict[str, Job] = {}
        self._setbacks: collections.Counter = collections.Counter()

    def run(self, check: Callable[[], None]) -> None:
        """`check` may raise, to stop."""
        while len(self.statuses) < len(self.graph.jobs):
            while self._unblocked:
                check()
                self._admit(self._unblocked.popleft())
            self._start_what_fits()
            for job_id, status in (endings := self.engine.poll()).items():
                self._ended(self._running.pop(job_id), status)
            check()
            time.sleep(POLL_SECONDS if self._running and not endings else 0)

    def _inputs(self, job: Job) -> Hashes:
        return {path: self.hashes.get(path) for path in job.inputs}

    def _admit(self, job: Job) -> None:
        if job.needs_all and any(self.statuses[x] not in SUCCEEDED for x in job.depends_on):
            self._settle(job, "skipped")
        elif outputs := self.ledger.intact(job, self._inputs(job)):
            self._settle(job, "reused", outputs)
        elif job.depends_on:  # First, so that a population's results come as soon as they can.
            self._ready[job.resource].appendleft(job)
        else:
            self._ready[job.resource].append(job)

    def _start_what_fits(self) -> None:
        for resource in sorted(self._ready, reverse=True):  # The short jobs first.
            queue, cap = self._ready[resource], self.engine.caps[resource]
            busy = sum(job.resource == resource for job in self._running.values())
            while queue and busy < cap and self.engine.has_room():
                job, busy = queue.popleft(), busy + 1
                self.ledger.write_order(job, self._inputs(job), self._allowed)
                self.engine.start(job)
                self._running[job.id] = job
                if job.kind == "train":
                    self._say(f"{'':>{len(self._tally())}} started {job.id}")

    def _ended(self, job: Job, status: int | None) -> None:
        """`status` is None where the engine lost the job."""
        outputs = self.ledger.recorded(job, self._inputs(job))
        if status == 0 and outputs:
            self._settle(job, "done", outputs)
            return
        error, preempted = self.ledger.error(job.id), status in PREEMPTED
        setback = (job.id, self._progress(job), preempted)
        self._setbacks[setback] += 1
        how = "was lost" if status is None else f"ended with status {status}"
        if not error and self._setbacks[setback] <= (
            MAX_PREEMPTIONS if preempted else self._retries
        ):
            self._say(f"{self._tally()} {job.id} {how}, and goes on from its last save")
            self._ready[job.resource].appendleft(job)
            return
        self.errors[job.id] = error or f"it {how} {self._setbacks[setback]} times without progress."
        self._settle(job, "failed")

    def _progress(self, job: Job) -> object:
        with contextlib.suppress(UsageError):
            run = RunDirectory(self.ledger.root / job.settings.get("run", ""))
            return (run.read_info() or {}).get("step", 0)
        return 0

    def _settle(self, job: Job, status: str, outputs: Hashes | None = None) -> None:
        self.statuses[job.id] = status
        self.hashes |= outputs or {}
        if status != "reused":
            self._say(f"{self._tally()} {status:<7} {job.id}")
        for dependant in self._dependants[job.id]:
            self._awaited[dependant.id] -= 1
            if not self._awaited[dependant.id]:
                self._unblocked.append(dependant)

    def _tally(self) -> str:
        total = str(len(self.graph.jobs))
        return f"[{len(self.statuses):>{len(total)}}/{total}]"
