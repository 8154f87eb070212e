"""Translates the fields that only a chat completion has: its messages, its tools and its names for our settings."""

import reprlib
from typing import Any

from tiltlm.openai_api.errors import unsupported
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.base.fields import Flag, Index, Integer, Items, Text, check
from tiltlm_engine.requests.sampling_params import MAX_LOGPROBS

Objects = Items[dict[str, Any]]


def translate_chat_fields(fields: dict[str, Any]) -> dict[str, Any]:
    rename_max_tokens(fields, "max_completion_tokens")
    if check("logprobs", fields.pop("logprobs", False), Flag):
        fields["logprobs"] = check("top_logprobs", fields.pop("top_logprobs", 0), Index, le=MAX_LOGPROBS)
    elif fields.pop("top_logprobs", 0):
        raise RequestError("top_logprobs", "top_logprobs needs logprobs to be true")
    messages = [_translate_message(message) for message in check("messages", fields["messages"], Objects)]
    if "add_generation_prompt" in fields:  # vLLM's field, which clients set to false to continue a message
        continues = not check("add_generation_prompt", fields.pop("add_generation_prompt"), Flag)
        if fields.setdefault("continue_final_message", continues) != continues:
            raise unsupported("add_generation_prompt", "add_generation_prompt equal to continue_final_message")
    return fields | {"messages": messages}


def rename_max_tokens(fields: dict[str, Any], alias: str) -> None:
    if alias in fields:
        max_tokens = check(alias, fields.pop(alias), Integer, ge=1)
        if fields.setdefault("max_tokens", max_tokens) != max_tokens:
            raise RequestError("max_tokens", f"max_tokens and {alias} differ; give one of them")


def translate_tools(fields: dict[str, Any], ignore_tools: bool) -> dict[str, Any]:
    """Drops the tools that cannot be called, and rejects those that are not functions and the old `functions`."""
    if fields.pop("functions", []) != [] and fields.get("function_call") != "none" and not ignore_tools:
        raise RequestError("functions", "functions is not supported; send tools", "unsupported_parameter")
    choice = fields.get("tool_choice", "auto")
    if isinstance(choice, dict) and isinstance(allowed := choice.get("allowed_tools"), dict):
        choice = allowed.get("mode")
    if choice == "none" or (choice == "auto" and (ignore_tools or fields.get("tools", []) == [])):
        fields = {name: value for name, value in fields.items() if name not in ("tools", "parallel_tool_calls")}
        return fields if fields.get("tool_choice") in (None, "auto", "none") else fields | {"tool_choice": "none"}
    for tool in check("tools", fields.get("tools", []), Objects):
        if tool.get("type", "function") != "function":
            raise unsupported("tools", f"the type {reprlib.repr(tool['type'])} in tools")
    return fields


def _translate_message(message: dict[str, Any]) -> dict[str, Any]:
    """Returns an OpenAI message as the engine takes it. Rejects content other than text, and the old functions."""
    role, content = message.get("role"), message.get("content")
    if role == "function" or message.get("function_call"):
        raise unsupported("messages", "function_call or the role function in messages, which tools replaced,")
    if message.get("audio"):
        raise unsupported("messages", "audio in messages")
    if isinstance(content, list):
        if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
            raise unsupported("messages", "content other than text in messages")
        content = "\n".join(check("messages", part.get("text"), Text) for part in content)
    optional = {
        "name": message.get("name") and check("messages", message["name"], Text),
        "reasoning": message.get("reasoning") or message.get("reasoning_content"),  # the second is DeepSeek's name
        "tool_calls": message.get("tool_calls"),
        "tool_call_id": message.get("tool_call_id"),
    }
    turn = {"role": "system" if role == "developer" else role, "content": content}
    return turn | {name: value for name, value in optional.items() if value}
