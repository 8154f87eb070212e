"""Runs each judge of texts on a thread of its own, so that a slow one delays only the requests that use it."""

import threading
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.controls.base import control_failure
from tiltlm_engine.controls.judge import TextJudge

Owner = TypeVar("Owner")


@dataclass(eq=False)
class Job(Generic[Owner]):
    owner: Owner
    judge: TextJudge
    text: str
    is_cancelled: bool = False


class JudgeThreads(Generic[Owner]):
    """A judge's thread ends when it has no job left, and its OpenMP workers end with it."""

    def __init__(self) -> None:
        self.results: deque[tuple[Job[Owner], float | RequestError]] = deque()
        self._queues: dict[Hashable, deque[Job[Owner]]] = {}  # by the key of each judge that has a thread
        self._changed = threading.Condition()

    def submit(self, jobs: Sequence[Job[Owner]]) -> None:
        """Queues the jobs at once, so that those of one judge make one batch."""
        with self._changed:
            for job in jobs:
                if (key := job.judge.key) not in self._queues:
                    threading.Thread(None, self._run, "tiltlm-judge", [job.judge], daemon=job.judge.may_hang).start()
                    self._queues[key] = deque()
                self._queues[key].append(job)

    def wait(self, seconds: float) -> None:
        """Returns when there is a result, or after `seconds`."""
        with self._changed:
            self._changed.wait_for(lambda: self.results, seconds)

    def _run(self, judge: TextJudge) -> None:
        while jobs := self._take(judge):
            try:
                scores: Sequence[float | RequestError] = judge.scores([job.text for job in jobs])
            except BaseException as error:
                scores = [control_failure("Verify's judge", error)] * len(jobs)
            with self._changed:
                self.results.extend(zip(jobs, scores, strict=True))
                self._changed.notify_all()

    def _take(self, judge: TextJudge) -> list[Job[Owner]]:
        with self._changed:
            queue, jobs = self._queues[judge.key], list[Job[Owner]]()
            while queue and len(jobs) < judge.batch_size:
                if not (job := queue.popleft()).is_cancelled:
                    jobs.append(job)
            if not jobs:
                del self._queues[judge.key]
            return jobs
