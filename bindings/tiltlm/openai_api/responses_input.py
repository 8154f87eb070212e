"""Translates a body of the Responses API into a chat completion's. docs/responses.md has the mapping."""

import itertools
import json
import reprlib
from typing import Any

from pydantic import JsonValue

from tiltlm.openai_api.chat_fields import Objects, rename_max_tokens
from tiltlm.openai_api.errors import unsupported
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.base.fields import Items, Text, check, refuse

NEEDS_STORAGE = "previous_response_id", "conversation", "prompt", "background", "background_options"
UNSUPPORTED = "access_programs", "context_management", "image", "storage_routing"
NO_EFFECT = "store", "truncation", "max_tool_calls"  # the last counts only the calls of built-in tools
ECHOED: dict[str, Any] = {  # the fields that a response repeats, each with its default
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": None,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}
FIELDS_BY_CHAT_FIELD = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
    "response_format": "text.format",
    "verbosity": "text.verbosity",
}
TEXT_KEYS = {  # by type of content part
    "input_text": "text",
    "output_text": "text",
    "reasoning_text": "text",
    "summary_text": "text",
    "text": "text",
    "refusal": "refusal",
}


def as_chat_body(body: dict[str, Any]) -> dict[str, Any]:
    """Returns the chat completion that asks for the same. Fields that both APIs have, and ours, pass through."""
    fields = {name: value for name, value in body.items() if value is not None and name not in NO_EFFECT}
    for name in (name for name in NEEDS_STORAGE if fields.pop(name, None)):
        raise _needs_storage(name, name)
    for name in (name for name in UNSUPPORTED if fields.pop(name, None)):
        raise unsupported(name)
    if "input" not in fields or "messages" in fields:
        raise RequestError("input", "this route takes input, and no messages")
    if fields.setdefault("n", 1) != 1:
        refuse("n", "1, since a response has one output", fields["n"])
    fields["messages"] = _messages(fields.pop("instructions", ""), fields.pop("input"))
    rename_max_tokens(fields, "max_output_tokens")
    included = check("include", fields.pop("include", []), Items[Text])
    if "message.output_text.logprobs" in included or fields.get("top_logprobs"):
        fields["logprobs"] = True
    if isinstance(tools := fields.get("tools"), list):
        fields["tools"] = list(map(_chat_tool, tools))
    if isinstance(choice := fields.get("tool_choice"), dict):
        fields["tool_choice"] = _chat_tool_choice(choice)
    reasoning, text = (check(name, fields.pop(name, {}), dict[str, Any]) for name in ("reasoning", "text"))
    nested = {"reasoning_effort": reasoning.get("effort"), "verbosity": text.get("verbosity")}
    if (text_format := text.get("format")) is not None:  # the schema's keys are beside `type`, not in `json_schema`
        nested["response_format"] = check("text.format", text_format, dict[str, Any]) | {"json_schema": text_format}
    return fields | {name: value for name, value in nested.items() if value is not None}


def echoed_fields(body: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields that a response repeats. Rejects one that could not be written as JSON."""
    echoed = ECHOED | {name: body[name] for name in ECHOED if body.get(name) is not None}
    for name, value in echoed.items():
        try:
            json.dumps(check(name, value, JsonValue), allow_nan=False)  # pydantic limits the depth
        except ValueError:
            raise RequestError(name, f"{name} has a number that is not finite, or is nested too deeply") from None
    return echoed


def with_responses_field(error: RequestError) -> RequestError:
    """Returns an error about a chat completion's field as one about the field that it was translated from."""
    is_overflow = error.field == "prompt" and error.code != "unsupported_parameter"  # not OpenAI's stored prompt
    field = "input" if is_overflow else FIELDS_BY_CHAT_FIELD.get(error.field or "", error.field)
    return RequestError(field, error.message, error.code)


def _messages(instructions: Any, items: Any) -> list[dict[str, Any]]:
    """Returns the chat's turns. One reply's items become one turn, as do the instructions and a system message."""
    if not isinstance(items, str | list) or items == []:
        refuse("input", "text or a list of items", items)
    items = [{"role": "user", "content": items}] if isinstance(items, str) else check("input", items, Objects)
    turns = [{"role": "system", "content": instructions}] if check("instructions", instructions, Text) else []
    turns += filter(None, map(_turn, items))
    messages: list[dict[str, Any]] = []
    for role, group in itertools.groupby(turns, lambda turn: turn["role"]):
        run = list(group)
        messages += [_merged(run)] if role in ("assistant", "system") else run
    return messages


def _turn(item: dict[str, Any]) -> dict[str, Any] | None:
    """Returns an input item as a chat's turn, or None for reasoning with no text, such as OpenAI's encrypted kind."""
    match item.get("type") or ("item_reference" if "id" in item and "role" not in item else "message"):
        case "message":
            role = item.get("role")
            return {"role": "system" if role == "developer" else role, "content": _text(item.get("content"))}
        case "reasoning":
            reasoning = _text(item.get("content") or item.get("summary") or "")
            return {"role": "assistant", "reasoning": reasoning} if reasoning else None
        case "function_call":
            function = {"name": _required(item, "name"), "arguments": _required(item, "arguments")}
            call = {"id": _required(item, "call_id"), "type": "function", "function": function}
            return {"role": "assistant", "tool_calls": [call]}
        case "function_call_output":
            return {"role": "tool", "tool_call_id": _required(item, "call_id"), "content": _text(item.get("output"))}
        case "item_reference":
            raise _needs_storage("input", "an item_reference")
        case other:
            raise unsupported("input", f"the type {reprlib.repr(other)} in input")


def _merged(turns: list[dict[str, Any]]) -> dict[str, Any]:
    texts = {key: "\n\n".join(turn[key] for turn in turns if turn.get(key)) for key in ("content", "reasoning")}
    calls = [call for turn in turns for call in turn.get("tool_calls", ())]
    return {"role": turns[0]["role"], **texts, "tool_calls": calls}


def _text(content: Any) -> str:
    if not isinstance(content, list):
        return check("input", content, Text)
    texts = []
    for part in check("input", content, Objects):
        if not (key := TEXT_KEYS.get(kind := _required(part, "type"))):
            raise unsupported("input", f"content of the type {reprlib.repr(kind)} in input")
        texts.append(_required(part, key))
    return "\n".join(texts)


def _required(entry: dict[str, Any], key: str) -> str:
    if not isinstance(entry.get(key), str):
        raise RequestError("input", f"input has an entry with no text as its {key}: {reprlib.repr(entry)}")
    return entry[key]


def _chat_tool(tool: Any) -> Any:
    """Nests a function's keys as chat does. Anything else is left for the checks that chat's tools get."""
    if not isinstance(tool, dict) or tool.get("type") != "function":
        return tool
    keys = "name", "description", "parameters", "strict"
    return {"type": "function", "function": {key: tool[key] for key in keys if tool.get(key) is not None}}


def _chat_tool_choice(choice: dict[str, Any]) -> Any:
    if choice.get("type") == "function":
        return _chat_tool(choice)
    if choice.get("type") != "allowed_tools":
        raise unsupported("tool_choice", f"the type {reprlib.repr(choice.get('type'))} in tool_choice")
    tools = list(map(_chat_tool, check("tool_choice", choice.get("tools"), Objects)))
    return {"type": "allowed_tools", "allowed_tools": {"mode": choice.get("mode"), "tools": tools}}


def _needs_storage(field: str, what: str) -> RequestError:
    message = f"{what} is not supported by this server, which stores nothing; send all of a conversation in input"
    return RequestError(field, message, "unsupported_parameter")
