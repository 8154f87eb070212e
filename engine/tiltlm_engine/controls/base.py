"""The base classes of controls (bias, vector, step, mask, model and output), and the registry of their JSON types."""

import contextlib
import dataclasses
import functools
import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Protocol, Self, TypeVar

import numpy as np
from pydantic import PlainValidator
from torch import Tensor

from tiltlm_engine.assets.registry import Assets, HeadSource
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.base.fields import Flag, Index, Number, Params, Text, check, defaults, from_mapping, param, refuse
from tiltlm_engine.controls.executor import ControlPlan
from tiltlm_engine.models.decoder import CausalLM
from tiltlm_engine.models.steering import VectorTerm
from tiltlm_engine.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class Scope:
    """What a control may read: the vocabulary, the assets and the prompt."""

    vocabulary: Vocabulary
    assets: Assets
    prompt: str | None = None  # the request's text; a bias control gets it only if it `reads_prompt`


@dataclass(frozen=True)
class RowView:
    """One sequence as a step control sees it."""

    prompt_ids: Sequence[int]
    output_ids: Sequence[int]
    state: Any


@dataclass(frozen=True, eq=False)
class DecayRule:
    sentiments: np.ndarray  # float32, by token id: its sentiment toward the target, by which it decays the bias
    negation_roles: np.ndarray  # likewise: whether it starts, keeps or ends a negation


@dataclass(frozen=True)
class Control(Params, ABC):
    """Subclass `BiasControl` or `StepControl`, as a frozen dataclass."""


@dataclass(frozen=True, kw_only=True)
class BiasControl(Control):
    """Adds `strength` times a fixed vector to the logits, inside the fused sampling kernel."""

    strength: Annotated[Number, param("Multiplies the bias")] = 1.0
    once: Annotated[Flag, param("No bonus for a word that is already in the text")] = False
    _skips_reply_start: ClassVar[bool] = False  # it favours mid-sentence words, so not a chat reply's first token

    @property
    def reads_prompt(self) -> bool:  # `once` is the setting that gives no bonus to a word already in the text
        """Whether this logit bias is computed from the prompt. If so, `once` counts only the output's words as used."""
        return False

    @abstractmethod
    def bias_row(self, scope: Scope) -> Tensor:
        """One value for each of `scope.vocabulary.size` tokens; -inf bans a token."""

    def bias_key(self, scope: Scope) -> Hashable:
        """Controls of one class with equal keys share one vector, computed once."""
        names = [field.name for field in dataclasses.fields(self)]
        if "__dataclass_fields__" not in vars(type(self)):  # a plain subclass's own attributes are not fields
            names += vars(self).keys() - names
        return frozenset((x, _hashable(getattr(self, x))) for x in names if x not in ("strength", "once")), scope.prompt

    def _decay_rule(self, scope: Scope) -> DecayRule | None:
        """Returns how generated tokens weaken the bias, or None if they do not. Equal `bias_key`s need equal rules."""
        return None

    def _warnings(self, scope: Scope, has_effect: bool) -> list[str]:
        """Returns warnings for the user. `has_effect` is false if the bias is the same for every token."""
        return [] if has_effect else [f"{type(self).__name__} has no effect: it gives every token the same bias"]


@dataclass(frozen=True)
class VectorControl(Control):
    """Changes or reads the decoder layers' outputs, inside the ordinary forward pass."""

    @abstractmethod
    def term(self, scope: Scope, prompt_tokens: int) -> VectorTerm:
        """Returns the steering directions by layer, their strength and the first position that they act on."""


def resolve_layers(layers: Sequence[int], num_layers: int, field: str = "layers") -> list[int]:
    """Numbers each block from the start, where a negative one counts from the end."""
    if outside := [layer for layer in layers if not -num_layers <= layer < num_layers]:
        raise RequestError(field, f"{field} has {outside[0]}, but this model's blocks end at {num_layers - 1}")
    return [layer % num_layers for layer in layers]


@dataclass(frozen=True)
class StepControl(Control):
    """Adjusts the logits at every step, after the penalties and before the bias."""

    def start(self, scope: Scope) -> Any:
        """Returns a new sequence's state."""
        return None

    @abstractmethod
    def adjust(self, logits: Tensor, rows: Sequence[RowView]) -> Tensor:
        """New float32 logits [len(rows), V] for all rows that carry an equal control. It must not change a state."""

    def advance(self, state: Any, token: int) -> Any:
        """Returns the state after `token` was sampled."""
        return state


@dataclass(frozen=True)
class OutputContext:
    """What a mask control must know about where a request's output begins and ends."""

    before: str  # the text that the output continues
    eos: frozenset[int]
    stop_token_ids: frozenset[int]  # every token that ends the output
    stop: Sequence[str]


@dataclass(frozen=True)
class TokenMask:
    bitmask: np.ndarray  # int32 words over the logits' width: token t is allowed if bit t % 32 of word t // 32 is set
    must_stop: bool = False  # even before `min_tokens`
    penalised_ids: np.ndarray | None = None  # token ids whose logits fall by `penalty`
    penalty: float = 0.0


class Matcher(Protocol):
    """One sequence's state under a mask control. Its methods may raise `RequestError`."""

    def next_mask(self, is_last: bool) -> TokenMask:
        """Returns the tokens that may come next. `is_last` means that the output ends after that token."""

    def advance(self, token: int) -> None: ...  # tells a token mask's matcher which token was sampled

    def copy(self) -> Self: ...  # an independent matcher in the same state, for a sequence that forks


@dataclass(frozen=True)
class MaskControl(Control):
    """Gives the allowed tokens at every step. The sampling kernel applies that, so no other control overrules it."""

    @abstractmethod
    def matcher(self, scope: Scope, output: OutputContext) -> Matcher:
        """Returns a new output's state machine, which gives each step's allowed tokens. Slow compiling belongs here."""


@dataclass(frozen=True, kw_only=True)
class PlanScope(Scope):
    prompt_ids: list[int]
    temperature: float
    trace: bool
    model: CausalLM
    encode: Callable[[Any], list[int]]  # tokenises text or chat turns in the same way as the prompt
    others: Sequence[Any]  # the request's further controls of this class


@dataclass(frozen=True)
class ModelControl(Control):
    """Runs the model again at every step, so it needs the fast path. A request has one class of them at most."""

    adds_bos: ClassVar[bool] = True  # by default, before a prompt that is text
    combines: ClassVar[bool] = False  # a request may have several, and the first plans for all

    @property
    def top_k(self) -> int | None:
        """The default `top_k` of its requests, or None for the usual one."""
        return None

    @abstractmethod
    def plan(self, scope: PlanScope) -> ControlPlan:
        """Resolves a model control for one request: the executor that runs it, and the passes and cache it needs."""


def _check_label(value: Any) -> str | int:  # a classifier head's class, by name or by index
    return check("label", value, Text if isinstance(value, str) else Index)


Label = Annotated[str | int | None, PlainValidator(_check_label)]


@dataclass(frozen=True, kw_only=True)
class HeadControl(ModelControl):
    head: Annotated[HeadSource | None, param("A path, a name or a `Head`. Left out: the packaged one")] = None
    label: Annotated[Label, param("The head's class, by name or index")] = None


@dataclass(frozen=True)
class OutputControl(Control):
    """Acts on finished outputs, and on no step. A request has one at most."""


KINDS = (BiasControl, VectorControl, StepControl, MaskControl, ModelControl, OutputControl)


def _hashable(value: Any) -> Hashable:
    if isinstance(value, Mapping):
        return frozenset((key, _hashable(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    return value if isinstance(value, Hashable) else object()  # equal to nothing, so never shared


_TYPES: dict[str, type[Control]] = {}
ControlClass = TypeVar("ControlClass", bound=type[Control])


def register_control(name: str) -> Callable[[ControlClass], ControlClass]:
    """A class decorator that makes `{"type": name, ...}` build this control."""

    def register(kind: ControlClass) -> ControlClass:
        if not issubclass(kind, KINDS):
            raise TypeError(f"{kind.__name__} must subclass BiasControl or StepControl")
        existing = _TYPES.get(name, kind)
        if (existing.__module__, existing.__qualname__) != (kind.__module__, kind.__qualname__):
            raise ValueError(f"the control type {name!r} is taken by {existing.__module__}.{existing.__qualname__}")
        _TYPES[name] = kind
        return kind

    return register


def as_control(value: Any) -> Control:
    """Returns a control unchanged, or builds the one that a JSON object describes."""
    if isinstance(value, KINDS):
        return value
    if not isinstance(value, Mapping):
        refuse("controls", "a list of controls, or of objects with a type", value)
    fields = dict(value)
    name = fields.pop("type", None)
    if not isinstance(name, str) or name not in _TYPES:
        refuse("type", f"a control's type ({', '.join(sorted(_TYPES))})", name)
    with control_errors(_TYPES[name]):
        try:
            return from_mapping(_TYPES[name], fields)
        except RequestError:
            raise
        except (TypeError, ValueError) as error:
            raise RequestError("controls", f"{name}: {error}") from error


def defaults_key(control: Mapping[str, Any]) -> str | None:
    """Returns the key in `control_defaults()` for this JSON control, such as "niwf" or "pplm:bag"."""
    kind = _TYPES.get(name) if isinstance(name := control.get("type"), str) else None
    return f"{name}:{kind._defaults_variant(control)}".removesuffix(":") if kind else None


def control_defaults() -> dict[str, dict[str, Any]]:  # the field defaults by type, or type and variant: "pplm:bag"
    return {
        f"{name}:{variant}".removesuffix(":"): values
        for name, kind in _TYPES.items()
        for variant, values in defaults(kind).items()
    }


def type_name(control: Control) -> str:
    return next((name for name, kind in _TYPES.items() if kind is type(control)), type(control).__name__)


def reads_prompt(control: Control) -> bool:  # whether its logit bias is computed from the request's prompt
    with control_errors(type(control)):
        return isinstance(control, BiasControl) and bool(control.reads_prompt)


@contextlib.contextmanager
def control_errors(kind: type) -> Iterator[None]:
    """Turns anything that the `with` body raises into a `RequestError` that names this control class."""
    try:
        yield
    except BaseException as error:
        raise control_failure(kind, error)  # noqa: B904 (it sets the cause)


def control_failure(kind: type | str, error: BaseException) -> RequestError:
    """Returns the request's error for anything that its control raised, even `SystemExit`. Re-raises Ctrl-C."""
    if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
        raise error
    if isinstance(error, RequestError) and error.code in ("invalid_request", "control_failed"):
        return error
    description = type(error).__name__
    with contextlib.suppress(Exception):  # a user's `__repr__` may raise too
        description = repr(error)
    failure = RequestError("controls", f"{getattr(kind, '__name__', kind)} raised {description}", "control_failed")
    failure.__cause__ = error
    return failure


@functools.lru_cache(64)
def warn_once(message: str) -> str:
    """Logs the message unless it was logged recently, and returns it for a result's `warnings`."""
    logging.getLogger("tiltlm").warning("%s", message)
    return message
