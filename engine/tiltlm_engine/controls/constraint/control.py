"""Holds the output to a JSON Schema, a regular expression, some choices or a grammar."""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Annotated, Any

from pydantic import AfterValidator

from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.base.fields import Items, Phrase, Text, param, refuse
from tiltlm_engine.controls.base import MaskControl, Matcher, OutputContext, Scope, register_control
from tiltlm_engine.controls.constraint.matcher import grammar_matcher

MAX_BYTES = 256 << 10
WRAPPERS = ("json_schema", "schema", "function", "parameters", "input_schema")  # of response formats and of tools
ASSERTIONS = {"type", "properties", "items", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}
ANNOTATIONS = {"$schema", "$id", "$comment", "title", "description", "default", "examples"}
_compact = functools.partial(json.dumps, allow_nan=False, ensure_ascii=False, separators=(",", ":"))


def _schema(given: Any) -> Any:
    """A copy, as plain data."""
    given = given.model_json_schema() if hasattr(given, "model_json_schema") else given
    try:
        text = given if isinstance(given, str) else _compact(given)
        schema = json.loads(_within_limit("json_schema", text))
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


def _within_limit(field: str, text: str) -> str:
    if len(text) > MAX_BYTES or len(text.encode()) > MAX_BYTES:
        raise RequestError(field, f"{field} is larger than the limit of {MAX_BYTES >> 10} KiB")
    return text


@register_control("constraint")
@dataclass(frozen=True, kw_only=True)
class Constraint(MaskControl):
    """Give one of the four. An output that ends by itself then matches it as a whole."""

    json_schema: Annotated[Any, AfterValidator(_schema), param("A JSON Schema, its text, or a pydantic model")] = None
    regex: Annotated[Text | None, param("A regular expression, in Rust's syntax")] = None
    choices: Annotated[Items[Phrase] | None, param("The possible texts", min_length=1, max_length=MAX_BYTES)] = None
    grammar: Annotated[Text | None, param("A grammar, in Lark's syntax or llama.cpp's GBNF")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self._given) != 1:
            raise RequestError("controls", "Constraint takes exactly one of json_schema, regex, choices and grammar")
        _within_limit(self._given[0], self.regex or self.grammar or "".join(self.choices or ()))

    @property
    def _given(self) -> list[str]:
        return [field.name for field in fields(Constraint) if getattr(self, field.name) is not None]

    def matcher(self, scope: Scope, output: OutputContext) -> Matcher:
        [field] = self._given
        source = getattr(self, field)
        return grammar_matcher(
            scope.vocabulary, output.eos, field, source if isinstance(source, str) else _compact(source)
        )


def from_response_format(given: Any) -> Constraint | None:
    """OpenAI's field. Its schema is always held to, whatever `strict` says."""
    if given is None or isinstance(given, Constraint):
        return given
    kind = given.get("type") if isinstance(given, Mapping) else None
    if kind == "text":
        return None
    holder = given if kind == "json_object" else given.get("json_schema") if kind == "json_schema" else None
    if not isinstance(holder, Mapping) or (kind == "json_schema" and holder.get("schema") is None):
        wanted = 'of the type "text", "json_object", or "json_schema" with a json_schema that has a schema'
        refuse("response_format", wanted, given)
    try:
        return Constraint(json_schema={"type": "object"} if holder.get("schema") is None else holder["schema"])
    except RequestError as error:
        raise RequestError("response_format", f"response_format's {error}") from None
