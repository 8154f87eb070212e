"""Completions in OpenAI's shapes, with our own fields beside theirs."""

import dataclasses
import itertools
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tiltlm_engine.outputs import Chunk, Completion
from tiltlm_engine.requests.prompt_logprobs import LOWEST
from tiltlm_engine.text.vocabulary import Vocabulary

OF_THE_SAMPLE = "seed", "score", "label", "target", "warnings"
OF_THE_PROMPT = "prompt_token_ids", "prompt_logprobs", "prompt_top_logprobs"
Step = tuple[int, float, list[tuple[int, float]]]  # a token, its log-probability, and the best tokens in its place


@dataclass(frozen=True)
class Reply:
    model: str
    chat: bool
    echo: bool
    has_tenant: bool  # without one, a count of cache hits would tell of other clients' prompts
    vocabulary: Callable[[], Vocabulary]  # called only for log-probabilities

    def head(self, own_id: str | int | None, streamed: bool = False) -> dict[str, Any]:
        made = f"{'chatcmpl' if self.chat else 'cmpl'}-{secrets.token_hex(12)}"
        return {
            "id": made if own_id is None else str(own_id),
            "object": ("chat.completion" + ".chunk" * streamed) if self.chat else "text_completion",
            "created": int(time.time()),
            "model": self.model,
        }

    def whole(self, completions: Sequence[Completion]) -> dict[str, Any]:
        choices = []
        for index, ended in enumerate(completions):
            text = ended.prompt * self.echo + ended.text
            said = {"message": {"role": "assistant", "content": text}} if self.chat else {"text": text}
            choices.append(choice := self.choice(index, said, ended, ended, len(ended.prompt)))
            if self.echo and choice["logprobs"]:
                before = self.prompt_logprobs(ended.prompt, *(getattr(ended, name) for name in OF_THE_PROMPT))
                choice["logprobs"] = {name: own + choice["logprobs"][name] for name, own in before.items()}
        return {**self.head(completions[0].id), "choices": choices, **self.closing_fields(completions)}

    def choice(
        self, index: int, said: dict[str, Any], part: Chunk | Completion, ended: Completion | None, offset: int
    ) -> dict[str, Any]:
        """`offset` is the number of characters before the part, the prompt's included."""
        logprobs = None
        if part.logprobs is not None and self.chat:
            logprobs = self._chat_logprobs(part)
        elif part.logprobs is not None:
            logprobs = self._text_logprobs(part.token_ids, _steps(part), self.offsets(part.token_ids, offset)[:-1])
        trace = None if part.trace is None else list(map(dataclasses.asdict, part.trace))
        own = {"token_ids": part.token_ids, "token_lifts": part.token_lifts, "trace": trace}
        if ended:
            names = OF_THE_SAMPLE if self.echo and logprobs else OF_THE_SAMPLE + OF_THE_PROMPT
            own |= {name: getattr(ended, name) for name in names}
        present = {name: value for name, value in own.items() if value is not None}
        return {"index": index, **said, "logprobs": logprobs, "finish_reason": part.finish_reason, **present}

    def closing_fields(self, completions: Sequence[Completion]) -> dict[str, Any]:
        firsts, metadata = [own for own in completions if not own.index], completions[0].metadata
        prompt, written = sum(own.prompt_tokens for own in firsts), sum(len(own.token_ids) for own in completions)
        counts = {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written}
        hits = sum(own.cached_tokens for own in firsts) if self.has_tenant else None
        usage = counts | {"prompt_tokens_details": {"cached_tokens": hits}}
        return {"usage": usage} | ({} if metadata is None else {"metadata": metadata})

    def prompt_logprobs(
        self, text: str, prompt_token_ids: list[int], prompt_logprobs: list[Any], prompt_top_logprobs: list[Any] | None
    ) -> dict[str, Any]:
        ids = prompt_token_ids
        steps = list(zip(ids, prompt_logprobs, prompt_top_logprobs or [[]] * len(ids), strict=True))[1:]
        *starts, end = self.offsets(ids, 0)
        # Counted from the end, since the text lacks any BOS or space that was put before it.
        listed = self._text_logprobs(ids, steps, [0, *(max(start + len(text) - end, 0) for start in starts[1:])])
        return listed | {name: [None, *listed[name]] for name in ("token_logprobs", "top_logprobs")}

    def _chat_logprobs(self, part: Chunk | Completion) -> dict[str, Any]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            return {"token": self._name(token), "logprob": logprob, "bytes": list(self._token_bytes(token))}

        steps = _steps(part)
        return {"content": [entry(x, own) | {"top_logprobs": [entry(*y) for y in best]} for x, own, best in steps]}

    def offsets(self, ids: list[int], start: int) -> list[int]:
        """Where each token begins, and where the last ends. A character is counted at its first byte."""
        lengths = (sum(byte & 0xC0 != 0x80 for byte in self._token_bytes(token)) for token in ids)
        return list(itertools.accumulate(lengths, initial=start))

    def _text_logprobs(self, ids: list[int], steps: list[Step], offsets: list[int]) -> dict[str, Any]:
        return {
            "tokens": list(map(self._name, ids)),
            "token_logprobs": [logprob for _, logprob, _ in steps],
            "top_logprobs": [{self._name(x): y for x, y in (*best, (token, own))} for token, own, best in steps],
            "text_offset": offsets,
        }

    @cached_property
    def _token_bytes(self) -> Callable[[int], bytes]:
        return self.vocabulary().token_bytes

    def _name(self, token: int) -> str:
        spelled = self._token_bytes(token)
        try:
            return spelled.decode()
        except UnicodeDecodeError:  # part of a character
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)


def _steps(part: Chunk | Completion) -> list[Step]:
    steps = zip(part.token_ids, part.token_logprobs or (), part.logprobs or (), strict=True)
    return [(token, max(LOWEST, logprob), best) for token, logprob, best in steps]
