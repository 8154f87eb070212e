"""The `Constraint` control: restricts the output to a JSON Schema, a regex, choices or a grammar, with llguidance."""

import functools
import json
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator

from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.base.fields import Items, Phrase, Text, param, refuse
from tiltlm_engine.controls.base import MaskControl, Matcher, OutputContext, Scope, TokenMask, register_control
from tiltlm_engine.controls.constraint import compiler
from tiltlm_engine.controls.constraint.sources import rewrite_source
from tiltlm_engine.text.vocabulary import Vocabulary, logit_width
from tiltlm_kernels.sampling.bias import num_mask_words

MAX_BYTES = 256 << 10
WRAPPERS = ("json_schema", "schema", "function", "parameters", "input_schema")  # of response formats and of tools
ASSERTIONS = {"type", "properties", "items", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}
ANNOTATIONS = {"$schema", "$id", "$comment", "title", "description", "default", "examples"}
_compact_json = functools.partial(json.dumps, allow_nan=False, ensure_ascii=False, separators=(",", ":"))
CACHED_GRAMMARS, REASON_LENGTH = 32, 400
MIN_TRIAL_LENGTH = 2048  # characters. A shorter source cannot nest deeply enough to overflow the stack
TRIAL_SECONDS = 10
REASONS = {  # in place of llguidance's own, which are obscure or advise options that it alone has
    "NoExtension": "no text can meet it",
    "coerce_one_of": "a text might fit two branches of a oneOf; give each a required constant tag, or use anyOf",
    "limits.initial_lexer_fuel": "its regular expressions are too complex",
    "Current row": "over 2,000 alternatives are open; use an enum, an UPPERCASE terminal or left recursion for them",
}
_compilers: weakref.WeakKeyDictionary[Vocabulary, Callable[[str, str], Any]] = weakref.WeakKeyDictionary()
_compilers_lock = threading.Lock()


def _check_schema(value: Any) -> Any:
    """Returns a JSON Schema as a plain copy, taken out of any response-format or tool wrapper."""
    value = value.model_json_schema() if hasattr(value, "model_json_schema") else value
    try:
        text = value if isinstance(value, str) else _compact_json(value)
        schema = json.loads(_check_size("json_schema", text))
    except RequestError:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError("json_schema", f"json_schema is not JSON: {error}") from None
    if not isinstance(schema, dict):
        refuse("json_schema", "an object", schema)
    while schema.keys() - ANNOTATIONS and (ASSERTIONS.isdisjoint(schema) or schema.get("type") in WRAPPERS):
        if not (inner := [schema[key] for key in WRAPPERS if isinstance(schema.get(key), dict)]):
            raise RequestError("json_schema", 'json_schema would allow almost any JSON; give it a "type"')
        schema = inner[0]
    return schema


def _check_size(field: str, text: str) -> str:
    if len(text) > MAX_BYTES or len(text.encode()) > MAX_BYTES:
        raise RequestError(field, f"{field} is larger than the limit of {MAX_BYTES >> 10} KiB")
    return text


@register_control("constraint")
@dataclass(frozen=True, kw_only=True)
class Constraint(MaskControl):
    """Give one of the four. An output that ends by itself then matches it as a whole."""

    json_schema: Annotated[
        Any, AfterValidator(_check_schema), param("A JSON Schema, its text, or a pydantic model")
    ] = None
    regex: Annotated[Text | None, param("A regular expression, in Rust's syntax")] = None
    choices: Annotated[Items[Phrase] | None, param("The possible texts", min_length=1, max_length=MAX_BYTES)] = None
    grammar: Annotated[Text | None, param("A grammar, in Lark's syntax or llama.cpp's GBNF")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self._given_fields) != 1:
            raise RequestError("controls", "Constraint takes exactly one of json_schema, regex, choices and grammar")
        _check_size(self._given_fields[0], self.regex or self.grammar or "".join(self.choices or ()))

    @property
    def _given_fields(self) -> list[str]:  # which of json_schema, regex, choices and grammar were given
        return [field.name for field in fields(Constraint) if getattr(self, field.name) is not None]

    def matcher(self, scope: Scope, output: OutputContext) -> Matcher:
        [field] = self._given_fields
        source, vocabulary = getattr(self, field), scope.vocabulary
        with _compilers_lock:
            if vocabulary not in _compilers:
                compile_source = functools.partial(_compile, _llguidance_tokenizer(vocabulary, output.eos))
                _compilers[vocabulary] = functools.lru_cache(CACHED_GRAMMARS)(compile_source)
        matcher = _compilers[vocabulary](field, source if isinstance(source, str) else _compact_json(source))
        if isinstance(matcher, str):
            raise _constraint_error(field, matcher)
        return GrammarMatcher(matcher, field, num_mask_words(logit_width(vocabulary.size)))


def from_response_format(value: Any) -> Constraint | None:
    """Converts OpenAI's `response_format` to a constraint. A schema is always enforced, whatever `strict` says."""
    if value is None or isinstance(value, Constraint):
        return value
    kind = value.get("type") if isinstance(value, Mapping) else None
    if kind == "text":
        return None
    wrapper = value if kind == "json_object" else value.get("json_schema") if kind == "json_schema" else None
    if not isinstance(wrapper, Mapping) or (kind == "json_schema" and wrapper.get("schema") is None):
        expected = 'of the type "text", "json_object", or "json_schema" with a json_schema that has a schema'
        refuse("response_format", expected, value)
    try:
        return Constraint(json_schema={"type": "object"} if wrapper.get("schema") is None else wrapper["schema"])
    except RequestError as error:
        raise RequestError("response_format", f"response_format's {error}") from None


@dataclass(frozen=True)
class GrammarMatcher:
    inner: Any  # an `LLMatcher`
    field: str
    mask_words: int

    def next_mask(self, is_last: bool) -> TokenMask:
        mask = np.frombuffer(self.inner.compute_bitmask(), np.int32)[: self.mask_words]
        if self.inner.is_error():
            raise _constraint_error(self.field, self.inner.get_error(), "control_failed")
        return TokenMask(mask, must_stop=self.inner.is_stopped())

    def advance(self, token: int) -> None:
        self.inner.consume_token(token)

    def copy(self) -> "GrammarMatcher":
        return replace(self, inner=self.inner.deep_copy())


def _llguidance_tokenizer(vocabulary: Vocabulary, eos: frozenset[int]) -> Any:
    from llguidance.hf import from_tokenizer

    if not eos:
        raise RequestError("controls", "a constraint needs an end-of-text token, and this model has none")
    try:
        return from_tokenizer(vocabulary.tokenizer, logit_width(vocabulary.tokenizer_size), sorted(eos))
    except ValueError as error:
        raise RequestError("controls", f"a constraint cannot work with this model's tokenizer: {error}") from None


def _compile(tokenizer: Any, field: str, source: str) -> Any:
    """Returns llguidance's matcher, or an error message. llguidance releases the GIL, so decoding goes on meanwhile."""
    is_long = len(source) >= MIN_TRIAL_LENGTH
    try:
        source = rewrite_source(field, source)
    except (ValueError, RecursionError) as error:
        return str(error) if isinstance(error, ValueError) else "it is nested too deeply"
    if is_long:  # compiled in a subprocess first, where a stack overflow does no harm
        command = [sys.executable, "-P", compiler.__file__, field]
        try:
            if subprocess.run(command, input=source.encode(), capture_output=True, timeout=TRIAL_SECONDS).returncode:
                return "it is nested too deeply"
        except subprocess.TimeoutExpired:
            return f"it takes more than {TRIAL_SECONDS} seconds to compile"
    return compiler.compile_matcher(tokenizer, field, source)


def _constraint_error(field: str, reason: str, code: str = "invalid_request") -> RequestError:
    reason = next((ours for theirs, ours in REASONS.items() if theirs in reason), reason.partition("<backtrace>")[0])
    reason = reason.replace("<non-verbose/>", "").strip()[:REASON_LENGTH]
    return RequestError(field, f"{field} cannot be honoured: {reason}", code)
