"""The limit on a reply's size, which is estimated before any of it is generated. docs/server.md has the rule."""

import json
from collections.abc import Sequence
from dataclasses import replace

from tiltlm.openai_api.bodies import Call
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.requests.limits import OPEN_ENDED
from tiltlm_engine.requests.prepared import PreparedRequest

TOKEN, LOGPROB, CHAT_LOGPROB, LIFT, TRACE = 16, 40, 90, 20, 140  # bytes of JSON, for tokens of ordinary length


def fit_reply(call: Call, most: int, requests: Sequence[PreparedRequest]) -> None:
    """Refuses a reply of over `most` bytes. A chat with no `max_tokens` is given as many as fit."""
    asked = call.requests[0]
    per_token = TOKEN + _logprob_bytes(asked.logprobs, call.chat) + LIFT * asked.lift + TRACE * asked.trace
    per_token += len(json.dumps(asked.id)) if call.stream and asked.id else 0  # each event repeats it
    per_prompt_token = 0 if asked.prompt_logprobs is None else TOKEN + _logprob_bytes(asked.prompt_logprobs, False)
    copies = call.echo * (1 if asked.logprobs is None else 3)  # of the prompt's text: also `tokens` and `top_logprobs`
    size = 0
    for own in requests:
        fixed = len(own.given_ids) * per_prompt_token + len(json.dumps([own.prompt] * copies + own.warnings))
        if asked.max_tokens == OPEN_ENDED:
            fitting = max((most // asked.n - fixed) // per_token, own.request.min_tokens, 1)
            own.request = replace(own.request, max_tokens=min(own.request.max_tokens, fitting))
        size += asked.n * (fixed + own.request.max_tokens * per_token)
    if size > most:
        advice = "ask for fewer prompts, samples, tokens or logprobs, or run the server with a higher --max-reply"
        message = f"the reply could take {size:,} bytes, and the limit is {most:,}; {advice}"
        raise RequestError("n" if asked.n > 1 else "max_tokens", message, "reply_too_large")


def _logprob_bytes(best: int | None, chat: bool) -> int:
    return 0 if best is None else (best + 1) * (CHAT_LOGPROB if chat else LOGPROB) + LOGPROB
