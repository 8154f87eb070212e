"""`Sequence`: one output of a request. Its tokens and text outlive any slot that it runs in."""

from typing import Any, NamedTuple

import numpy as np

from tiltlm_engine.outputs import Chunk, Completion, TokenLogprobs
from tiltlm_engine.requests.prepared import PreparedRequest
from tiltlm_engine.requests.sampling_params import MAX_SAMPLES
from tiltlm_engine.text.detokenizer import Detokenizer, detokenize


class SequenceText(NamedTuple):
    whole: dict[str, Any]  # fields of the `Completion`
    unsent: dict[str, Any]  # fields of the last `Chunk`
    stopped: bool  # at a stop string


class Sequence:
    """A beam search is one sequence, with a slot for each beam."""

    def __init__(self, request: PreparedRequest, index: int) -> None:
        self.request, self.index = request, index
        self.phase = request.first_phase  # the controls that now act on it
        self.priority = request.handle * MAX_SAMPLES + index  # lower is older
        self.output_ids: list[int] = []  # unless it needs text, its newest tokens are only in the `InputBatch`
        self.logprobs: list[TokenLogprobs] = []  # for each token, if the request asks for them
        self.readings: list[tuple[list[float], list[float]]] = []  # for each token: the probes', and their sums so far
        self.is_filtered = False  # a probe has ended it
        self.hypotheses: list[Chunk] | None = None  # of a beam search that has finished, best first
        self.slots: list[int] = []
        self.finished = False  # its last chunk has been delivered
        self.resumed = False  # after a preemption or a restart
        self.shares_blocks = False  # it has read blocks that another sequence wrote
        self.length_reached = 0  # when it outgrew LongRoPE's short frequencies; a beam search keeps no other trace
        self.size_at_preemption = 0  # KV blocks, or steps in a static batch; it resumes only with this much room
        self._detokenizer: Detokenizer | None = None
        self._pieces: list[str] = []  # the text of each token
        self._num_sent = 0  # tokens that have been streamed

    @property
    def is_unfinished(self) -> bool:
        """Whether it must still run. A beam search that has its `hypotheses` only waits for them to be delivered."""
        return self.request.num_unfinished > 0 and not self.finished and self.hypotheses is None

    def add_readings(self, by_term: np.ndarray) -> bool:
        """Takes the probes' readings for the next token. Returns whether one ends the output before that token."""
        probes, count = self.request.probes, len(self.readings)
        readings, values = by_term[: len(probes)].T.tolist()
        sums = list(map(sum, zip(readings, self.readings[-1][1], strict=True))) if count else readings
        for term, reading, total, value in zip(probes, readings, sums, values, strict=True):
            if (probe := term.probe) and probe.stops and not (count and probe.pool == "prompt"):
                self.is_filtered |= probe.is_met(
                    {"token": reading, "mean": total / (count + 1), "prompt": value}[probe.pool]
                )
        if not self.is_filtered:
            self.readings.append((readings, sums))
        return self.is_filtered

    def append(self, token_id: int) -> bool:
        """Adds a token, detokenises it, and streams it if the request streams. Returns whether it is the last."""
        request, output_ids = self.request, self.output_ids
        self._detokenizer = detokenizer = self._detokenizer or self._new_detokenizer()
        output_ids.append(token_id)
        if token_id in request.stop_token_ids:
            self._pieces.append("")
            return True
        self._pieces.append(text := detokenizer.push(token_id))
        if detokenizer.stopped or len(output_ids) == request.params.max_tokens:
            return True
        if request.streams:
            fields = self._token_fields(self._num_sent)
            request.outbox.append(Chunk(handle=request.handle, index=self.index, text=text, **fields))
            self._num_sent = len(output_ids)
        return False

    def finish(self) -> None:
        if self.request.scores_only:  # max_tokens was 0, so the one token that it sampled is discarded
            self.output_ids, self.logprobs, self._detokenizer, self.is_filtered = [], [], None, False
        self.request.finish([self.last_chunk()])
        self.finished = True

    def last_chunk(self, cancelled: bool = False, score: float | None = None) -> Chunk:
        """The text that has not been streamed yet, with the whole `Completion`."""
        request, params, output_ids = self.request, self.request.params, self.output_ids
        at_stop_token = bool(output_ids) and not cancelled and output_ids[-1] in request.stop_token_ids
        is_forced = len(output_ids) == params.max_tokens and request.forced_eos is not None
        text = self._final_text(output_ids[:-1] if at_stop_token else output_ids, is_cut_off=not at_stop_token)
        ending = "tool_calls" if text.whole.get("tool_calls") else "stop"
        reason = "cancelled" if cancelled else ending if (at_stop_token and not is_forced) or text.stopped else "length"
        reason = "content_filter" if self.is_filtered and not cancelled else reason
        plan, scores = request.plan, request.prompt_logprobs
        completion = Completion(
            id=params.id,
            index=self.index,
            prompt=request.prompt,
            **text.whole,
            prompt_tokens=len(request.input_ids),
            cached_tokens=request.cached_tokens,
            finish_reason=reason,
            seed=request.seed,
            metadata=params.metadata,
            label=plan.head_target.label if plan and plan.head_target else None,
            target=request.sentiment,
            score=score,
            warnings=request.warnings or None,
            **self._token_fields(0),
            **(scores.completion_fields() if scores and not scores.num_missing else {}),
        )
        fields = self._token_fields(self._num_sent)
        fields.update(finish_reason=reason, completion=completion)
        return Chunk(handle=request.handle, index=self.index, **text.unsent, **fields)

    def _final_text(self, shown: list[int], is_cut_off: bool) -> SequenceText:
        """The text of the output's tokens, of which `shown` leaves out a last stop token."""
        if not self._detokenizer:
            text = detokenize(self.request.scope.vocabulary, self.request.continued_ids, shown)
            return SequenceText({"text": text}, {"text": text}, False)
        pieces = [*self._pieces, self._detokenizer.flush()]
        unsent = "".join(pieces[self._num_sent :])
        return SequenceText({"text": "".join(pieces)}, {"text": unsent}, self._detokenizer.stopped)

    def _new_detokenizer(self) -> Detokenizer:
        return Detokenizer(self.request.scope.vocabulary, self.request.continued_ids, self.request.params.stop)

    def _token_fields(self, start: int) -> dict[str, Any]:
        """The fields of a `Chunk` or a `Completion` that have an entry for each token, from `start` on."""
        params, plan, logprobs = self.request.params, self.request.plan, self.logprobs[start:]
        fields: dict[str, Any] = {"token_ids": self.output_ids[start:]}
        if params.logprobs is not None:
            fields["token_logprobs"] = [x.logprob for x in logprobs]
            fields["logprobs"] = [list(x.top) for x in logprobs]
        if probes := self.request.probes:
            by_token = [readings for readings, _ in self.readings[start : len(self.output_ids)]]
            fields["readings"] = [[readings[i] for readings in by_token] for i in range(len(probes))]
        if params.lift:  # a token's lift is how far the controls raised its logprob
            fields["token_lifts"] = [x.lift for x in logprobs]
        if plan and plan.traces:  # a `choice` has PPLM's steered and unsteered candidate tokens, and which was kept
            fields["trace"] = [x.choice for x in logprobs]
        return fields
