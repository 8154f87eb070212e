"""Builds the replies to completions and chat completions, with tiltlm's extra fields beside the standard ones."""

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

SAMPLE_FIELDS = "seed", "score", "label", "target", "warnings", "verified", "verify_score", "attempts"
PROMPT_FIELDS = "prompt_token_ids", "prompt_logprobs", "prompt_top_logprobs"
LogprobEntry = tuple[int, float, list[tuple[int, float]]]  # token id, its logprob, and that position's top logprobs


@dataclass(frozen=True)
class ReplyBuilder:
    model: str
    chat: bool
    echo: bool
    has_tenant: bool  # without one, a count of cache hits would leak other clients' prompts
    vocabulary: Callable[[], Vocabulary]  # called only for logprobs

    def header_fields(self, request_id: str | int | None, streamed: bool = False) -> dict[str, Any]:
        random_id = f"{'chatcmpl' if self.chat else 'cmpl'}-{secrets.token_hex(12)}"
        return {
            "id": random_id if request_id is None else str(request_id),
            "object": ("chat.completion" + ".chunk" * streamed) if self.chat else "text_completion",
            "created": int(time.time()),
            "model": self.model,
        }

    def full_response(self, completions: Sequence[Completion]) -> dict[str, Any]:
        """Returns the body of a non-streaming response, with a choice for each completion."""
        choices = []
        for index, completion in enumerate(completions):
            text = completion.prompt * self.echo + completion.text
            content = {"message": _chat_message(completion)} if self.chat else {"text": text}
            choices.append(choice := self.choice(index, content, completion, completion, len(completion.prompt)))
            if self.echo and choice["logprobs"]:
                echoed = self.prompt_logprobs(completion.prompt, *(getattr(completion, name) for name in PROMPT_FIELDS))
                choice["logprobs"] = {name: values + choice["logprobs"][name] for name, values in echoed.items()}
        return {**self.header_fields(completions[0].id), "choices": choices, **self.usage_fields(completions)}

    def choice(
        self, index: int, content: dict[str, Any], output: Chunk | Completion, final: Completion | None, offset: int
    ) -> dict[str, Any]:
        """Returns one entry of `choices`. `offset` counts the characters before `output`, the prompt's included."""
        logprobs = None
        if output.logprobs is not None and self.chat:
            logprobs = {"content": self.chat_logprobs(output)}
        elif output.logprobs is not None:
            offsets = self.text_offsets(output.token_ids, offset)[:-1]
            logprobs = self._text_logprobs(output.token_ids, _logprob_entries(output), offsets)
        extras = self.extra_fields(output, final)
        return {"index": index, **content, "logprobs": logprobs, "finish_reason": output.finish_reason, **extras}

    def extra_fields(self, output: Chunk | Completion, final: Completion | None) -> dict[str, Any]:
        """Returns the fields that OpenAI's format lacks. `final` is the sample, if `output` is the last of it."""
        trace = None if output.trace is None else [choice and dataclasses.asdict(choice) for choice in output.trace]
        extras: dict[str, Any] = {"token_ids": output.token_ids, "token_lifts": output.token_lifts, "trace": trace}
        extras["readings"] = output.readings
        if final:  # the finished sample adds its own fields, and the prompt's logprobs unless they are echoed
            names = SAMPLE_FIELDS if self.echo and output.logprobs is not None else SAMPLE_FIELDS + PROMPT_FIELDS
            extras |= {name: getattr(final, name) for name in names}
        return {name: value for name, value in extras.items() if value is not None}

    def usage_fields(self, completions: Sequence[Completion]) -> dict[str, Any]:
        """Returns a response's `usage`, which counts each prompt once, and its `metadata` if there is any."""
        one_per_prompt, metadata = [sample for sample in completions if not sample.index], completions[0].metadata
        num_prompt = sum(sample.prompt_tokens for sample in one_per_prompt)
        num_output = sum(len(sample.token_ids) for sample in completions)
        # Anonymous clients share a prefix cache, so a count of their hits would leak each other's prompts.
        num_cached = sum(sample.cached_tokens for sample in one_per_prompt) if self.has_tenant else None
        counts = {"prompt_tokens": num_prompt, "completion_tokens": num_output, "total_tokens": num_prompt + num_output}
        usage: dict[str, Any] = counts | {"prompt_tokens_details": {"cached_tokens": num_cached}}
        if self.chat:
            num_reasoning = sum(sample.reasoning_tokens or 0 for sample in completions)
            usage["completion_tokens_details"] = {"reasoning_tokens": num_reasoning}
        return {"usage": usage} | ({} if metadata is None else {"metadata": metadata})

    def prompt_logprobs(
        self, text: str, prompt_token_ids: list[int], prompt_logprobs: list[Any], prompt_top_logprobs: list[Any] | None
    ) -> dict[str, Any]:
        """Returns the `logprobs` object of an echoed prompt, whose first token has no logprob."""
        ids = prompt_token_ids
        entries = list(zip(ids, prompt_logprobs, prompt_top_logprobs or [[]] * len(ids), strict=True))[1:]
        *starts, end = self.text_offsets(ids, 0)
        # Counted from the end, since the text lacks any BOS or space that the tokenizer prepended.
        logprobs = self._text_logprobs(ids, entries, [0, *(max(start + len(text) - end, 0) for start in starts[1:])])
        return logprobs | {name: [None, *logprobs[name]] for name in ("token_logprobs", "top_logprobs")}

    def text_offsets(self, ids: list[int], start: int) -> list[int]:
        """Returns each token's character offset, and then the end. A character is counted at its first byte."""
        lengths = (sum(byte & 0xC0 != 0x80 for byte in self._token_bytes(token)) for token in ids)
        return list(itertools.accumulate(lengths, initial=start))

    def chat_logprobs(self, output: Chunk | Completion) -> list[dict[str, Any]]:
        def describe(token: int, logprob: float) -> dict[str, Any]:
            return {"token": self._token_text(token), "logprob": logprob, "bytes": list(self._token_bytes(token))}

        content = []
        for token, logprob, top in _logprob_entries(output):
            content.append(describe(token, logprob) | {"top_logprobs": [describe(*pair) for pair in top]})
        return content

    def _text_logprobs(self, ids: list[int], entries: list[LogprobEntry], offsets: list[int]) -> dict[str, Any]:
        """Returns the `logprobs` object of /v1/completions, whose top logprobs always include the sampled token."""
        tops = [(*top, (token, logprob)) for token, logprob, top in entries]
        return {
            "tokens": list(map(self._token_text, ids)),
            "token_logprobs": [logprob for _, logprob, _ in entries],
            "top_logprobs": [{self._token_text(token): logprob for token, logprob in top} for top in tops],
            "text_offset": offsets,
        }

    @cached_property
    def _token_bytes(self) -> Callable[[int], bytes]:
        return self.vocabulary().token_bytes

    def _token_text(self, token: int) -> str:
        data = self._token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:  # part of a character
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def chat_delta(chunk: Chunk) -> dict[str, Any]:
    delta: dict[str, Any] = {"content": chunk.text}
    if chunk.reasoning:
        delta["reasoning"] = chunk.reasoning
    if chunk.tool_calls:
        delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(chunk.tool_calls)]
    return delta


def _chat_message(completion: Completion) -> dict[str, Any]:
    message = {"role": "assistant", "content": completion.text, "reasoning": completion.reasoning}
    calls = completion.tool_calls
    return {**message, "content": completion.text or None, "tool_calls": calls} if calls else message


def _logprob_entries(output: Chunk | Completion) -> list[LogprobEntry]:
    """Returns (token id, logprob, top logprobs) for each token. The logprob is clamped, since JSON has no -inf."""
    entries = zip(output.token_ids, output.token_logprobs or (), output.logprobs or (), strict=True)
    return [(token, max(LOWEST, logprob), top) for token, logprob, top in entries]
