"""One sample's tokens and text, which outlast any slot that it has, and the chunks that tell of them."""

from typing import Any

from tiltlm_engine.base.drawn import Drawn
from tiltlm_engine.requests.prepared import PreparedRequest
from tiltlm_engine.requests.results import Chunk, Completion
from tiltlm_engine.requests.sampling_params import MAX_SAMPLES
from tiltlm_engine.text.stream import TextStream, whole_text


class Sample:
    """A beam search is one sample with a slot for each beam."""

    def __init__(self, prepared: PreparedRequest, index: int) -> None:
        self.prepared, self.index = prepared, index
        self.age = prepared.handle * MAX_SAMPLES + index  # lower is older
        self.output: list[int] = []  # while it runs unwatched, the newest tokens are only in its slot
        self.reports: list[Drawn] = []  # for each token, if the request asks for any
        self.found: list[Chunk] | None = None  # by a search that has ended, best first
        self.sent = 0  # tokens in the inbox
        self.ended = False  # its last chunk is in the inbox
        self.slots: list[int] = []
        self.resumed = False
        self.borrowed = False  # it has read pages that it did not fill
        self.room = 0  # what it gave up when it was last preempted, in its scheduler's unit
        self._stream: TextStream | None = None
        self._pieces: list[str] = []

    @property
    def is_open(self) -> bool:
        return self.prepared.unfinished > 0 and not self.ended and self.found is None

    @property
    def second_context(self) -> list[int]:
        """As of its admission. Empty unless its plan has a second prompt."""
        return [*second, *self.output] if (second := self.prepared.second_prompt) else []

    def push(self, token: int) -> bool:
        """Take a token into the text, and send it if there is a reader. True if it is the last."""
        prepared, output = self.prepared, self.output
        self._stream = stream = self._stream or prepared.text_stream()
        output.append(token)
        if token in prepared.ends:
            self._pieces.append("")
            return True
        self._pieces.append(text := stream.push(token))
        if stream.stopped or len(output) == prepared.request.max_tokens:
            return True
        if prepared.has_reader:
            fields = self._token_fields(self.sent)
            prepared.inbox.append(Chunk(handle=prepared.handle, index=self.index, text=text, **fields))
            self.sent = len(output)
        return False

    def finish(self) -> None:
        if not self.prepared.writes:
            self.output, self.reports, self._stream = [], [], None
        self.prepared.finish([self.last_chunk()])
        self.ended = True

    def last_chunk(self, cancelled: bool = False, score: float | None = None) -> Chunk:
        prepared, request, output = self.prepared, self.prepared.request, self.output
        at_eos = bool(output) and not cancelled and output[-1] in prepared.ends
        if self._stream:
            pieces = [*self._pieces, self._stream.flush()]
            text, unsent = "".join(pieces), "".join(pieces[self.sent :])
        else:
            text = unsent = whole_text(
                prepared.scope.vocabulary, prepared.continued_ids, output[:-1] if at_eos else output
            )
        chose_to = at_eos and not (len(output) == request.max_tokens and prepared.forced_last is not None)
        stopped = chose_to or (self._stream and self._stream.stopped)
        plan, reason = prepared.plan, "cancelled" if cancelled else "stop" if stopped else "length"
        completion = Completion(
            id=request.id,
            index=self.index,
            prompt=prepared.prompt,
            text=text,
            prompt_tokens=len(prepared.given_ids),
            cached_tokens=prepared.cached_tokens,
            finish_reason=reason,
            seed=prepared.seed,
            metadata=request.metadata,
            label=plan.aim.label if plan and plan.aim else None,
            target=prepared.target,
            score=score,
            warnings=prepared.warnings or None,
            **self._token_fields(0),
            **(prepared.scores.fields() if prepared.scores and not prepared.scores.missing else {}),
        )
        fields = self._token_fields(self.sent)
        return Chunk(
            handle=prepared.handle, index=self.index, text=unsent, finish_reason=reason, completion=completion, **fields
        )

    def _token_fields(self, start: int) -> dict[str, Any]:
        request, plan, reports = self.prepared.request, self.prepared.plan, self.reports[start:]
        fields: dict[str, Any] = {"token_ids": self.output[start:]}
        if request.logprobs is not None:
            fields["token_logprobs"] = [report.logprob for report in reports]
            fields["logprobs"] = [list(report.best) for report in reports]
        if request.lift:
            fields["token_lifts"] = [report.lift for report in reports]
        if plan and plan.traces:
            fields["trace"] = [report.choice for report in reports]
        return fields
