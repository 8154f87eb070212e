"""A call's reply: the estimate of its size, and its chunks gathered into a whole or into a stream of events."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from tiltlm.openai_api.bodies import Call
from tiltlm.openai_api.replies import Reply
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.outputs import Chunk, Completion
from tiltlm_engine.requests.prepared import PreparedRequest
from tiltlm_engine.requests.request import OPEN_ENDED

DONE = b"data: [DONE]\n\n"
TOKEN, LOGPROB, CHAT_LOGPROB, LIFT, TRACE = 16, 40, 90, 20, 140  # bytes of JSON, for tokens of ordinary length


def fit_reply(call: Call, most: int, requests: Sequence[PreparedRequest]) -> None:
    """Refuses a reply of over `most` bytes. A chat with no `max_tokens` is given as many as fit.

    docs/server.md has the rule for the estimate.
    """
    asked = call.requests[0]
    per_token = TOKEN + _logprob_bytes(asked.logprobs, call.chat) + LIFT * asked.lift + TRACE * asked.trace
    per_token += len(json.dumps(asked.id)) if call.stream and asked.id else 0  # each event repeats it
    per_prompt_token = 0 if asked.prompt_logprobs is None else TOKEN + _logprob_bytes(asked.prompt_logprobs, False)
    copies = call.echo * (1 if asked.logprobs is None else 3)  # of the prompt's text: also `tokens` and `top_logprobs`
    size = 0
    for own in requests:
        fixed = len(own.input_ids) * per_prompt_token + len(json.dumps([own.prompt] * copies + own.warnings))
        if asked.max_tokens == OPEN_ENDED:
            fitting = max((most // asked.n - fixed) // per_token, own.params.min_tokens, 1)
            own.params = dataclasses.replace(own.params, max_tokens=min(own.params.max_tokens, fitting))
        size += asked.n * (fixed + own.params.max_tokens * per_token)
    if size > most:
        advice = "ask for fewer prompts, samples, tokens or logprobs, or run the server with a higher --max-reply"
        message = f"the reply could take {size:,} bytes, and the limit is {most:,}; {advice}"
        raise RequestError("n" if asked.n > 1 else "max_tokens", message, "reply_too_large")


def _logprob_bytes(best: int | None, chat: bool) -> int:
    return 0 if best is None else (best + 1) * (CHAT_LOGPROB if chat else LOGPROB) + LOGPROB


def event(content: dict[str, Any]) -> bytes:
    return b"data: %s\n\n" % json.dumps(content, separators=(",", ":")).encode()


class Answer:
    def __init__(self, call: Call, requests: Sequence[PreparedRequest], model: str) -> None:
        self._call, self._asked = call, call.requests[0]
        self._reply = Reply(model, call.chat, call.echo, call.has_tenant, lambda: requests[0].scope.vocabulary)
        self._head = self._reply.head(self._asked.id, streamed=True)
        self._firsts = {own.handle: place * self._asked.n for place, own in enumerate(requests)}  # of their choices
        self._prepared = [own for own in requests for _ in range(self._asked.n)]  # by choice, as are the next three
        self._offsets = [len(own.prompt) for own in self._prepared]  # of the next token
        self._finished: dict[int, Completion] = {}
        self._unopened = set(range(call.samples if call.chat or call.echo else 0))

    def take(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            if chunk.error:
                raise chunk.error
            if chunk.completion:
                self._finished[self._index(chunk)] = chunk.completion

    def whole(self) -> dict[str, Any]:
        return self._reply.whole([self._finished[index] for index in sorted(self._finished)])

    def events(self, chunks: list[Chunk], join: bool) -> bytes:
        self.take(chunks)
        if join and not (self._asked.lift or self._asked.trace):  # those need each token's text
            chunks = _joined(chunks)
        due = sorted(self._unopened.intersection(map(self._index, chunks))) if self._unopened else []
        self._unopened.difference_update(due)
        choices = [*map(self._opening, due), *map(self._choice, chunks)]
        return b"".join(event({**self._head, "choices": [choice]}) for choice in choices)

    def closing(self) -> bytes:
        usage = {**self._head, "choices": [], **self._reply.closing_fields(list(self._finished.values()))}
        return (event(usage) if self._call.include_usage else b"") + DONE

    def _index(self, chunk: Chunk) -> int:
        return self._firsts[chunk.handle] + chunk.index

    def _opening(self, index: int) -> dict[str, Any]:
        """The role, or the echoed prompt. It is sent with the choice's first chunk, by when the prompt is scored."""
        choice: dict[str, Any] = {"index": index, "logprobs": None, "finish_reason": None}
        if self._call.chat:
            return choice | {"delta": {"role": "assistant", "content": ""}}
        own = self._prepared[index]
        if own.prompt_logprobs and self._asked.logprobs is not None:
            choice["logprobs"] = self._reply.prompt_logprobs(own.prompt, **own.prompt_logprobs.completion_fields())
        return choice | {"text": own.prompt}

    def _choice(self, chunk: Chunk) -> dict[str, Any]:
        offset = self._offsets[index := self._index(chunk)]
        if chunk.logprobs is not None:
            self._offsets[index] = self._reply.offsets(chunk.token_ids, offset)[-1]
        said = {"delta": {"content": chunk.text}} if self._call.chat else {"text": chunk.text}
        return self._reply.choice(index, said, chunk, chunk.completion, offset)


def _joined(chunks: list[Chunk]) -> list[Chunk]:
    """One for each sample."""
    by_sample: dict[tuple[int, int], list[Chunk]] = {}
    for chunk in chunks:
        by_sample.setdefault((chunk.handle, chunk.index), []).append(chunk)
    lists = ["token_ids"] if chunks[0].logprobs is None else ["token_ids", "token_logprobs", "logprobs"]
    joined = []
    for own in by_sample.values():
        parts: dict[str, Any] = {name: [x for chunk in own for x in getattr(chunk, name)] for name in lists}
        joined.append(dataclasses.replace(own[-1], text="".join(chunk.text for chunk in own), **parts))
    return joined
