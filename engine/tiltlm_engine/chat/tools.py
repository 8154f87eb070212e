"""Validates `tools`, `tool_choice` and the tool turns of a chat, all in OpenAI's shapes."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.base.fields import refuse

MAX_TOOLS = 128
NAME = re.compile(r"[\w.-]{1,128}", re.ASCII)
Tool = Mapping[str, Any]  # {"type": "function", "function": {"name", "description", "parameters", "strict"}}
Schema = dict[str, Any]


class ToolChoice(NamedTuple):
    functions: dict[str, Mapping[str, Any]]  # those that may be called, by name. With none, the prompt has no tools
    is_forced: bool
    is_single: bool  # at most one call
    is_constrained: bool


def check_tool(tool: Any) -> Tool:
    """Returns a plain copy of a tool."""
    function = tool.get("function") if isinstance(tool, Mapping) and tool.get("type") == "function" else None
    if not isinstance(function, Mapping):
        refuse("tools", 'a list of {"type": "function", "function": {"name": ...}}', tool)
    if not (isinstance(name := function.get("name"), str) and NAME.fullmatch(name)):
        refuse("tools", "named with up to 128 letters, digits, underscores, dots and hyphens", name)
    for key, kind in {"description": str, "parameters": Mapping, "strict": bool}.items():
        if not isinstance(function.get(key), kind | None):
            raise RequestError("tools", f"the {key} of the tool {name!r} has the wrong type")
    given = {key: value for key, value in function.items() if value is not None}
    function = _json_copy("tools", {"name": name, "description": "", **given})  # some templates need both keys
    function.setdefault("parameters", {"type": "object", "properties": {}})
    return {"type": "function", "function": function}


def resolve_tool_choice(tools: Sequence[Tool], choice: Any, parallel: bool) -> ToolChoice:
    functions = {tool["function"]["name"]: tool["function"] for tool in tools}
    if len(functions) < len(tools):
        raise RequestError("tools", "two tools have the same name")
    mode, named, kind = choice or "auto", None, choice.get("type") if isinstance(choice, Mapping) else None
    if kind == "function":
        mode, named = "required", [choice]
    elif kind == "allowed_tools" and isinstance(allowed := choice.get("allowed_tools"), Mapping):
        mode, named = allowed.get("mode"), allowed.get("tools") or []
    if mode not in ("none", "auto", "required") or not isinstance(named, list | tuple | None):
        refuse("tool_choice", '"none", "auto", "required", a function or allowed_tools', choice)
    if named is not None:
        names = [x["function"].get("name") if _has_function(x) else None for x in named]
        for name in (name for name in names if not isinstance(name, str) or name not in functions):
            refuse("tool_choice", "the name of one of the tools", name)
        functions = {name: functions[name] for name in names}
    if mode == "required" and not functions:
        raise RequestError("tool_choice", "tool_choice demands a call, but there are no tools")
    functions = {} if mode == "none" else functions
    is_limited = named is not None or any(function.get("strict") for function in functions.values())
    is_forced = mode == "required"
    return ToolChoice(
        functions, is_forced, kind == "function" or not parallel, bool(functions) and (is_forced or is_limited)
    )


def normalise_turn(turn: Any) -> Any:
    """Returns a turn as chat templates take it: a call's arguments are an object, and its content is text."""
    if not isinstance(turn, Mapping):
        return turn
    calls, reasoning = turn.get("tool_calls"), turn.get("reasoning") or turn.get("reasoning_content")
    turn = {
        key: value for key, value in turn.items() if key != "tool_calls" and (value is not None or key == "content")
    }
    if not isinstance(calls, list | tuple | None):
        refuse("messages", "turns whose tool_calls are a list", calls)
    if not isinstance(reasoning, str | None):
        refuse("messages", "turns whose reasoning is text", reasoning)
    if calls:
        turn["tool_calls"] = list(map(_normalise_call, calls))
    return turn | {"content": ""} if (calls or reasoning) and turn.get("content") is None else turn


def _normalise_call(call: Any) -> dict[str, Any]:
    if not (_has_function(call) and isinstance(name := call["function"].get("name"), str)):
        refuse("messages", "turns whose tool_calls each have a function with a name", call)
    arguments = call["function"].get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, Mapping):
        raise RequestError("messages", f"the arguments of a call of {name!r} in messages are not a JSON object")
    function = {"name": name, "arguments": _json_copy("messages", arguments)}
    return {"id": str(call.get("id") or ""), "type": "function", "function": function}


def _has_function(value: Any) -> bool:
    return isinstance(value, Mapping) and isinstance(value.get("function"), Mapping)


def _json_copy(field: str, value: Any) -> Any:
    try:
        return json.loads(json.dumps(value, allow_nan=False, ensure_ascii=False).encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(field, f"{field} holds something that is not JSON: {error}") from None


def properties_of(parameters: Schema) -> tuple[dict[str, Schema], list[Any]]:
    """A function's parameters with any reference at their top resolved, and the names of the required ones."""
    schema = _dereference(parameters, parameters)
    properties, required = schema.get("properties"), schema.get("required")
    pairs = properties.items() if isinstance(properties, dict) else ()
    return {key: _dereference(x, parameters) for key, x in pairs}, required if isinstance(required, list) else []


def branches_of(schema: Schema) -> list[Any]:
    """The alternatives of a union, which are none if the schema is not one."""
    return [x for key in ("anyOf", "oneOf") if isinstance(schema.get(key), list) for x in schema[key]]


def types_of(schema: Schema, root: Schema) -> set[str]:
    """The JSON types that a schema, or a branch of its union, declares. With none, it allows any."""
    types = set[str]()
    for node in (schema, *(_dereference(branch, root) for branch in branches_of(schema))):
        declared = node.get("type")
        types.update(x for x in (declared if isinstance(declared, list) else [declared]) if isinstance(x, str))
    return types


def _dereference(schema: Any, root: Schema) -> Schema:
    if not isinstance(schema, dict):
        return {}
    section, _, name = str(schema.get("$ref")).removeprefix("#/").partition("/")
    target = root[section].get(name) if isinstance(root.get(section), dict) else None
    return target if isinstance(target, dict) else schema
