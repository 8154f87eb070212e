"""`Request`, the format of both Python arguments and batch lines, with its validation and derived settings."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Annotated, Any

from pydantic import BeforeValidator, PlainValidator

from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.base.fields import Index, Items, Text, Turn, check, defaults, from_mapping, param, refuse
from tiltlm_engine.chat.tools import MAX_TOOLS, Tool, ToolChoice, check_tool, normalise_turn, resolve_tool_choice
from tiltlm_engine.controls.base import MaskControl, ModelControl, control_defaults
from tiltlm_engine.controls.builtin import Control, Probe, as_control
from tiltlm_engine.controls.constraint.control import Constraint, from_response_format
from tiltlm_engine.controls.judge import JudgeControl
from tiltlm_engine.requests.sampling_params import DEFAULT_TOP_K, FALLBACKS, SamplingParams

OPEN_ENDED = 2**62 + 1  # as `max_tokens`: as many as the model, the cache and `max_work` allow
MAX_CONTROLS = 8
NO_TOOLS = ToolChoice({}, False, False, False)


def _check_prompt(prompt: Any) -> str | tuple[int, ...]:
    if isinstance(prompt, str):
        return check("prompt", prompt, Text)
    if not isinstance(prompt, list | tuple) or not prompt:
        refuse("prompt", "text or a list of token ids", prompt)
    if set(map(type, prompt)) == {int} and min(prompt) >= 0:  # the usual case, without a call for each token
        return tuple(prompt)
    return check("prompt", prompt, Items[Index])


def _check_id(value: Any) -> str | int:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError("text or a whole number")
    return value


RequestId = Annotated[str | int | None, PlainValidator(_check_id)]
Controls = Annotated[
    Items[Annotated[Control, PlainValidator(as_control)]], param("How to steer", max_length=MAX_CONTROLS)
]


@dataclass(frozen=True)
class Request(SamplingParams):
    """A prompt or chat turns, with settings and controls. A bad value raises `RequestError`, naming the field."""

    prompt: Annotated[
        str | Sequence[int] | None,
        PlainValidator(_check_prompt),
        param("Text, which gets the tokenizer's own special tokens; or token ids, taken as they are"),
    ] = None
    _: KW_ONLY
    messages: Annotated[
        Items[Annotated[Turn, BeforeValidator(normalise_turn)]] | None,
        param("In place of `prompt`: `{role, content}` turns", min_length=1),
    ] = None
    tools: Annotated[
        Items[Annotated[Tool, PlainValidator(check_tool)]],
        param("Functions that a reply may call", max_length=MAX_TOOLS),
    ] = ()
    tool_choice: Annotated[Any, param('`"none"`, `"auto"`, `"required"`, a function or `allowed_tools`')] = None
    id: Annotated[RequestId, param("Text or a whole number, copied to the result")] = None
    metadata: Annotated[Any, param("Copied to the result")] = None
    response_format: Annotated[
        Mapping[str, Any] | Constraint | None,
        PlainValidator(from_response_format),
        param("OpenAI's field, which adds a constraint"),
    ] = None
    controls: Controls = ()

    def __post_init__(self) -> None:
        if (self.prompt is None) == (self.messages is None):
            raise RequestError("prompt", "give either prompt or messages")
        super().__post_init__()
        _check_combinations(with_fallbacks(self))

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Request":
        """A request from parsed JSON. An unknown field is an error, and a null is a field left out."""
        if not isinstance(data, Mapping):
            raise RequestError(None, f"a request must be an object, not {type(data).__name__}")
        return from_mapping(cls, data)


@dataclass(frozen=True, kw_only=True)
class ServingLimits:
    """What a server or another front end imposes on the requests that it forwards."""

    names_only: bool = False  # whatever the engine's `allow_paths` says
    max_work: int | None = None  # token passes
    streamed: bool = False


def all_defaults() -> dict[str, dict[str, Any]]:
    """Returns the default field values of a request, under "request", and of each type of control."""
    return {"request": defaults(SamplingParams)[""], **control_defaults()}


def hidden_states_request(text: Any) -> Request:
    """A request that only runs a text, token ids, or a chat's turns. It is for `Core.read_hidden_states`."""
    is_chat = isinstance(text, list | tuple) and bool(text) and isinstance(text[0], Mapping)
    return Request.from_dict({"messages" if is_chat else "prompt": text, "max_tokens": 0, "prompt_logprobs": 0})


def with_fallbacks(request: Request) -> Request:
    """Returns a copy in which each unset sampling field has its fallback value."""
    return with_fields(request, **{name: value for name, value in FALLBACKS.items() if getattr(request, name) is None})


def with_fields(request: Request, **fields: Any) -> Request:
    """Returns a copy with these fields, and validates nothing."""
    other = copy.copy(request)
    vars(other).update(fields)
    return other


def copy_request(request: Request, request_id: str | int, prompt: Any = None) -> Request:
    """Returns a copy with another id and optionally another prompt, without validating the other fields again."""
    return with_fields(request, id=request_id, prompt=request.prompt if prompt is None else _check_prompt(prompt))


def _check_combinations(request: Request) -> None:
    if request.max_tokens == 0 and request.prompt_logprobs is None:
        refuse("max_tokens", "at least 1 without prompt_logprobs", 0)
    if request.min_tokens > request.max_tokens:
        refuse("min_tokens", f"at most max_tokens, {request.max_tokens}", request.min_tokens)
    if tool_choice(request).functions:
        if not request.messages:
            raise RequestError("tools", "tools need messages, and not a prompt")
        if name := "num_beams" if request.num_beams > 1 else "unique_first_token" if request.unique_first_token else "":
            raise RequestError(name, f"{name} does not work with tools")
    if request.num_beams > 1 and any(isinstance(control, Probe) for control in request.controls):
        raise RequestError("num_beams", "beams give no readings, so they take a probe only in a vector's when")
    if judge_controls(request)[1:]:
        raise RequestError("controls", "a request takes one Verify at most")
    controls = model_controls(request)
    if conflicts := [type(x).__name__ for x in controls[1:] if type(x) is not type(controls[0]) or not x.combines]:
        names = f"{type(controls[0]).__name__} and {conflicts[0]}"
        raise RequestError("controls", f"a request takes one of {names} at most, since each runs the model itself")
    field = "num_beams" if request.num_beams > 1 else "unique_first_token" if request.unique_first_token else None
    if field and controls:
        name = type(controls[0]).__name__
        raise RequestError(field, f"{field} works with bias controls such as valence, not with {name}")
    if 1 < request.num_beams < request.n and not request.unique_first_token:
        raise RequestError("n", f"n is {request.n}, but num_beams {request.num_beams} finds only so many outputs")


def tool_choice(request: Request) -> ToolChoice:
    if not (request.tools or request.tool_choice):
        return NO_TOOLS
    return resolve_tool_choice(request.tools, request.tool_choice, request.parallel_tool_calls is not False)


def model_controls(request: Request) -> list[ModelControl]:  # those that run the model themselves, like PPLM
    return [control for control in request.controls if isinstance(control, ModelControl)]


def model_control(request: Request) -> ModelControl | None:  # the first control that runs the model itself
    return next(iter(model_controls(request)), None)


def judge_controls(request: Request) -> list[JudgeControl]:  # those that judge finished samples
    return [control for control in request.controls if isinstance(control, JudgeControl)]


def mask_controls(request: Request) -> list[MaskControl]:  # those that restrict which tokens may come next
    return [control for control in (*request.controls, request.response_format) if isinstance(control, MaskControl)]


def continues_last_turn(request: Request) -> bool:
    """Returns whether the output continues the last chat message. One that is empty or has calls never is."""
    if not request.messages or not request.messages[-1]["content"] or "tool_calls" in request.messages[-1]:
        return False
    explicit = request.continue_final_message
    return request.messages[-1]["role"] == "assistant" if explicit is None else explicit


def effective_top_k(request: Request) -> int:
    control = model_control(request)
    return ((control and control.top_k) or DEFAULT_TOP_K) if request.top_k is None else max(request.top_k, 0)


def effective_add_bos(request: Request) -> bool | None:
    """Returns `add_bos`, or True if a model control needs BOS outside a chat. None adds it only to an empty text."""
    # A control's classifier head was trained on text after BOS. In a chat it reads only the reply, so needs none.
    adds = (control := model_control(request)) and control.adds_bos and not request.messages
    return True if request.add_bos is None and adds else request.add_bos


def without_controls(request: Request) -> Request:
    """Returns a copy with no controls, which keeps the `top_k` and `add_bos` defaults that they implied."""
    top_k = effective_top_k(request) if model_control(request) else request.top_k
    return replace(request, controls=(), top_k=top_k, add_bos=effective_add_bos(request))
