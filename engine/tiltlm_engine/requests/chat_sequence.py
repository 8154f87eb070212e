"""The sequence of a chat reply that may hold reasoning and tool calls, whose controls change with its region."""

import hashlib
from typing import Any

from tiltlm_engine.chat.reply_parser import Region
from tiltlm_engine.outputs import Chunk
from tiltlm_engine.requests.prepared import PreparedRequest
from tiltlm_engine.requests.sequence import Sequence, SequenceText


def new_sequence(request: PreparedRequest, index: int) -> Sequence:
    return ChatSequence(request, index) if request.reply_parser else Sequence(request, index)


class ChatSequence(Sequence):
    def __init__(self, request: PreparedRequest, index: int) -> None:
        super().__init__(request, index)
        assert request.reply_parser
        self._parser, self._num_parsed = request.reply_parser.copy(), 0
        self._settled = request.reply_parser, 0  # the parser and the output's length, when no marker was last pending
        self._reasoning_sent = self._text_sent = 0  # characters that have been streamed

    def append(self, token_id: int) -> bool:
        """Adds a token, which may begin a new `phase`. Returns whether it is the last."""
        request, before = self.request, self._parser.region
        self.output_ids.append(token_id)
        if not (is_stop := token_id in request.stop_token_ids):
            self._parser.push(token_id)
        self._num_parsed = len(self.output_ids)
        region = Region.ANSWER if is_stop and before is Region.OPENING else self._parser.region
        if request.has_phases and region is not before and self._change_phase(region):
            return False
        if is_stop or self._parser.stopped or len(self.output_ids) == request.params.max_tokens:
            return True
        if self._parser.is_settled:
            if request.has_phases and (region is Region.OPENING or (region is Region.ANSWER and request.call_matcher)):
                self._settled = self._parser.copy(), len(self.output_ids)
            if request.streams:
                fields = self._take_unsent() | self._token_fields(self._num_sent)
                request.outbox.append(Chunk(handle=request.handle, index=self.index, **fields))
                self._num_sent = len(self.output_ids)
        return False

    def _change_phase(self, region: Region) -> bool:
        """Follows the parser into a region. Returns whether the tokens that led there were dropped.

        They are dropped where the new phase's controls must choose them: the first of an answer, which was drawn
        unsteered to let the model decide whether it reasons or calls a tool; and the marker of a constrained call.
        """
        request = self.request
        if (region := Region.CALLS if region is Region.ANSWER and request.forces_call else region) is self.phase.region:
            return False
        has_header = self._parser.region is Region.ANSWER and self._parser.after_marker
        redraws = not has_header if region is Region.ANSWER else region is Region.CALLS and bool(request.call_matcher)
        if redraws:
            self._parser, self._num_parsed = self._settled
            del (
                self.output_ids[self._num_parsed :],
                self.logprobs[self._num_parsed :],
                self.readings[self._num_parsed :],
            )
        self._settled, self._parser = (self._parser, self._num_parsed), self._parser.copy()
        self.phase = request.phase(region, self._num_parsed, redraws)
        if region is Region.ANSWER and request.constraints:
            self._parser.start_answer()
        return redraws

    def _final_text(self, shown: list[int], is_cut_off: bool) -> SequenceText:
        parser, request = self._parser, self.request
        parser.push_all(shown[self._num_parsed :])
        parser.finish(is_cut_off and not parser.stopped)
        # An id is the same whenever the reply is, and differs between the turns of a chat that share a seed.
        source = f"{request.seed} {self.index} {request.prompt}"
        ids = (hashlib.sha256(f"{i} {source}".encode()).hexdigest()[:24] for i in range(len(parser.calls)))
        calls = [{"id": f"call_{x}", "type": "function", "function": y} for x, y in zip(ids, parser.calls, strict=True)]
        whole = {"text": parser.text, "reasoning": parser.reasoning or None, "tool_calls": calls or None}
        whole_fields = whole | {"reasoning_tokens": parser.reasoning_tokens or None}
        return SequenceText(whole_fields, self._take_unsent() | {"tool_calls": calls or None}, parser.stopped)

    def _take_unsent(self) -> dict[str, Any]:
        reasoning, text = self._parser.reasoning[self._reasoning_sent :], self._parser.text[self._text_sent :]
        self._reasoning_sent, self._text_sent = len(self._parser.reasoning), len(self._parser.text)
        return {"reasoning": reasoning, "text": text}
