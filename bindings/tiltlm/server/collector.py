"""Turns the engine's chunks into a full response or server-sent events, and limits a response's size."""

import abc
import dataclasses
import json
from collections.abc import Sequence
from itertools import chain
from typing import Any

from tiltlm.openai_api.errors import error_body
from tiltlm.openai_api.parser import ApiRequest
from tiltlm.openai_api.replies import ReplyBuilder, chat_delta
from tiltlm.openai_api.responses_output import ResponseWriter
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.outputs import Chunk, Completion
from tiltlm_engine.requests.prepared import PreparedRequest
from tiltlm_engine.requests.request import OPEN_ENDED

DONE_EVENT = b"data: [DONE]\n\n"
# Estimated bytes of JSON for each token of ordinary length.
TOKEN_BYTES, LOGPROB_BYTES, CHAT_LOGPROB_BYTES, NUMBER_BYTES, TRACE_BYTES = 16, 40, 90, 20, 140
# A stream of the Responses API has the output in its deltas, and again as its text, part, item and response are done.
# It has the request's echoed fields in `response.created`, `response.in_progress` and the last event.
OUTPUT_COPIES, ECHO_COPIES = 5, 3


def limit_response_size(api_request: ApiRequest, max_bytes: int, requests: Sequence[PreparedRequest]) -> None:
    """Rejects a response estimated at over `max_bytes`. A chat with no `max_tokens` gets one that fits instead."""
    params = api_request.requests[0]
    per_token = TOKEN_BYTES + _logprob_bytes(params.logprobs, api_request.chat)
    per_token *= OUTPUT_COPIES if api_request.stream and api_request.echoed_fields else 1
    per_token += NUMBER_BYTES * (params.lift + len(requests[0].probes)) + TRACE_BYTES * params.trace
    per_token += len(json.dumps(params.id)) if api_request.stream and params.id else 0  # each event repeats it
    per_input = 0 if params.prompt_logprobs is None else TOKEN_BYTES + _logprob_bytes(params.prompt_logprobs, False)
    prompt_copies = api_request.echo * (1 if params.logprobs is None else 3)  # also in `tokens` and `top_logprobs`
    echoed = api_request.echoed_fields
    echoed_bytes = len(json.dumps(echoed)) * (ECHO_COPIES if api_request.stream else 1) if echoed else 0
    size = 0
    for request in requests:
        fixed = echoed_bytes + len(request.input_ids) * per_input
        fixed += len(json.dumps([request.prompt] * prompt_copies + request.warnings))
        if params.max_tokens == OPEN_ENDED:
            num_fitting = max((max_bytes // params.n - fixed) // per_token, request.params.min_tokens, 1)
            request.params = dataclasses.replace(request.params, max_tokens=min(request.params.max_tokens, num_fitting))
        size += params.n * (fixed + request.params.max_tokens * per_token)
    advice = "ask for fewer prompts, samples, tokens or logprobs"
    check_reply_size(size, max_bytes, "n" if params.n > 1 else "max_tokens", advice)


def check_reply_size(size: int, max_bytes: int, field: str, advice: str) -> None:
    if size > max_bytes:
        message = f"the reply could take {size:,} bytes, and the limit is {max_bytes:,}; {advice}"
        raise RequestError(field, f"{message}, or run the server with a higher --max-reply", "reply_too_large")


def _logprob_bytes(num_top: int | None, chat: bool) -> int:
    """Estimates the bytes of JSON for one token's logprob and `num_top` alternatives. None means no logprobs."""
    return 0 if num_top is None else (num_top + 1) * (CHAT_LOGPROB_BYTES if chat else LOGPROB_BYTES) + LOGPROB_BYTES


def encode_event(content: dict[str, Any]) -> bytes:
    return b"data: %s\n\n" % json.dumps(content, separators=(",", ":")).encode()


class Collector(abc.ABC):
    """The state of one reply. A subclass gives it an API's format."""

    def __init__(self, api_request: ApiRequest, requests: Sequence[PreparedRequest]) -> None:
        self._api_request, self._params = api_request, api_request.requests[0]
        model, chat, echo = api_request.model, api_request.chat, api_request.echo
        self._builder = ReplyBuilder(model, chat, echo, api_request.has_tenant, lambda: requests[0].scope.vocabulary)
        self._first_choice = {request.handle: index * self._params.n for index, request in enumerate(requests)}
        self._finished: dict[int, Completion] = {}  # by choice: the `n` samples of each prompt in turn

    def add(self, chunks: list[Chunk]) -> None:
        """Stores the completions of final chunks, or raises a chunk's error."""
        for chunk in chunks:
            if chunk.error:
                raise chunk.error
            if chunk.completion:
                self._finished[self._choice_index(chunk)] = chunk.completion

    def stream_events(self, chunks: list[Chunk], merge: bool) -> bytes:
        """Adds the chunks, and returns the events of each chunk or, with `merge`, of each choice."""
        self.add(chunks)
        if merge and not (self._params.lift or self._params.trace):  # per-token diagnostics need separate events
            chunks = _merge_by_choice(chunks)
        return self._chunk_events(chunks)

    @abc.abstractmethod
    def full_response(self) -> dict[str, Any]: ...

    @abc.abstractmethod
    def final_events(self) -> bytes: ...

    @abc.abstractmethod
    def error_events(self, error: RequestError) -> bytes: ...

    @abc.abstractmethod
    def _chunk_events(self, chunks: list[Chunk]) -> bytes: ...

    def _choice_index(self, chunk: Chunk) -> int:
        return self._first_choice[chunk.handle] + chunk.index


def new_collector(api_request: ApiRequest, requests: Sequence[PreparedRequest]) -> Collector:
    return (ResponsesCollector if api_request.echoed_fields else CompletionsCollector)(api_request, requests)


class ResponsesCollector(Collector):
    def __init__(self, api_request: ApiRequest, requests: Sequence[PreparedRequest]) -> None:
        super().__init__(api_request, requests)
        self._writer = ResponseWriter(self._builder, api_request.echoed_fields or {}, self._params.id)

    def full_response(self) -> dict[str, Any]:
        return self._writer.whole(self._finished[0])

    def final_events(self) -> bytes:
        self._writer.finish(self._finished[0])
        return self._take_events()

    def error_events(self, error: RequestError) -> bytes:
        self._writer.fail(error)
        return self._take_events()

    def _chunk_events(self, chunks: list[Chunk]) -> bytes:
        for chunk in chunks:
            self._writer.write(chunk)
        return self._take_events()

    def _take_events(self) -> bytes:
        return b"".join(b"event: %s\n%s" % (x["type"].encode(), encode_event(x)) for x in self._writer.take_events())


class CompletionsCollector(Collector):
    """Collects a completion or a chat completion."""

    def __init__(self, api_request: ApiRequest, requests: Sequence[PreparedRequest]) -> None:
        super().__init__(api_request, requests)
        self._header = self._builder.header_fields(self._params.id, streamed=True)
        self._requests = [request for request in requests for _ in range(self._params.n)]  # by choice index
        self._text_offsets = [len(request.prompt) for request in self._requests]  # of the next token
        has_opening = api_request.chat or api_request.echo
        self._needs_opening = set(range(api_request.num_choices if has_opening else 0))  # role or echo unsent

    def full_response(self) -> dict[str, Any]:
        return self._builder.full_response([self._finished[index] for index in sorted(self._finished)])

    def final_events(self) -> bytes:
        usage = {**self._header, "choices": [], **self._builder.usage_fields(list(self._finished.values()))}
        return (encode_event(usage) if self._api_request.include_usage else b"") + DONE_EVENT

    def error_events(self, error: RequestError) -> bytes:
        return encode_event(error_body(error))

    def _chunk_events(self, chunks: list[Chunk]) -> bytes:
        new = sorted(self._needs_opening.intersection(map(self._choice_index, chunks))) if self._needs_opening else []
        self._needs_opening.difference_update(new)
        choices = [*map(self._opening_choice, new), *map(self._delta_choice, chunks)]
        return b"".join(encode_event({**self._header, "choices": [choice]}) for choice in choices)

    def _opening_choice(self, index: int) -> dict[str, Any]:
        """Returns a choice's role or echoed prompt. It is sent with the first chunk, once the prompt is scored."""
        choice: dict[str, Any] = {"index": index, "logprobs": None, "finish_reason": None}
        if self._api_request.chat:
            return choice | {"delta": {"role": "assistant", "content": ""}}
        request = self._requests[index]
        if (scores := request.prompt_logprobs) and self._params.logprobs is not None:
            choice["logprobs"] = self._builder.prompt_logprobs(request.prompt, **scores.completion_fields())
        return choice | {"text": request.prompt}

    def _delta_choice(self, chunk: Chunk) -> dict[str, Any]:
        """Returns a chunk as a streamed choice, and advances that choice's text offset."""
        offset = self._text_offsets[index := self._choice_index(chunk)]
        if chunk.logprobs is not None:
            self._text_offsets[index] = self._builder.text_offsets(chunk.token_ids, offset)[-1]
        content = {"delta": chat_delta(chunk)} if self._api_request.chat else {"text": chunk.text}
        return self._builder.choice(index, content, chunk, chunk.completion, offset)


def _merge_by_choice(chunks: list[Chunk]) -> list[Chunk]:
    """Returns one chunk for each choice, with the text, reasoning and per-token lists of its chunks concatenated."""
    by_choice: dict[tuple[int, int], list[Chunk]] = {}
    for chunk in chunks:
        by_choice.setdefault((chunk.handle, chunk.index), []).append(chunk)
    names = ["token_ids"] if chunks[0].logprobs is None else ["token_ids", "token_logprobs", "logprobs"]
    merged = []
    for group in by_choice.values():
        lists: dict[str, Any] = {name: [item for chunk in group for item in getattr(chunk, name)] for name in names}
        if group[0].readings:  # by probe
            lists["readings"] = [[*chain(*parts)] for parts in zip(*(x.readings or () for x in group), strict=True)]
        text, reasoning = "".join(chunk.text for chunk in group), "".join(chunk.reasoning for chunk in group)
        merged.append(dataclasses.replace(group[-1], text=text, reasoning=reasoning, **lists))
    return merged
