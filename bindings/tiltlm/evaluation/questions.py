"""Finds the question that a sample replies to: the last user turn of its chat."""

import json
import re
from collections.abc import Mapping
from typing import Any

# What chat templates put before a user's words. A result's record holds only the rendered chat, and not its model.
USER_MARKS = (
    "<|im_start|>user<|im_sep|>",  # Phi-4
    "<|im_start|>user\n",  # ChatML: Qwen, SmolLM and many more
    "<|start_header_id|>user<|end_header_id|>",  # Llama 3
    "<|start_of_role|>user<|end_of_role|>",  # Granite
    "<|start|>user<|message|>",  # gpt-oss
    "<start_of_turn>user\n",  # Gemma 1 to 3
    "<|turn>user\n",  # Gemma 4
    "<|user|>",  # Phi-3, Zephyr, OLMo, GLM
    "<|USER_TOKEN|>",  # Command
    "<｜User｜>",  # DeepSeek
    "[INST]",  # Mistral, Llama 2
)
_TURN_START = re.compile("|".join(map(re.escape, USER_MARKS)))
_TURN_END = re.compile(r"<[|｜][\w▁]+[|｜]>|<end_of_turn>|<turn\|>|</s>|\[/INST\]")


def find_question(record: Mapping[str, Any]) -> str | None:
    """Returns a record's `question`, or else the last user turn of its `messages` or of its rendered `prompt`."""
    for holder in (record, record.get("metadata")):
        if isinstance(holder, Mapping) and isinstance(given := holder.get("question"), str) and given.strip():
            return given.strip()
    return last_user_turn(record.get("messages")) or _last_rendered_turn(record.get("prompt") or "")


def last_user_turn(messages: Any) -> str | None:
    """`messages` is a list of turns, or its JSON as a table's cell holds it. Anything else has no such turn."""
    try:
        turns = json.loads(messages) if isinstance(messages, str) else messages
        content = [turn["content"] for turn in turns if turn["role"] == "user"][-1]
        return (content if isinstance(content, str) else "\n".join(part["text"] for part in content)).strip() or None
    except (ValueError, TypeError, LookupError, RecursionError):
        return None


def _last_rendered_turn(prompt: str) -> str | None:
    for rest in reversed(_TURN_START.split(prompt)[1:]):
        turn = _TURN_END.split(rest, maxsplit=1)[0].rpartition("<</SYS>>")[2].strip()  # Llama 2 nests its system turn
        if not turn.startswith("<tool_response>"):  # Qwen renders a tool's result as a user turn
            return turn or None
    return None
