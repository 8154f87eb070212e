"""Rejection sampling, as a policy that tells the core which requests to run in a judged request's place.

Each attempt is an ordinary request that delivers to this policy, and so is a head's reading of a text. The core
preempts, restarts and recovers them as it does any other, and the prefix cache gives them the prompt's blocks.
"""

import hashlib
import math
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from tiltlm_engine.assets.heads import HeadTarget
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.controls.head_score import HeadScore, PendingScore
from tiltlm_engine.controls.judge import Verification
from tiltlm_engine.controls.judge_threads import Job, JudgeThreads
from tiltlm_engine.outputs import Chunk
from tiltlm_engine.requests.prepared import PreparedRequest
from tiltlm_engine.requests.request import Request, with_fields
from tiltlm_engine.requests.sequence import Sequence

IDLE_WAIT_SECONDS = 0.005  # the longest that a step with nothing to run waits for a judge
Prepare = Callable[[Request], PreparedRequest]


@dataclass(eq=False)
class Output:
    """One of a judged request's `n` outputs, until it is delivered."""

    request: PreparedRequest
    verification: Verification
    index: int
    attempts: int = 0  # that have finished
    latest: Chunk | None = None
    best: Chunk | None = None
    best_score: float = -math.inf  # also of an attempt with no text
    child: int | None = None  # the handle of the request that it waits for


@dataclass
class Child:
    outputs: dict[int, Output]  # by the index of the child's output that each waits for
    score: PendingScore | None = None  # if it is a head's reading


@dataclass
class Update:
    added: list[PreparedRequest] = field(default_factory=list)
    cancelled: list[int] = field(default_factory=list)  # handles


class Resampler:
    def __init__(self, handles: Iterator[int], positions: int) -> None:
        self.requests: dict[int, PreparedRequest] = {}  # the judged ones, by handle. The core never runs these
        self.jobs: dict[Output, Job[Output]] = {}  # that judges' threads have yet to score
        self._handles, self._positions = handles, positions
        self._outputs: dict[int, dict[int, Output]] = {}  # by handle and index
        self._children: dict[int, Child] = {}  # by handle
        self._inbox: list[Chunk] = []  # the children's outbox
        self._threads = JudgeThreads[Output]()

    def add(self, request: PreparedRequest) -> PreparedRequest:
        """Returns the request to run: this one or, if it is judged, its first attempts."""
        if not (verification := request.verification):
            return request
        # Without a prefix cache, a salt of its own lets its attempts share blocks with each other alone.
        request.prefix_cache_salt = request.prefix_cache_salt or secrets.token_bytes(32)
        outputs = {index: Output(request, verification, index) for index in range(request.params.n)}
        self.requests[request.handle], self._outputs[request.handle] = request, outputs
        return self._adopt(replace(request, handle=next(self._handles), verification=None), Child(dict(outputs)))

    def advance(self, prepare: Prepare) -> Update:
        """Has the finished attempts judged, and delivers or draws again each output whose score has come."""
        update, jobs = Update(), list[Job[Output]]()
        chunks, self._inbox[:] = self._inbox[:], []
        for chunk in chunks:
            child = self._children.get(chunk.handle)
            if not child or not (output := child.outputs.pop(chunk.index, None)):  # its request has ended
                continue
            if not child.outputs:
                del self._children[chunk.handle]
            if chunk.error or child.score:
                self._score(output, chunk.error or child.score.probability(), update)  # type: ignore[union-attr]
            elif job := self._judge(output, chunk, prepare, update):
                jobs.append(job)
        self._threads.submit(jobs)
        while self._threads.results:
            job, score = self._threads.results.popleft()
            if self.jobs.pop(job.owner, None):
                self._score(job.owner, score, update)
        update.added = [request for request in update.added if request.handle in self._children]
        return update

    def wait(self) -> None:
        """Sleeps briefly, or until a judge has a score. Thread-safe."""
        self._threads.wait(IDLE_WAIT_SECONDS)

    def cancel(self, handle: int) -> list[int]:
        """Ends a judged request, and returns the handles to cancel. Its outputs are empty, as none has passed."""
        if not (request := self.requests.get(handle)):
            return []
        empty = replace(request, prompt_logprobs=None)
        return self._end(
            request, lambda x: _with_verdict(Sequence(empty, x.index).last_chunk(cancelled=True), x, False)
        )

    def _judge(self, output: Output, chunk: Chunk, prepare: Prepare, update: Update) -> Job[Output] | None:
        """Starts to judge a finished attempt. Returns the job, if a judge's thread must run it."""
        request, verification, completion = output.request, output.verification, chunk.completion
        assert completion
        if not output.attempts:
            request.cached_tokens = completion.cached_tokens
        output.attempts, output.latest, text = output.attempts + 1, chunk, verification.prefix + completion.text
        if completion.tool_calls:  # which are no answer to judge
            output.best, output.best_score = chunk, -math.inf
            self._deliver(output, None)
        elif not completion.text.strip():  # the prompt alone must not pass for it
            self._score(output, None, update)
        elif isinstance(verification.judge, HeadTarget):
            try:
                update.added.append(self._head_request(output, verification.judge, text, prepare))
            except RequestError as error:
                self._score(output, error, update)
        else:
            self.jobs[output] = Job(output, verification.judge, text)
            return self.jobs[output]
        return None

    def _score(self, output: Output, score: float | RequestError | None, update: Update) -> None:
        """Takes the judge's score of the latest attempt, which is None if that has no text."""
        request, verification = output.request, output.verification
        if isinstance(score, float) and math.isnan(score):
            score = RequestError(None, "Verify's judge gave a score that is NaN", "control_failed")
        if isinstance(score, RequestError):
            error = score
            update.cancelled += self._end(request, lambda x: request.error_chunk(error, x.index))
            return
        score = -math.inf if score is None else 1 - score if verification.avoids else score
        if score > output.best_score or not output.best:
            output.best, output.best_score = output.latest, score
        if score >= verification.min_score or output.attempts == request.max_attempts:
            self._deliver(output, score >= verification.min_score)
        else:
            update.added.append(self._next_attempt(output))

    def _next_attempt(self, output: Output) -> PreparedRequest:
        request = output.request
        seed = hashlib.sha256(f"{request.seed} {output.index} {output.attempts}".encode()).digest()[:6]
        attempt = replace(
            request.boosted(output.verification.strength_factor(output.attempts)),
            handle=next(self._handles),
            params=with_fields(request.params, n=1),
            seed=int.from_bytes(seed),
            verification=None,
        )
        return self._adopt(attempt, Child({0: output}))

    def _head_request(self, output: Output, target: HeadTarget, text: str, prepare: Prepare) -> PreparedRequest:
        """Reads a text as in training a head: after BOS, and with no control. A long text keeps its end."""
        vocabulary, score = output.request.scope.vocabulary, PendingScore()
        ids = vocabulary.with_bos(vocabulary.encode_prompt(text))
        del ids[1 : max(len(ids) - self._positions + 2, 1)]
        reading = prepare(Request(ids, max_tokens=1, temperature=0, controls=[HeadScore(target, score)]))
        reading.scores_only, reading.prefix_cache_salt = True, output.request.prefix_cache_salt
        return self._adopt(reading, Child({0: output}, score))

    def _adopt(self, request: PreparedRequest, child: Child) -> PreparedRequest:
        """Makes a new request deliver its whole outputs here."""
        request.outbox, request.streams, request.num_unfinished = self._inbox, False, len(child.outputs)
        request.cached_tokens, self._children[request.handle] = 0, child
        for output in child.outputs.values():
            output.child = request.handle
        return request

    def _deliver(self, output: Output, verified: bool | None) -> None:
        assert output.best
        handle = (request := output.request).handle
        del self._outputs[handle][output.index]
        request.finish([_with_verdict(output.best, output, verified)])
        if not self._outputs[handle]:
            del self._outputs[handle], self.requests[handle]

    def _end(self, request: PreparedRequest, last_chunk: Callable[[Output], Chunk]) -> list[int]:
        """Gives each undelivered output its last chunk, and returns the handles of the children that must stop."""
        outputs = list(self._outputs.pop(request.handle).values())
        del self.requests[request.handle]
        for output in outputs:
            output.best_score = -math.inf
            if job := self.jobs.pop(output, None):
                job.is_cancelled = True
        request.finish(list(map(last_chunk, outputs)))
        children = sorted(self._children.keys() & {output.child for output in outputs})
        for handle in children:
            del self._children[handle]
        return children


def _with_verdict(chunk: Chunk, output: Output, verified: bool | None) -> Chunk:
    """An attempt's last chunk, as that of the judged request's own output."""
    assert chunk.completion
    completion = replace(
        chunk.completion,
        index=output.index,
        seed=output.request.seed,
        cached_tokens=output.request.cached_tokens,
        verified=verified,
        verify_score=output.best_score if math.isfinite(output.best_score) else None,
        attempts=output.attempts,
    )
    return replace(chunk, handle=output.request.handle, index=output.index, completion=completion)
