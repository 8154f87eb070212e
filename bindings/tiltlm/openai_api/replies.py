"""Chunks and completions in OpenAI's shapes, with our own fields beside theirs."""

import dataclasses
import json
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tiltlm.server.bodies import Call
from tiltlm_engine.requests.prepared import PreparedRequest
from tiltlm_engine.requests.results import Chunk, Completion

LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for -inf, which JSON lacks
DONE = b"data: [DONE]\n\n"


def event(content: dict[str, Any]) -> bytes:
    return b"data: %s\n\n" % json.dumps(content, separators=(",", ":")).encode()


class Reply:
    def __init__(self, call: Call, requests: Sequence[PreparedRequest], model: str) -> None:
        self._call, self._requests, self._vocabulary = call, requests, requests[0].scope.vocabulary
        request = call.requests[0]
        self._firsts = {
            prepared.handle: place * request.n for place, prepared in enumerate(requests)
        }  # of their choices
        own_id = f"{'chatcmpl' if call.chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._head = {
            "id": own_id if request.id is None else str(request.id),
            "object": ("chat.completion" + ".chunk" * call.stream) if call.chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._last = {} if request.metadata is None else {"metadata": request.metadata}
        self._offsets = [
            len(prepared.prompt) for prepared in requests for _ in range(request.n)
        ]  # of each choice's next token
        self._finished: dict[int, Completion] = {}

    def take(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            if chunk.error:
                raise chunk.error
            if chunk.completion:
                self._finished[self._firsts[chunk.handle] + chunk.index] = chunk.completion

    def whole(self) -> dict[str, Any]:
        choices = []
        for index, completion in sorted(self._finished.items()):
            text = completion.prompt * self._call.echo + completion.text
            said = {"message": {"role": "assistant", "content": text}} if self._call.chat else {"text": text}
            choices.append(self._choice(index, said, completion, completion))
        return {**self._head, "choices": choices, "usage": self._usage(), **self._last}

    def opening(self) -> bytes:
        """A stream's first events: the role, or the echoed prompt."""
        if not (self._call.chat or self._call.echo):
            return b""
        prompts = (prepared.prompt for prepared in self._requests for _ in range(prepared.request.n))
        said = ({"delta": {"role": "assistant", "content": ""}} if self._call.chat else {"text": x} for x in prompts)
        return self._events({"index": i, **x, "logprobs": None, "finish_reason": None} for i, x in enumerate(said))

    def events(self, chunks: list[Chunk], join: bool) -> bytes:
        self.take(chunks)
        if join and not (self._call.requests[0].lift or self._call.requests[0].trace):  # those need each token's text
            chunks = _joined(chunks)
        return self._events(
            self._choice(
                self._firsts[chunk.handle] + chunk.index,
                {"delta": {"content": chunk.text}} if self._call.chat else {"text": chunk.text},
                chunk,
                chunk.completion,
            )
            for chunk in chunks
        )

    def closing(self) -> bytes:
        usage = {**self._head, "choices": [], "usage": self._usage(), **self._last}
        return (event(usage) if self._call.include_usage else b"") + DONE

    def _events(self, choices: Iterable[dict[str, Any]]) -> bytes:
        return b"".join(event({**self._head, "choices": [choice]}) for choice in choices)

    def _choice(
        self, index: int, said: dict[str, Any], part: Chunk | Completion, ended: Completion | None
    ) -> dict[str, Any]:
        logprobs = None
        if part.logprobs is not None:
            logprobs = self._chat_logprobs(part) if self._call.chat else self._text_logprobs(index, part)
        own = {"token_ids": part.token_ids, "token_lifts": part.token_lifts}
        own["trace"] = part.trace and list(map(dataclasses.asdict, part.trace))  # type: ignore[assignment]
        if ended:
            own |= {name: getattr(ended, name) for name in ("seed", "score", "label", "target", "warnings")}
        present = {name: value for name, value in own.items() if value is not None}
        return {"index": index, **said, "logprobs": logprobs, "finish_reason": part.finish_reason, **present}

    def _text_logprobs(self, index: int, part: Chunk | Completion) -> dict[str, Any]:
        offsets, tops = [], []
        for token, logprob, best in _steps(part):
            offsets.append(self._offsets[index])
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in self._vocabulary.token_bytes(token))
            tops.append({self._name(other): value for other, value in (*best, (token, logprob))})
        return {
            "tokens": list(map(self._name, part.token_ids)),
            "token_logprobs": [logprob for _, logprob, _ in _steps(part)],
            "top_logprobs": tops,
            "text_offset": offsets,
        }

    def _chat_logprobs(self, part: Chunk | Completion) -> dict[str, Any]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            return {"token": self._name(token), "logprob": logprob, "bytes": list(self._vocabulary.token_bytes(token))}

        steps = _steps(part)
        return {"content": [entry(x, own) | {"top_logprobs": [entry(*y) for y in best]} for x, own, best in steps]}

    def _name(self, token: int) -> str:
        spelled = self._vocabulary.token_bytes(token)
        try:
            return spelled.decode()
        except UnicodeDecodeError:  # part of a character
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)

    def _usage(self) -> dict[str, Any]:
        prompt = sum(self._finished[first].prompt_tokens for first in self._firsts.values())
        written = sum(len(completion.token_ids) for completion in self._finished.values())
        cached = sum(self._finished[first].cached_tokens for first in self._firsts.values())
        counts = {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written}
        return counts | {"prompt_tokens_details": {"cached_tokens": cached}}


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


def _steps(part: Chunk | Completion) -> Iterator[tuple[int, float, list[tuple[int, float]]]]:
    for token, logprob, best in zip(part.token_ids, part.token_logprobs or (), part.logprobs or (), strict=True):
        yield token, max(LOWEST_LOGPROB, logprob), best
