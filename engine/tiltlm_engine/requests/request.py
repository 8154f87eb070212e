"""The one request format, for Python arguments and lines of a batch file alike."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from tiltlm_engine.base import checks
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.controls import Control, as_control
from tiltlm_engine.controls.base import MaskControl, ModelControl
from tiltlm_engine.controls.constraint.control import Constraint, from_response_format

MAX_SAMPLES, MAX_LOGPROBS, MAX_CONTROLS, MAX_STOPS, MAX_BEAMS = 1024, 20, 8, 16, 64
MAX_STOP_TOKENS, DEFAULT_TOP_K = 256, 50


class _DefaultInt(int):
    """A default that can be told from the same number given, since a checkpoint's settings may replace it."""


class _DefaultFloat(float):
    pass


_DEFAULTS = _DefaultInt, _DefaultFloat
_32, _ONE, _ZERO, _UNIT = _DefaultInt(32), _DefaultInt(1), _DefaultInt(0), _DefaultFloat(1)


@dataclass(frozen=True)
class Request:
    """A prompt or chat turns, with settings and controls. A bad value raises `RequestError`, naming the field."""

    prompt: str | Sequence[int] | None = None
    _: KW_ONLY
    messages: Sequence[Mapping[str, Any]] | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    continue_final_message: bool | None = None  # by default, if it is the assistant's
    add_bos: bool | None = None
    id: str | int | None = None
    metadata: Any = None
    max_tokens: int = _32
    n: int = 1
    seed: int | None = None
    temperature: float = _UNIT
    top_k: int | None = None  # left to the method: 50, or a PPLM or look-ahead control's own
    top_p: float = _UNIT
    min_p: float = 0.0
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    min_tokens: int = _ZERO
    repetition_penalty: float = _UNIT
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    num_beams: int = _ONE
    length_penalty: float | None = None  # the checkpoint's, or 1
    unique_first_token: bool = False
    lift: bool = False
    trace: bool = False
    cache_salt: str | None = None  # only requests with equal salts share cached pages
    response_format: Mapping[str, Any] | Constraint | None = None  # OpenAI's, which is kept as a constraint
    controls: Sequence[Control] = ()

    def __post_init__(self) -> None:
        if (self.prompt is None) == (self.messages is None):
            raise RequestError("prompt", "give either prompt or messages")
        if isinstance(self.id, bool) or not isinstance(self.id, str | int | None):
            checks.refuse("id", "text or a whole number", self.id)
        max_tokens = checks.integer("max_tokens", self.max_tokens, int(self.prompt_logprobs is None))
        stop_tokens = () if self.stop_token_ids is None else self.stop_token_ids
        checked = dict(  # noqa: C408
            prompt=None if self.prompt is None else _prompt(self.prompt),
            messages=None if self.messages is None else checks.turns("messages", self.messages),
            chat_template_kwargs=_template_variables(self.chat_template_kwargs),
            continue_final_message=None
            if (continues := self.continue_final_message) is None
            else checks.flag("continue_final_message", continues),
            add_bos=None if self.add_bos is None else checks.flag("add_bos", self.add_bos),
            max_tokens=max_tokens,
            n=checks.integer("n", self.n, 1, MAX_SAMPLES),
            seed=None if self.seed is None else checks.integer("seed", self.seed, -(2**63), 2**64 - 1),
            temperature=checks.number("temperature", self.temperature, 0),
            top_k=None if self.top_k is None else max(checks.integer("top_k", self.top_k, -1), 0),
            top_p=checks.number("top_p", self.top_p, 0, 1, above=True),
            min_p=checks.number("min_p", self.min_p, 0, 1),
            stop_token_ids=tuple(
                checks.integer("stop_token_ids", token, 0)
                for token in checks.sequence("stop_token_ids", stop_tokens, MAX_STOP_TOKENS)
            ),
            stop=checks.texts("stop", () if self.stop is None else self.stop, MAX_STOPS),
            ignore_eos=checks.flag("ignore_eos", self.ignore_eos),
            min_tokens=checks.integer("min_tokens", self.min_tokens, 0, max_tokens),
            repetition_penalty=checks.number("repetition_penalty", self.repetition_penalty, 0, above=True),
            presence_penalty=checks.number("presence_penalty", self.presence_penalty, -2, 2),
            frequency_penalty=checks.number("frequency_penalty", self.frequency_penalty, -2, 2),
            logprobs=None if self.logprobs is None else checks.integer("logprobs", self.logprobs, 0, MAX_LOGPROBS),
            prompt_logprobs=None
            if (best := self.prompt_logprobs) is None
            else checks.integer("prompt_logprobs", best, 0, MAX_LOGPROBS),
            num_beams=checks.integer("num_beams", self.num_beams, 1, MAX_BEAMS),
            length_penalty=None
            if (penalty := self.length_penalty) is None
            else checks.number("length_penalty", penalty, -9, 9),
            unique_first_token=checks.flag("unique_first_token", self.unique_first_token),
            lift=checks.flag("lift", self.lift),
            trace=checks.flag("trace", self.trace),
            cache_salt=None if self.cache_salt is None else checks.text("cache_salt", self.cache_salt),
            response_format=from_response_format(self.response_format),
            controls=tuple(map(as_control, checks.sequence("controls", self.controls or (), MAX_CONTROLS))),
        )
        checks.settle(
            self, **{name: value for name, value in checked.items() if not isinstance(getattr(self, name), _DEFAULTS)}
        )
        _check_together(self)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Request":
        """A request from parsed JSON. An unknown field is an error, and a null is a field left out."""
        if not isinstance(data, Mapping):
            raise RequestError(None, f"a request must be an object, not {type(data).__name__}")
        return cls(**checks.given_fields(cls, data))


def variant(request: Request, own_id: str | int, prompt: Any = None) -> Request:
    """With another id and perhaps another prompt, and without checking every field again."""
    other = copy.copy(request)
    vars(other).update(id=own_id, prompt=request.prompt if prompt is None else _prompt(prompt))
    return other


def is_given(request: Request, field: str) -> bool:
    value = getattr(request, field)
    return value is not None and not isinstance(value, _DEFAULTS)


def _check_together(request: Request) -> None:
    own = model_controls(request)
    if foreign := [type(x).__name__ for x in own[1:] if type(x) is not type(own[0]) or not x.combines]:
        names = f"{type(own[0]).__name__} and {foreign[0]}"
        raise RequestError("controls", f"a request takes one of {names} at most, since each runs the model itself")
    field = "num_beams" if request.num_beams > 1 else "unique_first_token" if request.unique_first_token else None
    if field and (control := model_control(request)):
        raise RequestError(
            field, f"{field} works with bias controls such as valence, not with {type(control).__name__}"
        )
    if 1 < request.num_beams < request.n and not request.unique_first_token:
        raise RequestError("n", f"n is {request.n}, but num_beams {request.num_beams} finds only so many outputs")


def model_controls(request: Request) -> list[ModelControl]:
    return [control for control in request.controls if isinstance(control, ModelControl)]


def model_control(request: Request) -> ModelControl | None:
    return next(iter(model_controls(request)), None)


def mask_controls(request: Request) -> list[MaskControl]:
    return [control for control in (*request.controls, request.response_format) if isinstance(control, MaskControl)]


def continues_a_turn(request: Request) -> bool:
    """An empty last turn gives nothing to continue, and is left to the template's own opening of a reply."""
    if not request.messages or not request.messages[-1]["content"]:
        return False
    given = request.continue_final_message
    return request.messages[-1]["role"] == "assistant" if given is None else given


def searches_or_samples(request: Request) -> int:
    """One search gives all `n` outputs, unless each must begin with a token of its own."""
    return 1 if request.num_beams > 1 and not request.unique_first_token else request.n


def effective_top_k(request: Request) -> int:
    control = model_control(request)
    return ((control and control.top_k) or DEFAULT_TOP_K) if request.top_k is None else request.top_k


def wants_bos(request: Request) -> bool | None:
    """None leaves it to whether the text is empty. A head was trained on text after BOS, but judges no template."""
    adds = (control := model_control(request)) and control.adds_bos and not request.messages
    return True if request.add_bos is None and adds else request.add_bos


def unsteered(request: Request) -> Request:
    """Without its controls, but with the defaults that they brought."""
    top_k = effective_top_k(request) if model_control(request) else request.top_k
    return replace(request, controls=(), top_k=top_k, add_bos=wants_bos(request))


def _template_variables(given: Any) -> dict[str, Any] | None:
    if given is not None and not (isinstance(given, Mapping) and all(isinstance(name, str) for name in given)):
        checks.refuse("chat_template_kwargs", 'an object, such as {"enable_thinking": false}', given)
    return dict(given) if given else None


def _prompt(prompt: Any) -> str | tuple[int, ...]:
    if isinstance(prompt, str):
        return checks.text("prompt", prompt)
    if not isinstance(prompt, list | tuple) or not prompt:
        checks.refuse("prompt", "text or a list of token ids", prompt)
    if set(map(type, prompt)) == {int} and min(prompt) >= 0:  # the usual case, without a call for each token
        return tuple(prompt)
    return tuple(checks.integer("prompt", token, 0) for token in prompt)
