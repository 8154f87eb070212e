"""Gathers a call's chunks into its reply: a whole one, or a stream of events."""

import dataclasses
import json
from collections.abc import Iterable, Sequence
from typing import Any

from tiltlm.openai_api.bodies import Call
from tiltlm.openai_api.replies import Reply
from tiltlm_engine.requests.prepared import PreparedRequest
from tiltlm_engine.requests.results import Chunk, Completion

DONE = b"data: [DONE]\n\n"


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
        # An echo with log-probabilities must wait for them.
        self._unechoed = set(range(call.samples if call.echo and self._asked.logprobs is not None else 0))

    def take(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            if chunk.error:
                raise chunk.error
            if chunk.completion:
                self._finished[self._index(chunk)] = chunk.completion

    def whole(self) -> dict[str, Any]:
        return self._reply.whole([self._finished[index] for index in sorted(self._finished)])

    def opening(self) -> bytes:
        """A stream's first events: the role, or the echoed prompt."""
        if self._call.chat:
            said = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
            return self._events({"index": index, **said} for index in range(self._call.samples))
        return self._events(map(self._echo, range(self._call.samples if self._call.echo and not self._unechoed else 0)))

    def events(self, chunks: list[Chunk], join: bool) -> bytes:
        self.take(chunks)
        if join and not (self._asked.lift or self._asked.trace):  # those need each token's text
            chunks = _joined(chunks)
        due = sorted(self._unechoed.intersection(map(self._index, chunks))) if self._unechoed else []
        self._unechoed.difference_update(due)
        return self._events([*map(self._echo, due), *map(self._choice, chunks)])

    def closing(self) -> bytes:
        usage = {**self._head, "choices": [], **self._reply.closing_fields(list(self._finished.values()))}
        return (event(usage) if self._call.include_usage else b"") + DONE

    def _index(self, chunk: Chunk) -> int:
        return self._firsts[chunk.handle] + chunk.index

    def _events(self, choices: Iterable[dict[str, Any]]) -> bytes:
        return b"".join(event({**self._head, "choices": [choice]}) for choice in choices)

    def _echo(self, index: int) -> dict[str, Any]:
        own, logprobs = self._prepared[index], None
        if own.scores and self._asked.logprobs is not None:
            logprobs = self._reply.prompt_logprobs(own.prompt, **own.scores.fields())
        return {"index": index, "text": own.prompt, "logprobs": logprobs, "finish_reason": None}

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
