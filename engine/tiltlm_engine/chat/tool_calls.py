"""Parses the tool calls at the end of a reply. Whatever is not a whole, well-formed call stays text."""

import ast
import contextlib
import json
from collections.abc import Mapping
from typing import Any

import regex

from tiltlm_engine.chat.formats import ToolFormat
from tiltlm_engine.chat.tools import Schema, ToolChoice, properties_of, types_of

Call = dict[str, str]  # its `name`, and its `arguments` as JSON
JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
CONSTANTS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
QUOTED_KEYWORDS = {"pattern", "format", "minLength", "maxLength"}  # a constrained string with one is written as JSON


def parse_calls(
    section: str, syntax: ToolFormat, choice: ToolChoice, response_template: Mapping[str, Any] | None, is_cut_off: bool
) -> tuple[list[Call], str]:
    """Parses a reply from its first marker on. Returns the calls, and the text that is left."""
    own_field = (response_template or {}).get("fields", {}).get("tool_calls")
    calls, texts, position, marker = list[Call](), [], 0, regex.compile(syntax.marker)
    while (start := marker.search(section, position)) and not (calls and choice.is_single):
        # JSON shows by itself whether it is cut off, but a list of keys and values does not.
        stop, is_whole = len(section), not (is_cut_off and (syntax.keyed or not syntax.call))
        if syntax.end and (index := section.find(syntax.end, start.end())) >= 0:
            stop, is_whole = index + len(syntax.end), True
        elif syntax.separator == "" and not syntax.end and (following := marker.search(section, start.end())):
            stop = following.start()
        piece = section[start.start() : stop]
        found = is_whole and ((own_field and _parse(piece, own_field, choice)) or _parse(piece, syntax.field, choice))
        calls += found[0] if found else []
        texts.append(section[position : start.start()].strip() + found[1] if found else section[position:stop])
        position = stop
    rest = "" if calls and choice.is_single else section[position:].strip()
    return calls[: 1 if choice.is_single else None], "".join([*texts, rest])


def _parse(text: str, field: Mapping[str, Any] | None, choice: ToolChoice) -> tuple[list[Call], str] | None:
    """The calls from one marker on, and any text after them. None if one of them is malformed."""
    from transformers.utils.chat_parsing import parse_response

    try:
        if field:
            template = {
                "start_anchor": "\0",
                "fields": {"calls": {**field, "repeats": True}, "text": {"repeats": True}},
            }
            parsed = parse_response(text, template, prefix="")
        else:
            parsed = {"calls": _parse_python(text)}
        calls = []
        for call in (x for item in parsed["calls"] for x in (item if isinstance(item, list) else [item])):
            function = call.get("function", call)
            name, arguments = function["name"], function.get("arguments", function.get("parameters"))
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            if not (isinstance(name, str) and isinstance(arguments, dict)):
                return None
            if field and field.get("content") == "xml-inline":
                arguments = _typed(arguments, choice.functions.get(name, {}).get("parameters", {}))
            calls.append({"name": name, "arguments": json.dumps(arguments, ensure_ascii=False, allow_nan=False)})
            (name + calls[-1]["arguments"]).encode()  # an escape may spell a lone surrogate
        return (calls, "".join(parsed.get("text", ()))) if calls else None
    except (ValueError, LookupError, TypeError, AttributeError, SyntaxError, RecursionError, MemoryError):
        return None


def is_plain_string(schema: Schema, root: Schema) -> bool:
    """Whether a parameter is a string, or null, whose value a syntax without escapes writes as it is."""
    branches = [x for key in ("anyOf", "oneOf") if isinstance(schema.get(key), list) for x in schema[key]]
    is_plain = QUOTED_KEYWORDS.isdisjoint(schema) and all(
        isinstance(x, dict) and x.keys() <= {"type"} for x in branches
    )
    return is_plain and types_of(schema, root) - {"null"} == {"string"}


def _typed(arguments: dict[str, Any], parameters: Schema) -> dict[str, Any]:
    """Reads values that are all text in the reply. One stays so unless it spells a type that its schema allows."""
    properties, typed = properties_of(parameters)[0], dict(arguments)
    for key, text in arguments.items():
        schema = properties.get(key, {})
        types = types_of(schema, parameters)
        with contextlib.suppress(ValueError, AttributeError):
            value = CONSTANTS[text.strip()] if text.strip() in CONSTANTS else json.loads(text, parse_constant=int)
            kind = JSON_TYPES.get(type(value), "null")
            is_allowed = "string" not in types or kind in types or (kind == "integer" and "number" in types)
            if is_allowed and not (kind == "string" and is_plain_string(schema, parameters)):
                typed[key] = value
    return typed


def _parse_python(text: str) -> list[dict[str, Any]]:
    """Parses OLMo 3's calls: `name(key=value, ...)`, one on each line, with values in JSON or in Python."""
    body = text.removeprefix("<function_calls>").removesuffix("</function_calls>").strip()
    calls = []
    for line in filter(str.strip, body.split("\n")):
        name, _, arguments = line.strip().partition("(")
        source = f"f({arguments}"
        call = ast.parse(source, mode="eval").body
        if not (regex.fullmatch(r"[\w.-]+", name) and isinstance(call, ast.Call)) or call.args:
            raise ValueError("not a call with keyword arguments")
        values = {x.arg: _literal(ast.get_source_segment(source, x.value) or "") for x in call.keywords}
        calls.append({"name": name, "arguments": values})
    return calls


def _literal(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return ast.literal_eval(text)
