"""Parses an OpenAI request body into tiltlm requests. docs/server.md has the mapping."""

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

DEFAULT_COMPLETION_TOKENS = 16
MAX_METADATA_BRACKETS = 256  # metadata is serialised back, which fails on deep nesting
MAX_VALUES, MAX_STRINGS, MAX_BRACKETS = 1_100_000, 280_000, 50_000
JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
TENANT_FIELDS = ("cache_salt", "user", "safety_identifier", "prompt_cache_key")
UNSUPPORTED: dict[str, tuple[Any, ...]] = {  # each with the no-op values that are accepted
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
class ApiRequest:
    requests: list[Request]  # one for each prompt
    chat: bool
    stream: bool
    include_usage: bool
    echo: bool

    @property
    def num_choices(self) -> int:
        return len(self.requests) * self.requests[0].n

    @property
    def has_tenant(self) -> bool:
        """Whether the client named itself, as with `user` or `cache_salt`, and so has its own prefix cache entries."""
        return self.requests[0].cache_salt is not None


def parse_request(body: bytearray, chat: bool, model: str, ignore_tools: bool) -> ApiRequest:
    """Parses and validates the body of a completion or chat completion request. It empties `body`."""
    fields = _parse_json_object(body)
    check_model(fields.pop("model", model), model)
    stream, include_usage = _pop_stream_options(fields)
    fields, echo = translate_body(fields, chat, ignore_tools)
    prompts = [None] if chat else split_prompts(fields["prompt"])
    request = Request.from_dict(with_openai_defaults(fields | {"prompt": prompts[0]}))
    if len(prompts) * request.n > MAX_SAMPLES:
        raise RequestError("prompt", f"prompts times n must be at most {MAX_SAMPLES:,}")
    requests = [request, *(replace(request, prompt=prompt) for prompt in prompts[1:])]
    return ApiRequest(requests=requests, chat=chat, stream=stream, include_usage=include_usage, echo=echo)


def translate_body(body: dict[str, Any], chat: bool, ignore_tools: bool) -> tuple[dict[str, Any], bool]:
    """Returns the body's fields under tiltlm's names, and its `echo` flag. Rejects unsupported parameters."""
    fields = {name: value for name, value in body.items() if value is not None and name != "parallel_tool_calls"}
    for name, choice_field in (("tools", "tool_choice"), ("functions", "function_call")):
        if fields.pop(name, []) != [] and fields.get(choice_field) != "none" and not ignore_tools:
            advice = f'set {choice_field} to "none", or run tiltlm with --ignore-tools'
            raise RequestError(name, f"{name} is not supported by this server; {advice}", "unsupported_parameter")
    for name, neutral_values in UNSUPPORTED.items():
        if name in fields and fields.pop(name) not in neutral_values:
            raise _unsupported(name)
    if fields.pop("best_of", 1) not in (1, fields.get("n")):
        raise _unsupported("best_of", "best_of other than n")
    _check_metadata(fields.get("metadata"))

    echo = not chat and check("echo", fields.pop("echo", False), Flag)
    if echo and "logprobs" in fields:
        num_logprobs = check("logprobs", fields["logprobs"], Index, le=MAX_LOGPROBS)
        if fields.setdefault("prompt_logprobs", num_logprobs) != num_logprobs:
            raise RequestError("prompt_logprobs", "with echo, prompt_logprobs must equal logprobs; leave it out")
    elif echo and fields.get("max_tokens") == 0:  # only a scoring request may have max_tokens=0
        fields.setdefault("prompt_logprobs", 0)
    required, forbidden = ("messages", "prompt") if chat else ("prompt", "messages")
    if required not in fields or forbidden in fields:
        culprit = forbidden if forbidden in fields else required
        raise RequestError(culprit, f"this route takes {required}, and no {forbidden}")
    return _translate_chat_fields(fields) if chat else fields, echo


def with_openai_defaults(body: dict[str, Any]) -> dict[str, Any]:
    """Returns `Request` fields from a translated body, with OpenAI's defaults, the cache salt and `logit_bias`."""
    fields = {"max_tokens": OPEN_ENDED if "messages" in body else DEFAULT_COMPLETION_TOKENS, **body}
    fields = {name: value for name, value in fields.items() if name not in TENANT_FIELDS}
    fields["cache_salt"] = tenant_cache_salt(body)
    controls = check("controls", fields.get("controls") or [], Controls)
    if (bias := fields.pop("logit_bias", {})) != {}:
        fields["controls"] = [*(fields.get("controls") or ()), {"type": "logit_bias", "bias": _parse_bias(bias).bias}]
    if fields.get("top_p") == 0:
        fields |= {"top_p": 1, "top_k": 1}
    # OpenAI has no top-k, so it is turned off (0), unless a control such as PPLM samples with its own.
    has_top_k = "top_k" in fields or any(isinstance(control, ModelControl) and control.top_k for control in controls)
    return fields if has_top_k else fields | {"top_k": 0}


def tenant_cache_salt(fields: dict[str, Any]) -> str | None:
    """Returns a cache salt that differs whenever any of `TENANT_FIELDS` does, or None if all are empty."""
    identity = {name: fields[name] for name in TENANT_FIELDS if fields.get(name) not in (None, "")}
    for name in (name for name, value in identity.items() if type(value) not in (str, int)):
        refuse(name, "text or a whole number", identity[name])
    return json.dumps(identity) if identity else None


def check_model(requested: Any, served: str) -> None:
    if check("model", requested, Text) != served:
        raise RequestError("model", f"this server runs {served!r}, not {reprlib.repr(requested)}", "model_not_found")


def _parse_bias(bias: Any) -> LogitBias:
    try:
        return LogitBias(bias)
    except RequestError as error:
        raise RequestError("logit_bias", f"logit_{error}") from None


def _translate_chat_fields(fields: dict[str, Any]) -> dict[str, Any]:
    if "max_completion_tokens" in fields:
        max_tokens = check("max_completion_tokens", fields.pop("max_completion_tokens"), Integer, ge=1)
        if fields.setdefault("max_tokens", max_tokens) != max_tokens:
            raise RequestError("max_tokens", "max_tokens and max_completion_tokens differ; give one of them")
    if check("logprobs", fields.pop("logprobs", False), Flag):
        fields["logprobs"] = check("top_logprobs", fields.pop("top_logprobs", 0), Index, le=MAX_LOGPROBS)
    elif fields.pop("top_logprobs", 0):
        raise RequestError("top_logprobs", "top_logprobs needs logprobs to be true")
    messages = [_translate_message(message) for message in check("messages", fields["messages"], Items[dict[str, Any]])]
    if "add_generation_prompt" in fields:  # vLLM's field, which clients set to false to continue a message
        continues = not check("add_generation_prompt", fields.pop("add_generation_prompt"), Flag)
        if fields.setdefault("continue_final_message", continues) != continues:
            raise _unsupported("add_generation_prompt", "add_generation_prompt equal to continue_final_message")
    return fields | {"messages": messages}


def _translate_message(message: dict[str, Any]) -> dict[str, Any]:
    """Returns an OpenAI message as a chat template takes it. Rejects tool calls and content other than text."""
    role, content = message.get("role"), message.get("content")
    if role in ("tool", "function") or any(message.get(key) for key in ("tool_calls", "function_call", "audio")):
        raise _unsupported("messages", "a tool call, its result or audio in messages")
    if isinstance(content, list):
        if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
            raise _unsupported("messages", "content other than text in messages")
        content = "\n".join(check("messages", part.get("text"), Text) for part in content)
    name_field = {"name": check("messages", message["name"], Text)} if message.get("name") else {}
    return {"role": "system" if role == "developer" else role, "content": content, **name_field}


def split_prompts(prompt: Any) -> list[Any]:
    """Returns the prompts in a `prompt` field, which holds text, token ids, or a list of either."""
    return prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else [prompt]


def _pop_stream_options(fields: dict[str, Any]) -> tuple[bool, bool]:
    stream = check("stream", fields.pop("stream", False), Flag)
    options = check("stream_options", fields.pop("stream_options", {}), dict[str, Any])
    for name in (name for name, value in options.items() if value and name != "include_usage"):
        raise _unsupported("stream_options", f"stream_options' {reprlib.repr(name)}")
    return stream, check("stream_options", options.get("include_usage") or False, Flag)


def _check_metadata(metadata: Any) -> None:
    """Rejects metadata that could not be echoed back as JSON: NaN, infinity, or what may be nested too deeply."""
    try:
        text = json.dumps(metadata, allow_nan=False)
    except (ValueError, RecursionError):
        text = None
    if text is None or text.count("[") + text.count("{") > MAX_METADATA_BRACKETS:
        raise RequestError("metadata", f"metadata takes finite numbers, and at most {MAX_METADATA_BRACKETS} brackets")


def _parse_json_object(body: bytearray) -> dict[str, Any]:
    """Returns the body's non-null fields. It empties `body`, so that a large one is not held in three copies."""
    _check_json_size(body)
    try:
        text = body.decode(json.detect_encoding(body), "surrogatepass")
        body.clear()
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RequestError(None, f"the body is not JSON: {error}", "invalid_json") from None
    if not isinstance(fields, dict):
        raise RequestError(None, "the body must be a JSON object", "invalid_json")
    return {name: value for name, value in fields.items() if value is not None}


def _check_json_size(body: bytearray) -> None:
    """Rejects a body with too many JSON values before it is parsed, which could take twenty times its size."""
    if len(body) <= MAX_BRACKETS:
        return
    outside_strings, num_strings, end = bytearray(), 0, 0
    for match in itertools.islice(JSON_STRING.finditer(body), MAX_STRINGS + 1):  # `subn` would hold every piece at once
        outside_strings += body[end : match.start()]
        num_strings, end = num_strings + 1, match.end()
    outside_strings += memoryview(body)[end:]
    num_brackets = outside_strings.count(b"[") + outside_strings.count(b"{")
    if num_strings > MAX_STRINGS or num_brackets > MAX_BRACKETS or outside_strings.count(b",") > MAX_VALUES:
        limits = f"{MAX_VALUES:,} values, {MAX_STRINGS:,} strings and {MAX_BRACKETS:,} lists and objects"
        raise RequestError(None, f"the body is past the limits of {limits}", "body_too_large")


def _unsupported(field: str, what: str | None = None) -> RequestError:
    return RequestError(field, f"{what or field} is not supported by this server", "unsupported_parameter")
