"""Parses an OpenAI request body into tiltlm requests. docs/server.md has the mapping."""

import itertools
import json
import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

from tiltlm.openai_api.chat_fields import translate_chat_fields, translate_tools
from tiltlm.openai_api.errors import unsupported
from tiltlm.openai_api.responses_input import as_chat_body, echoed_fields
from tiltlm_engine.base.errors import RequestError, preview
from tiltlm_engine.base.fields import Flag, Index, Text, check, refuse
from tiltlm_engine.controls.base import ModelControl
from tiltlm_engine.controls.builtin import LogitBias
from tiltlm_engine.requests.request import OPEN_ENDED, Controls, Request
from tiltlm_engine.requests.sampling_params import MAX_LOGPROBS, MAX_SAMPLES

if TYPE_CHECKING:
    from tiltlm.presets import Preset

Url = Literal["/v1/chat/completions", "/v1/completions", "/v1/responses"]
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
    "service_tier": ("auto", "default"),
    "skip_special_tokens": (True,),
    "store": (False,),
    "suffix": ("",),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "web_search_options": (),
}


@dataclass(frozen=True, kw_only=True)
class ApiRequest:
    requests: list[Request]  # one for each prompt
    model: str  # the served model's name, or a preset's
    chat: bool
    stream: bool
    include_usage: bool
    echo: bool
    echoed_fields: dict[str, Any] | None  # what a reply of the Responses API repeats; None on the other routes

    @property
    def num_choices(self) -> int:
        return len(self.requests) * self.requests[0].n

    @property
    def has_tenant(self) -> bool:
        """Whether the client named itself, as with `user` or `cache_salt`, and so has its own prefix cache entries."""
        return self.requests[0].cache_salt is not None


def parse_request(
    body: bytearray, url: Url, model: str, presets: Mapping[str, "Preset"], ignore_tools: bool
) -> ApiRequest:
    """Parses and validates the body of a request to `url`. It empties `body`."""
    fields, chat = parse_json_object(body), url != "/v1/completions"
    check_model(requested := fields.pop("model", model), model, presets)
    stream, include_usage = _pop_stream_options(fields)
    echoed = echoed_fields(fields) if url == "/v1/responses" else None
    fields, echo = translate_body(as_chat_body(fields) if echoed else fields, chat, ignore_tools)
    if requested in presets:
        fields = presets[requested].apply(fields)
    prompts = [None] if chat else split_prompts(fields["prompt"])
    request = Request.from_dict(with_openai_defaults(fields | {"prompt": prompts[0]}))
    if len(prompts) * request.n > MAX_SAMPLES:
        raise RequestError("prompt", f"prompts times n must be at most {MAX_SAMPLES:,}")
    requests = [request, *(replace(request, prompt=prompt) for prompt in prompts[1:])]
    return ApiRequest(
        requests=requests,
        model=requested,
        chat=chat,
        stream=stream,
        include_usage=include_usage,
        echo=echo,
        echoed_fields=echoed,
    )


def translate_body(body: dict[str, Any], chat: bool, ignore_tools: bool) -> tuple[dict[str, Any], bool]:
    """Returns the body's fields under tiltlm's names, and its `echo` flag. Rejects unsupported parameters."""
    fields = translate_tools({name: value for name, value in body.items() if value is not None}, ignore_tools)
    for name, neutral_values in UNSUPPORTED.items():
        if name in fields and fields.pop(name) not in neutral_values:
            raise unsupported(name)
    if fields.pop("best_of", 1) not in (1, fields.get("n")):
        raise unsupported("best_of", "best_of other than n")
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
    return translate_chat_fields(fields) if chat else fields, echo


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


def check_model(requested: Any, served: str, presets: Mapping[str, "Preset"]) -> None:
    if check("model", requested, Text) != served and requested not in presets:
        others = f" and the presets {preview(list(presets))}" if presets else ""
        message = f"this server runs {served!r}{others}, not {reprlib.repr(requested)}"
        raise RequestError("model", message, "model_not_found")


def _parse_bias(bias: Any) -> LogitBias:
    try:
        return LogitBias(bias)
    except RequestError as error:
        raise RequestError("logit_bias", f"logit_{error}") from None


def split_prompts(prompt: Any) -> list[Any]:
    """Returns the prompts in a `prompt` field, which holds text, token ids, or a list of either."""
    return prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else [prompt]


def _pop_stream_options(fields: dict[str, Any]) -> tuple[bool, bool]:
    stream = check("stream", fields.pop("stream", False), Flag)
    options = check("stream_options", fields.pop("stream_options", {}), dict[str, Any])
    for name in (name for name, value in options.items() if value and name != "include_usage"):
        raise unsupported("stream_options", f"stream_options' {reprlib.repr(name)}")
    return stream, check("stream_options", options.get("include_usage") or False, Flag)


def _check_metadata(metadata: Any) -> None:
    """Rejects metadata that could not be echoed back as JSON: NaN, infinity, or what may be nested too deeply."""
    try:
        text = json.dumps(metadata, allow_nan=False)
    except (ValueError, RecursionError):
        text = None
    if text is None or text.count("[") + text.count("{") > MAX_METADATA_BRACKETS:
        raise RequestError("metadata", f"metadata takes finite numbers, and at most {MAX_METADATA_BRACKETS} brackets")


def parse_json_object(body: bytearray) -> dict[str, Any]:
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
