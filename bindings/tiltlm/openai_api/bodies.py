"""An OpenAI request body as our requests. docs/server.md has the mapping."""

import itertools
import json
import re
import reprlib
from dataclasses import dataclass, replace
from typing import Any

from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.base.fields import Flag, Index, Integer, Items, Text, check, refuse
from tiltlm_engine.controls.base import ModelControl
from tiltlm_engine.controls.builtin import LogitBias
from tiltlm_engine.requests.request import OPEN_ENDED, Controls, Request
from tiltlm_engine.requests.sampling_params import MAX_LOGPROBS, MAX_SAMPLES

COMPLETION_TOKENS = 16
METADATA_BRACKETS = 256  # it is written back, which deep nesting would not survive
MOST_VALUES, MOST_STRINGS, MOST_BRACKETS = 1_100_000, 280_000, 50_000
STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
TENANT_FIELDS = ("cache_salt", "user", "safety_identifier", "prompt_cache_key")
UNSUPPORTED: dict[str, tuple[Any, ...]] = {  # each with the values that ask for nothing
    "audio": (),
    "function_call": ("none", "auto"),
    "include_stop_str_in_output": (False,),
    "modalities": (["text"],),
    "moderation": (),
    "prediction": (),
    "prompt_cache_options": (),
    "prompt_cache_retention": (),
    "reasoning_effort": ("none",),
    "service_tier": ("auto", "default"),
    "skip_special_tokens": (True,),
    "store": (False,),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "typical_p": (1,),
    "use_beam_search": (False,),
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

    @property
    def samples(self) -> int:
        return len(self.requests) * self.requests[0].n

    @property
    def has_tenant(self) -> bool:
        return self.requests[0].cache_salt is not None


def read_call(body: bytearray, chat: bool, model: str, ignore_tools: bool) -> Call:
    fields = _json_object(body)
    check_model(fields.pop("model", model), model)
    stream, include_usage = _streaming(fields)
    fields, echo = translated(fields, chat, ignore_tools)
    prompts = [None] if chat else prompts_in(fields["prompt"])
    request = Request.from_dict(with_route_defaults(fields | {"prompt": prompts[0]}))
    if len(prompts) * request.n > MAX_SAMPLES:
        raise RequestError("prompt", f"prompts times n must be at most {MAX_SAMPLES:,}")
    requests = [request, *(replace(request, prompt=prompt) for prompt in prompts[1:])]
    return Call(requests=requests, chat=chat, stream=stream, include_usage=include_usage, echo=echo)


def translated(body: dict[str, Any], chat: bool, ignore_tools: bool) -> tuple[dict[str, Any], bool]:
    """The fields that the body gives, for `with_route_defaults`, and whether it asks for an echo."""
    fields = {name: value for name, value in body.items() if value is not None and name != "parallel_tool_calls"}
    for offer, choice in (("tools", "tool_choice"), ("functions", "function_call")):
        if fields.pop(offer, []) != [] and fields.get(choice) != "none" and not ignore_tools:
            advice = f'set {choice} to "none", or run tiltlm with --ignore-tools'
            raise RequestError(offer, f"{offer} is not supported by this server; {advice}", "unsupported_parameter")
    for name, harmless in UNSUPPORTED.items():
        if name in fields and fields.pop(name) not in harmless:
            raise _unsupported(name)
    if fields.pop("best_of", 1) not in (1, fields.get("n")):
        raise _unsupported("best_of", "best_of other than n")
    _check_metadata(fields.get("metadata"))

    echo = not chat and check("echo", fields.pop("echo", False), Flag)
    if echo and "logprobs" in fields:
        asked = check("logprobs", fields["logprobs"], Index, le=MAX_LOGPROBS)
        if fields.setdefault("prompt_logprobs", asked) != asked:
            raise RequestError("prompt_logprobs", "with echo, prompt_logprobs must equal logprobs; leave it out")
    elif echo and fields.get("max_tokens") == 0:  # which only a request for scores may have
        fields.setdefault("prompt_logprobs", 0)
    wanted, foreign = ("messages", "prompt") if chat else ("prompt", "messages")
    if wanted not in fields or foreign in fields:
        raise RequestError(foreign if foreign in fields else wanted, f"this route takes {wanted}, and no {foreign}")
    return _chat_fields(fields) if chat else fields, echo


def with_route_defaults(given: dict[str, Any]) -> dict[str, Any]:
    """A request's fields."""
    fields = {"max_tokens": OPEN_ENDED if "messages" in given else COMPLETION_TOKENS, **given}
    fields = {name: x for name, x in fields.items() if name not in TENANT_FIELDS} | {"cache_salt": tenant(given)}
    controls = check("controls", fields.get("controls") or [], Controls)
    if (bias := fields.pop("logit_bias", {})) != {}:
        fields["controls"] = [*(fields.get("controls") or ()), {"type": "logit_bias", "bias": _logit_bias(bias).bias}]
    if fields.get("top_p") == 0:
        fields |= {"top_p": 1, "top_k": 1}
    # PPLM's and look-ahead's top-k is part of the method.
    has_own = "top_k" in fields or any(isinstance(x, ModelControl) and x.top_k for x in controls)
    return fields if has_own else fields | {"top_k": 0}


def tenant(fields: dict[str, Any]) -> str | None:
    """The cache salt of a body, which differs if any of `TENANT_FIELDS` does. An empty one names nobody."""
    named = {name: fields[name] for name in TENANT_FIELDS if fields.get(name) not in (None, "")}
    for name in (name for name, value in named.items() if type(value) not in (str, int)):
        refuse(name, "text or a whole number", named[name])
    return json.dumps(named) if named else None


def check_model(asked: Any, served: str) -> None:
    if check("model", asked, Text) != served:
        raise RequestError("model", f"this server runs {served!r}, not {reprlib.repr(asked)}", "model_not_found")


def _logit_bias(bias: Any) -> LogitBias:
    try:
        return LogitBias(bias)
    except RequestError as error:
        raise RequestError("logit_bias", f"logit_{error}") from None


def _chat_fields(fields: dict[str, Any]) -> dict[str, Any]:
    if "max_completion_tokens" in fields:
        most = check("max_completion_tokens", fields.pop("max_completion_tokens"), Integer, ge=1)
        if fields.setdefault("max_tokens", most) != most:
            raise RequestError("max_tokens", "max_tokens and max_completion_tokens differ; give one of them")
    if check("logprobs", fields.pop("logprobs", False), Flag):
        fields["logprobs"] = check("top_logprobs", fields.pop("top_logprobs", 0), Index, le=MAX_LOGPROBS)
    elif fields.pop("top_logprobs", 0):
        raise RequestError("top_logprobs", "top_logprobs needs logprobs to be true")
    turns = [_turn(turn) for turn in check("messages", fields["messages"], Items[dict[str, Any]])]
    if "add_generation_prompt" in fields:  # vLLM's, whose clients turn it off to continue a turn
        continues = not check("add_generation_prompt", fields.pop("add_generation_prompt"), Flag)
        if fields.setdefault("continue_final_message", continues) != continues:
            raise _unsupported("add_generation_prompt", "add_generation_prompt equal to continue_final_message")
    return fields | {"messages": turns}


def _turn(turn: dict[str, Any]) -> dict[str, Any]:
    role, content = turn.get("role"), turn.get("content")
    if role in ("tool", "function") or any(turn.get(key) for key in ("tool_calls", "function_call", "audio")):
        raise _unsupported("messages", "a tool call, its result or audio in messages")
    if isinstance(content, list):
        if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
            raise _unsupported("messages", "content other than text in messages")
        content = "\n".join(check("messages", part.get("text"), Text) for part in content)
    named = {"name": check("messages", turn["name"], Text)} if turn.get("name") else {}
    return {"role": "system" if role == "developer" else role, "content": content, **named}


def prompts_in(prompt: Any) -> list[Any]:
    several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    return prompt if several else [prompt]


def _streaming(fields: dict[str, Any]) -> tuple[bool, bool]:
    stream = check("stream", fields.pop("stream", False), Flag)
    options = check("stream_options", fields.pop("stream_options", {}), dict[str, Any])
    for name in (name for name, value in options.items() if value and name != "include_usage"):
        raise _unsupported("stream_options", f"stream_options' {reprlib.repr(name)}")
    return stream, check("stream_options", options.get("include_usage") or False, Flag)


def _check_metadata(metadata: Any) -> None:
    try:
        text = json.dumps(metadata, allow_nan=False)
    except (ValueError, RecursionError):
        text = None
    if text is None or text.count("[") + text.count("{") > METADATA_BRACKETS:
        raise RequestError("metadata", f"metadata takes finite numbers, and at most {METADATA_BRACKETS} brackets")


def _json_object(body: bytearray) -> dict[str, Any]:
    """Without its nulls. It empties `body`, so that a large one is not held three times over."""
    _check_size(body)
    try:
        text = body.decode(json.detect_encoding(body), "surrogatepass")
        body.clear()
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RequestError(None, f"the body is not JSON: {error}", "invalid_json") from None
    if not isinstance(fields, dict):
        raise RequestError(None, "the body must be a JSON object", "invalid_json")
    return {name: value for name, value in fields.items() if value is not None}


def _check_size(body: bytearray) -> None:
    """Parsed, a body of tiny values would take twenty times its size."""
    if len(body) <= MOST_BRACKETS:
        return
    bare, strings, end = bytearray(), 0, 0
    for found in itertools.islice(STRING.finditer(body), MOST_STRINGS + 1):  # `subn` would hold every piece at once
        bare += body[end : found.start()]
        strings, end = strings + 1, found.end()
    bare += memoryview(body)[end:]
    if strings > MOST_STRINGS or bare.count(b"[") + bare.count(b"{") > MOST_BRACKETS or bare.count(b",") > MOST_VALUES:
        limits = f"{MOST_VALUES:,} values, {MOST_STRINGS:,} strings and {MOST_BRACKETS:,} lists and objects"
        raise RequestError(None, f"the body is past the limits of {limits}", "body_too_large")


def _unsupported(field: str, what: str | None = None) -> RequestError:
    return RequestError(field, f"{what or field} is not supported by this server", "unsupported_parameter")
