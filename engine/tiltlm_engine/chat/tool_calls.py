"""Parses the tool calls at the end of a reply. Whatever is not a whole, well-formed call stays text."""

import ast
import contextlib
import itertools
import json
from collections.abc import Mapping
from typing import Any

import regex

from tiltlm_engine.chat.formats import ToolFormat
from tiltlm_engine.chat.tools import Schema, ToolChoice, branches_of, properties_of, types_of

Call = dict[str, str]  # its `name`, and its `arguments` as JSON
JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
CONSTANTS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
MAX_ENDS = 8
QUOTED_KEYWORDS = {"pattern", "format", "minLength", "maxLength"}  # a constrained string with one is written as JSON


def parse_calls(
    section: str, syntax: ToolFormat, choice: ToolChoice, response_template: Mapping[str, Any] | None, is_cut_off: bool
) -> tuple[list[Call], str]:
    """Parses a reply from its first marker on. Returns the calls, and the text that is left."""
    fields = [(response_template or {}).get("fields", {}).get("tool_calls") or syntax.field, syntax.field]
    calls, texts, position = list[Call](), [], 0
    while (start := regex.search(syntax.marker, section, pos=position)) and not (calls and choice.is_single):
        ends = _possible_ends(section, start.end(), syntax)
        pieces = (section[start.start() : end] for end in ends)
        whole = (piece for piece in pieces if _looks_whole(piece, syntax, is_cut_off))
        if found := next(
            ((x, parsed) for x in whole for field in fields if (parsed := _parse(x, field, choice))), None
        ):
            piece, (new_calls, rest) = found
            calls += new_calls
            texts.append(section[position : start.start()].strip() + rest)
            position = start.start() + len(piece)
        else:
            texts.append(section[position : ends[0]])
            position = ends[0]
    rest = "" if calls and choice.is_single else section[position:].strip()
    return calls[: 1 if choice.is_single else None], "".join([*texts, rest])


def _possible_ends(section: str, start: int, syntax: ToolFormat) -> list[int]:
    """Where the call after a marker may end. There can be several, since a string in it may spell the closing tag."""
    if syntax.separator is None or (syntax.around[0] and not syntax.end):  # one marker stands before all calls
        return [len(section)]
    if not syntax.end or (first := section.find(syntax.end, start)) < 0:
        following = regex.search(syntax.marker, section, pos=start)
        return [following.start() if following else len(section)]
    following = regex.search(syntax.marker, section, pos=first)
    tags = regex.finditer(regex.escape(syntax.end), section, pos=first, endpos=following and following.start())
    return [tag.end() for tag in itertools.islice(tags, MAX_ENDS)]


def _looks_whole(piece: str, syntax: ToolFormat, is_cut_off: bool) -> bool:
    """JSON shows by itself whether it is complete, but a list of keys and values has only its closing text."""
    if not syntax.keyed:
        return bool(syntax.call) or not is_cut_off
    text, closing = (x.rstrip().removesuffix(syntax.end).rstrip() for x in (piece, syntax.call[2]))
    return text.endswith(closing)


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
    is_plain = QUOTED_KEYWORDS.isdisjoint(schema) and all(
        isinstance(x, dict) and x.keys() <= {"type"} for x in branches_of(schema)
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
