"""Completions in OpenAI's shapes, with our own fields beside theirs."""

import dataclasses
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tiltlm.openai_api.logprobs import LogprobShapes
from tiltlm_engine.requests.results import Chunk, Completion
from tiltlm_engine.text.vocabulary import Vocabulary

OF_THE_SAMPLE = "seed", "score", "label", "target", "warnings"
OF_THE_PROMPT = "prompt_token_ids", "prompt_logprobs", "prompt_top_logprobs"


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
                before = self.shapes.of_prompt(ended.prompt, **{name: getattr(ended, name) for name in OF_THE_PROMPT})
                choice["logprobs"] = {name: own + choice["logprobs"][name] for name, own in before.items()}
        return {**self.head(completions[0].id), "choices": choices, **self.closing_fields(completions)}

    def choice(
        self, index: int, said: dict[str, Any], part: Chunk | Completion, ended: Completion | None, offset: int
    ) -> dict[str, Any]:
        """`offset` is the number of characters before the part, the prompt's included."""
        logprobs = None
        if part.logprobs is not None:
            logprobs = self.shapes.of_chat(part) if self.chat else self.shapes.of_text(part, offset)
        own = {"token_ids": part.token_ids, "token_lifts": part.token_lifts}
        own["trace"] = part.trace and list(map(dataclasses.asdict, part.trace))  # type: ignore[assignment]
        if ended:
            own |= {
                name: getattr(ended, name)
                for name in (*OF_THE_SAMPLE, *(() if self.echo and logprobs else OF_THE_PROMPT))
            }
        present = {name: value for name, value in own.items() if value is not None}
        return {"index": index, **said, "logprobs": logprobs, "finish_reason": part.finish_reason, **present}

    @property
    def shapes(self) -> LogprobShapes:
        return LogprobShapes(self.vocabulary())

    def closing_fields(self, completions: Sequence[Completion]) -> dict[str, Any]:
        firsts, metadata = [own for own in completions if not own.index], completions[0].metadata
        prompt, written = sum(own.prompt_tokens for own in firsts), sum(len(own.token_ids) for own in completions)
        counts = {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written}
        hits = sum(own.cached_tokens for own in firsts) if self.has_tenant else None
        usage = counts | {"prompt_tokens_details": {"cached_tokens": hits}}
        return {"usage": usage} | ({} if metadata is None else {"metadata": metadata})
