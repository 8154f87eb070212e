"""An OpenAI request body as our requests. docs/server.md has the mapping."""

import json
import reprlib
from dataclasses import dataclass, replace
from typing import Any

from tiltlm_engine.base import checks
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.controls import LogitBias
from tiltlm_engine.requests.request import MAX_LOGPROBS, MAX_SAMPLES, Request, model_control

COMPLETION_TOKENS = 16
METADATA_BRACKETS = 256  # it is written back, which deep nesting would not survive
NO_EFFECT = ("user", "safety_identifier", "prompt_cache_key", "parallel_tool_calls")
UNSUPPORTED: dict[str, tuple[Any, ...]] = {  # each with the values that ask for nothing
    "audio": (),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"],),
    "moderation": (),
    "prediction": (),
    "prompt_cache_options": (),
    "prompt_cache_retention": (),
    "reasoning_effort": ("none",),
    "response_format": ({"type": "text"},),
    "service_tier": ("auto", "default"),
    "store": (False,),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "verbosity": ("medium",),
    "web_search_options": (),
}


@dataclass(frozen=True, kw_only=True)
class Call:
    requests: list[Request]  # one a prompt
    chat: bool
    stream: bool
    include_usage: bool
    echo: bool
    to_the_end: bool

    @property
    def samples(self) -> int:
        return len(self.requests) * self.requests[0].n


def read_call(body: bytes, chat: bool, model: str) -> Call:
    fields = _json_object(body)
    check_model(fields.pop("model", model), model)
    for name, harmless in UNSUPPORTED.items():
        if name in fields and fields.pop(name) not in harmless:
            raise _unsupported(name)
    for name in NO_EFFECT:
        fields.pop(name, None)
    if fields.pop("best_of", 1) not in (1, fields.get("n")):
        raise _unsupported("best_of", "best_of other than n")
    _check_metadata(fields.get("metadata"))

    stream, include_usage = _streaming(fields)
    echo = not chat and checks.flag("echo", fields.pop("echo", False))
    if echo and "logprobs" in fields:
        raise _unsupported("echo", "echo together with logprobs")
    wanted, foreign = ("messages", "prompt") if chat else ("prompt", "messages")
    if wanted not in fields or foreign in fields:
        raise RequestError(foreign if foreign in fields else wanted, f"this route takes {wanted}, and no {foreign}")
    first, *others = [None] if chat else _prompts(fields["prompt"])
    request = _request(_chat_fields(fields) if chat else {"max_tokens": COMPLETION_TOKENS, **fields, "prompt": first})
    if (1 + len(others)) * request.n > MAX_SAMPLES:
        raise RequestError("prompt", f"prompts times n must be at most {MAX_SAMPLES:,}")
    requests = [request, *(replace(request, prompt=prompt) for prompt in others)]
    to_the_end = chat and "max_tokens" not in fields
    return Call(
        requests=requests, chat=chat, stream=stream, include_usage=include_usage, echo=echo, to_the_end=to_the_end
    )


def check_model(asked: Any, served: str) -> None:
    if checks.text("model", asked) != served:
        raise RequestError("model", f"this server runs {served!r}, not {reprlib.repr(asked)}", "model_not_found")


def _request(fields: dict[str, Any]) -> Request:
    if "logit_bias" in fields and (bias := fields.pop("logit_bias")) != {}:
        fields["controls"] = [*checks.sequence("controls", fields.get("controls", [])), _logit_bias(bias)]
    if fields.get("top_p") == 0:
        fields |= {"top_p": 1, "top_k": 1}
    request = Request.from_dict(fields)
    # PPLM's and look-ahead's top-k is part of the method.
    has_own = (control := model_control(request)) and control.top_k
    return request if "top_k" in fields or has_own else replace(request, top_k=0)


def _logit_bias(bias: Any) -> LogitBias:
    try:
        return LogitBias(bias)
    except RequestError as error:
        raise RequestError("logit_bias", f"logit_{error}") from None


def _chat_fields(fields: dict[str, Any]) -> dict[str, Any]:
    if "max_completion_tokens" in fields:
        most = checks.integer("max_completion_tokens", fields.pop("max_completion_tokens"), 1)
        if fields.setdefault("max_tokens", most) != most:
            raise RequestError("max_tokens", "max_tokens and max_completion_tokens differ; give one of them")
    if checks.flag("logprobs", fields.pop("logprobs", False)):
        fields["logprobs"] = checks.integer("top_logprobs", fields.pop("top_logprobs", 0), 0, MAX_LOGPROBS)
    elif fields.pop("top_logprobs", 0):
        raise RequestError("top_logprobs", "top_logprobs needs logprobs to be true")
    turns = [_turn(turn) for turn in checks.sequence("messages", fields["messages"])]
    return {"max_tokens": 2**62, **fields, "messages": turns}  # the engine finds how many there is room for


def _turn(turn: Any) -> dict[str, Any]:
    if not isinstance(turn, dict):
        checks.refuse("messages", "a list of objects with a role and a content", turn)
    role, content = turn.get("role"), turn.get("content")
    if role in ("tool", "function") or any(turn.get(key) for key in ("tool_calls", "function_call", "audio")):
        raise _unsupported("messages", "a tool call, its result or audio in messages")
    if isinstance(content, list):
        if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
            raise _unsupported("messages", "content other than text in messages")
        content = "\n".join(checks.text("messages", part.get("text")) for part in content)
    named = {"name": checks.text("messages", turn["name"])} if turn.get("name") else {}
    return {"role": "system" if role == "developer" else role, "content": content, **named}


def _prompts(prompt: Any) -> list[Any]:
    several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    return prompt if several else [prompt]


def _streaming(fields: dict[str, Any]) -> tuple[bool, bool]:
    stream, options = checks.flag("stream", fields.pop("stream", False)), fields.pop("stream_options", {})
    if not isinstance(options, dict):
        checks.refuse("stream_options", "an object", options)
    for name in (name for name, value in options.items() if value and name != "include_usage"):
        raise _unsupported("stream_options", f"stream_options' {reprlib.repr(name)}")
    return stream, checks.flag("stream_options", options.get("include_usage") or False)


def _check_metadata(metadata: Any) -> None:
    try:
        text = json.dumps(metadata, allow_nan=False)
    except (ValueError, RecursionError):
        text = None
    if text is None or text.count("[") + text.count("{") > METADATA_BRACKETS:
        raise RequestError("metadata", f"metadata takes finite numbers, and at most {METADATA_BRACKETS} brackets")


def _json_object(body: bytes) -> dict[str, Any]:
    """Without its nulls."""
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise RequestError(None, f"the body is not JSON: {error}", "invalid_json") from None
    if not isinstance(fields, dict):
        raise RequestError(None, "the body must be a JSON object", "invalid_json")
    return {name: value for name, value in fields.items() if value is not None}


def _unsupported(field: str, what: str | None = None) -> RequestError:
    return RequestError(field, f"{what or field} is not supported by this server", "unsupported_parameter")
