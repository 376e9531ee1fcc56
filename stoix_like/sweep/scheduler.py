"""Decides which jobs are ready, hands them to an engine, and records how they end."""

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

SUCCEEDED = ("done", "reused")
PREEMPTED = (128 + signal.SIGTERM, -signal.SIGTERM)
MAX_PREEMPTIONS = 100  # In a row, without progress.


class Scheduler:
    """Runs a graph on an open engine, reusing finished jobs and retrying killed ones.

    `allowed` names the user's modules that jobs may import, and `say` prints a line of progress.
    """

    def __init__(self, graph: Graph, engine: Engine, allowed: Sequence[str], say: Callable) -> None:
        self.graph, self.engine, self.ledger = graph, engine, engine.ledger
        self.statuses: dict[str, str] = {}  # By job: done, reused, failed or skipped.
        self.errors: dict[str, str] = {}
        self.hashes: Hashes = {}
        self._retries, self._allowed, self._say = engine.config.retries, allowed, say
        self._awaited = {job.id: len(job.depends_on) for job in graph.jobs}
        self._dependants = collections.defaultdict(list)
        for job in graph.jobs:
            for other in job.depends_on:
                self._dependants[other].append(job)
        self._unblocked = collections.deque(job for job in graph.jobs if not job.depends_on)
        self._ready: dict[str, collections.deque[Job]] = collections.defaultdict(collections.deque)
        self._running: dict[str, Job] = {}
        self._attempts: collections.Counter = collections.Counter()

    def run(self, check: Callable[[], None]) -> None:
        """Returns when every job has ended. `check` is called often, and may raise to stop."""
        while len(self.statuses) < len(self.graph.jobs):
            while self._unblocked:
                check()
                self._admit(self._unblocked.popleft())
            self._start_what_fits()
            for job_id, status in (endings := self.engine.poll()).items():
                self._handle_exit(self._running.pop(job_id), status)
            check()
            time.sleep(POLL_SECONDS if self._running and not endings else 0)

    def _inputs(self, job: Job) -> Hashes:
        return {path: self.hashes.get(path) for path in job.inputs}

    def _admit(self, job: Job) -> None:
        """Skips, reuses or queues a job whose dependencies have all ended."""
        if job.needs_all and any(self.statuses[x] not in SUCCEEDED for x in job.depends_on):
            self._finish(job, "skipped")
        elif outputs := self.ledger.intact(job, self._inputs(job)):
            self._finish(job, "reused", outputs)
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
                    self._say(f"{'':>{len(self._counter())}} started {job.id}")

    def _handle_exit(self, job: Job, status: int | None) -> None:
        """Finishes or retries a job that exited with `status`, which is None if it was lost.

        Only attempts that end at the same training step count towards the limit on retries.
        """
        outputs = self.ledger.recorded(job, self._inputs(job))
        if status == 0 and outputs:
            self._finish(job, "done", outputs)
            return
        error, preempted = self.ledger.error(job.id), status in PREEMPTED
        attempt = (job.id, self._saved_step(job), preempted)
        self._attempts[attempt] += 1
        limit = MAX_PREEMPTIONS if preempted else self._retries
        how = "was lost" if status is None else f"ended with status {status}"
        if not error and self._attempts[attempt] <= limit:
            self._say(f"{self._counter()} {job.id} {how}, and goes on from its last save")
            self._ready[job.resource].appendleft(job)
            return
        self.errors[job.id] = error or f"it {how} {self._attempts[attempt]} times without progress."
        self._finish(job, "failed")

    def _saved_step(self, job: Job) -> object:
        with contextlib.suppress(UsageError):
            run = RunDirectory(self.ledger.root / job.settings.get("run", ""))
            return (run.read_info() or {}).get("step", 0)
        return 0

    def _finish(self, job: Job, status: str, outputs: Hashes | None = None) -> None:
        """Records a job's final status, and unblocks the jobs that waited only for it."""
        self.statuses[job.id] = status
        self.hashes |= outputs or {}
        if status != "reused":
            self._say(f"{self._counter()} {status:<7} {job.id}")
        for dependant in self._dependants[job.id]:
            self._awaited[dependant.id] -= 1
            if not self._awaited[dependant.id]:
                self._unblocked.append(dependant)

    def _counter(self) -> str:
        total = str(len(self.graph.jobs))
        return f"[{len(self.statuses):>{len(total)}}/{total}]"
